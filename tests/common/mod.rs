//! A small transformer, for the tests of the public API.

use graphc::{Model, Tensor};

pub const WIDTH: usize = 32;

/// One layer of a causal decoder. Its keys and values follow those of the past, if it has one.
pub fn transformer(has_past: bool) -> Model {
    let (past, cache, keys, outputs) = match has_past {
        false => (
            "0",
            "",
            "%keys = reshape(%k, shape=[batch, 2, length, 16])\n%values = reshape(%v, shape=[batch, 2, length, 16])",
            "",
        ),
        true => (
            "past",
            "dim past = 3\ninput past.keys : f32[batch, 2, past, 16]\ninput past.values : f32[batch, 2, past, 16]",
            "%keys = concat(%past.keys, %k, axis=2)\n%values = concat(%past.values, %v, axis=2)",
            "output present.keys = %keys\noutput present.values = %values",
        ),
    };
    let heads = |(seed, name): (usize, &str)| {
        format!(
            "%{name}.w = constant f32[32, 32] random({seed}, -0.3, 0.3)
            %{name}.flat = matmul(%normal, %{name}.w)
            %{name}.split = reshape(%{name}.flat, shape=[batch, length, 2, 16])
            %{name} = transpose(%{name}.split, axes=[0, 2, 1, 3])\n"
        )
    };
    let projections: String = ["q", "k", "v"].into_iter().enumerate().map(heads).collect();
    let source = format!(
        "gir 1
        dim batch = 2
        dim length = 5
        input tokens : i64[batch, length]
        {cache}
        %table = constant f32[50, 32] random(9, -1.0, 1.0)
        %x = gather(%table, %tokens, axis=0)
        %normal = layer_norm(%x, epsilon=0.00001)
        {projections}
        {keys}
        %all = iota(length={past} + length)
        %key = reshape(%all, shape=[1, 1, 1, {past} + length])
        %new = slice(%all, starts=[{past}], counts=[length])
        %query = reshape(%new, shape=[1, 1, length, 1])
        %live = less_equal(%key, %query)
        %mask = select(%live, 0.0, -inf)
        %heads = attention(%q, %keys, %values, %mask, scale=0.25)
        %turned = transpose(%heads, axes=[0, 2, 1, 3])
        %joined = reshape(%turned, shape=[batch, length, 32])
        %out = constant f32[32, 32] random(7, -0.3, 0.3)
        %mixed = matmul(%joined, %out)
        %active = gelu(%mixed)
        %y = add(%active, %x)
        output y = %y
        {outputs}"
    );
    Model::from_gir(&source).unwrap()
}

pub fn tokens(batch: usize, length: usize, seed: u64) -> Tensor {
    let mut rng = fastrand::Rng::with_seed(seed);
    let tokens: Vec<_> = (0..batch * length).map(|_| rng.i64(0..50)).collect();
    Tensor::new(&[batch, length], &tokens).unwrap()
}
