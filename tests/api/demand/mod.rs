//! Computing only what is read changes nothing that is read.

mod encoder;

use fastrand::Rng;
use graphc::internal::check;
use graphc::{ErrorKind, Model, Options, Session, Tensor};
use itertools::{Itertools, iproduct};

use self::encoder::{Encoder, WIDTH};
use crate::common::{tokens, transformer};
use crate::{assert_near, floats};

fn open(source: &str, options: Options) -> Session {
    Session::new(&Model::from_gir(source).unwrap(), &options.paranoid(true)).unwrap()
}

fn padded() -> Options {
    Options::new().padding_mask("mask")
}

/// Each row is padded on the right, on the left, anywhere, everywhere or nowhere.
fn random_mask(rng: &mut Rng, batch: usize, length: usize) -> Tensor {
    let rows = (0..batch).flat_map(|_| {
        let (kind, count) = (rng.usize(..6), rng.usize(1..=length));
        let is_kept =
            |at| [at < count, at + count >= length, rng.bool(), false, true, at < count][kind];
        (0..length).map(is_kept).map(i64::from).collect_vec()
    });
    Tensor::new(&[batch, length], &rows.collect_vec()).unwrap()
}

/// What the options are to make of `y`.
fn as_read(y: &Tensor, mask: &Tensor, is_padded: bool, is_last: bool) -> Vec<f32> {
    let [_, length, width] = y.shape().try_into().unwrap();
    let sequences =
        floats(y).chunks(length * width).zip(mask.as_slice::<i64>().unwrap().chunks(length));
    let read = sequences.flat_map(|(rows, mask)| {
        let is_kept = |&at: &usize| !is_padded || mask[at] != 0;
        let last = (0..length).rfind(is_kept).unwrap_or(0);
        (0..length).filter(move |&at| !is_last || at == last).flat_map(move |at| {
            rows[at * width..][..width].iter().map(move |&x| if is_kept(&at) { x } else { 0.0 })
        })
    });
    read.collect()
}

/// The GEMMs that `explain` says skip rows.
fn skipping(explanation: &str) -> usize {
    let lines = explanation.lines().filter(|line| line.starts_with("  all but "));
    let counts = lines.map(|line| line.split(", in ").nth(1).unwrap().split(' ').next().unwrap());
    counts.map(|count| count.parse::<usize>().unwrap()).sum()
}

#[test]
fn random_models_give_what_they_give_without_the_options() {
    let count = std::env::var("GRAPHC_GRAPHS").map_or(40, |count| count.parse().unwrap());
    for seed in 0..count {
        let (model, mut rng) = (Encoder::random(seed), Rng::with_seed(seed));
        let plain = open(model.source(), Options::new().disable("demand").disable("causal"));
        let (is_padded, is_last) = (rng.usize(..3) > 0, model.has_positions && rng.usize(..3) == 0);
        let mut options = if is_padded { padded() } else { Options::new() };
        options = if is_last { options.last_only("y") } else { options };
        let session = open(model.source(), options.threads(rng.usize(1..3)));

        let shapes = [(3, WIDTH), (rng.usize(1..5), rng.usize(1..40))];
        for ((batch, length), round) in iproduct!(shapes, 0..4) {
            let (ids, mask) =
                (tokens(batch, length, rng.u64(..)), random_mask(&mut rng, batch, length));
            let inputs = [("ids", ids.view()), ("mask", mask.view())];
            let (whole, compilations) = (plain.run(&inputs).unwrap(), session.compilations());
            let expected = match model.has_positions {
                true => as_read(&whole["y"], &mask, is_padded, is_last),
                false => floats(&whole["y"]).to_vec(),
            };
            let context = format!("seed {seed}, {:?}:\n{}", mask.as_slice::<i64>(), model.source());
            let outputs = session.run(&inputs).unwrap_or_else(|error| panic!("{error}; {context}"));
            let distance =
                floats(&outputs["y"]).iter().zip_eq(&expected).map(|(a, b)| (a - b).abs());
            assert!(distance.into_iter().all(|distance| distance < 2e-3), "{context}");
            assert!(round == 0 || session.compilations() == compilations, "{context}");

            if (length, round) == (WIDTH, 0) {
                check(&session, &inputs).unwrap_or_else(|error| panic!("{error}; {context}"));
                if model.is_clean && (is_padded || is_last || !model.has_positions) {
                    let explanation = session.explain(&inputs).unwrap();
                    assert_eq!(skipping(&explanation), model.gemms, "{explanation}{context}");
                }
            }
        }
    }
}

/// One attention on a norm of `x`, whose scores grow with `gain`. `greatest` shows whether the
/// padding was computed, which only a dynamic quantisation's range can tell.
fn finite_mask(gain: f32) -> String {
    format!(
        "gir 1
        input x : f32[1, 3, 2]
        input mask : f32[1, 3]
        %normal = layer_norm(%x, epsilon=0.000001)
        %w = constant f32[2, 2] [{gain:?}, 0, 0, 0]
        %flat = matmul(%normal, %w)
        %q = reshape(%flat, shape=[1, 1, 3, 2])
        %opposite = mul(%flat, -1.0)
        %k = reshape(%opposite, shape=[1, 1, 3, 2])
        %v = reshape(%x, shape=[1, 1, 3, 2])
        %keys = reshape(%mask, shape=[1, 1, 1, 3])
        %dead = sub(1.0, %keys)
        %bias = mul(%dead, -10000.0)
        %heads = attention(%q, %k, %v, %bias, scale=1.0)
        %y = reshape(%heads, shape=[1, 3, 2])
        %greatest = range_max(%y)
        output y = %y
        output greatest = %greatest"
    )
}

#[test]
fn a_finite_mask_counts_only_if_no_score_can_outweigh_it() {
    let x = Tensor::new(&[1, 3, 2], &[-1.0_f32, -2.0, -3.0, -4.0, 5.0, 6.0]).unwrap();
    let mask = Tensor::new(&[1, 3], &[1.0_f32, 1.0, 0.0]).unwrap();
    // With a gain of 100, the padded key scores 20,000 more than the others.
    for (gain, first, greatest) in [(10.0, [-2.0, -3.0], -2.0), (100.0, [5.0, 6.0], 6.0)] {
        let inputs = [("x", x.view()), ("mask", mask.view())];
        let outputs = open(&finite_mask(gain), padded()).run(&inputs).unwrap();
        assert_near(floats(&outputs["y"]), &[first, first, [0.0; 2]].concat());
        assert_near(floats(&outputs["greatest"]), &[greatest]);
    }
}

const DOUBLING: &str = "gir 1
    dim t = 3
    input x : f32[1, t, 1]
    input mask : i64[1, t]
    %w = constant f32[1, 1] [2]
    %y = matmul(%x, %w)";

fn run_doubling(rest: &str, options: Options, x: [f32; 3]) -> graphc::Outputs {
    let (x, mask) =
        (Tensor::new(&[1, 3, 1], &x).unwrap(), Tensor::new(&[1, 3], &[1_i64, 1, 0]).unwrap());
    open(&format!("{DOUBLING}\n{rest}"), options)
        .run(&[("x", x.view()), ("mask", mask.view())])
        .unwrap()
}

#[test]
fn only_a_dynamic_quantisation_leaves_padding_out_of_its_range_and_only_on_request() {
    let greatest = |op: &str, options| {
        let rest = format!("%most = {op}\noutput y = %y\noutput most = %most");
        floats(&run_doubling(&rest, options, [1.0, 2.0, 50.0])["most"])[0]
    };
    assert_eq!(greatest("range_max(%y)", padded()), 4.0);
    assert_eq!(greatest("range_max(%y)", Options::new()), 100.0);
    assert_eq!(greatest("reduce_max(%y, axes=[0, 1, 2])", padded()), 100.0);
}

#[test]
fn a_pool_that_multiplies_by_its_mask_still_gives_the_nan_of_its_padding() {
    let pool = |function: &str, x| {
        let rest = format!(
            "%z = {function}(%y)
            %ones = cast(%mask, to=f32)
            %weights = reshape(%ones, shape=[1, t, 1])
            %terms = mul(%z, %weights)
            %sum = reduce_sum(%terms, axes=[1])
            output sum = %sum"
        );
        floats(&run_doubling(&rest, Options::new(), x)["sum"])[0]
    };
    assert_eq!(pool("abs", [1.0, -2.0, 50.0]), 6.0);
    assert!(pool("abs", [1.0, 2.0, f32::NAN]).is_nan());
    assert!(pool("abs", [1.0, 2.0, f32::INFINITY]).is_nan());
    assert!(pool("sqrt", [1.0, 2.0, -1.0]).is_nan());
}

#[test]
fn explain_names_the_op_that_needs_the_padding() {
    let source = format!("{DOUBLING}\n%sums = scan_sum(%y, axis=1) @running\noutput y = %sums");
    let (x, mask) = (Tensor::new(&[1, 2, 1], &[1.0_f32; 2]).unwrap(), tokens(1, 2, 0));
    let text = open(&source, padded()).explain(&[("x", x.view()), ("mask", mask.view())]).unwrap();
    assert!(text.contains("at running\n      because  scan_sum mixes them"), "{text}");
    assert_eq!(skipping(&text), 0);
}

#[test]
fn the_last_position_follows_a_cache_that_stays_whole() {
    let (model, carry) = (transformer(true), Options::new().carry("present.*", "past.*"));
    let mut states = [carry.clone(), carry.last_only("y")]
        .map(|options| Session::new(&model, &options).unwrap().new_state());
    for (length, seed) in [(9, 0), (1, 1), (4, 2), (1, 3)] {
        let tokens = tokens(2, length, seed);
        let [whole, last] =
            states.each_mut().map(|it| it.run(&[("tokens", tokens.view())]).unwrap());
        assert_eq!(last["y"].shape(), [2, 1, crate::common::WIDTH]);
        assert_near(floats(&last["y"]), &as_read(&whole["y"], &tokens, false, true));
        let [whole, last] = states.each_ref().map(|it| it.get("past.keys").unwrap().unwrap());
        assert_near(floats(&last), floats(&whole));
    }
}

#[test]
fn an_output_that_is_not_asked_for_is_not_computed() {
    let source = "gir 1
        input x : f32[2]
        input index : i64[1]
        %picked = gather(%x, %index, axis=0)
        %negated = neg(%x)
        output picked = %picked
        output negated = %negated";
    let session = open(source, Options::new());
    let (x, index) =
        (Tensor::new(&[2], &[1.0_f32, 2.0]).unwrap(), Tensor::new(&[1], &[7_i64]).unwrap());
    let inputs = [("x", x.view()), ("index", index.view())];
    assert!(session.run(&inputs).is_err());
    let outputs = session.run_only(&["negated"], &inputs).unwrap();
    assert_eq!((outputs.iter().len(), floats(&outputs["negated"])), (1, &[-1.0, -2.0][..]));
    let mut into = x.clone();
    session.run_into(&inputs, &mut [("negated", into.view_mut().unwrap())]).unwrap();
    assert_eq!((floats(&into), session.compilations()), (&[-1.0, -2.0][..], 2));
    assert!(session.run_only(&["picked"], &inputs).is_err());
}

#[test]
fn a_name_that_suits_no_port_is_an_error() {
    let model = transformer(true);
    let carry = Options::new().carry("present.*", "past.*");
    for (options, words) in [
        (Options::new().padding_mask("masks"), "no input \"masks\""),
        (Options::new().last_only("tokens"), "no output \"tokens\""),
        (carry.last_only("present.keys"), "is carried"),
    ] {
        let error = Session::new(&model, &options).unwrap_err();
        assert!(error.kind() == ErrorKind::Input && error.to_string().contains(words), "{error}");
    }

    let pooled = format!(
        "{DOUBLING}\n%v = constant f32[3, 3] splat(1)\n%row = reshape(%y, shape=[1, 3])\n%z = matmul(%row, %v)\noutput z = %z"
    );
    let (x, mask) = (Tensor::new(&[1, 3, 1], &[1.0_f32; 3]).unwrap(), tokens(1, 3, 0));
    for (options, words) in [
        (Options::new().last_only("z"), "no positions"),
        (Options::new().padding_mask("x"), "must have two axes"),
    ] {
        let error =
            open(&pooled, options).run(&[("x", x.view()), ("mask", mask.view())]).unwrap_err();
        assert!(error.kind() == ErrorKind::Input && error.to_string().contains(words), "{error}");
    }
}

#[test]
fn an_encoder_s_mask_leaves_a_decoder_s_positions_alone() {
    let source = "gir 1
        input x : f32[1, 2, 1]
        input memory : f32[1, 2, 1]
        input mask : bool[1, 2]
        %q = reshape(%x, shape=[1, 1, 2, 1])
        %k = reshape(%memory, shape=[1, 1, 2, 1])
        %live = reshape(%mask, shape=[1, 1, 1, 2])
        %bias = select(%live, 0.0, -inf)
        %heads = attention(%q, %k, %k, %bias, scale=1.0)
        %mixed = reshape(%heads, shape=[1, 2, 1])
        %y = add(%mixed, %x)
        output y = %y";
    let x = Tensor::new(&[1, 2, 1], &[1.0_f32, 2.0]).unwrap();
    let mask = Tensor::new(&[1, 2], &[true, false]).unwrap();
    let inputs = [("x", x.view()), ("memory", x.view()), ("mask", mask.view())];
    assert_near(floats(&open(source, padded()).run(&inputs).unwrap()["y"]), &[2.0, 3.0]);
}

#[test]
fn spans_that_do_not_fit_are_an_error() {
    let source = "gir 1
        input v : f32[1, 1, 3, 1]
        input spans : i64[2, 2]
        %mask = constant f32[1, 1, 1, 3] [0, 0, -inf]
        %y = attention(%v, %v, %v, %mask, %spans, scale=0.0)
        output y = %y";
    let v = Tensor::new(&[1, 1, 3, 1], &[1.0_f32, 2.0, 4.0]).unwrap();
    for interprets in [false, true] {
        let session = open(source, Options::new().interpret(interprets));
        let run = |spans: [i64; 4]| {
            session.run(&[("v", v.view()), ("spans", Tensor::new(&[2, 2], &spans).unwrap().view())])
        };
        assert_near(floats(&run([1, 0, 3, 0]).unwrap()["y"]), &[1.0, 3.0, 3.0]);
        assert_near(floats(&run([1, 1, 3, 1]).unwrap()["y"]), &[1.0, 2.0, 2.0]);
        assert_near(floats(&run([0, 9, 3, 0]).unwrap()["y"]), &[1.5; 3]);
        for spans in
            [[1, 0, 2, 0], [1, 0, 4, 0], [1, 0, 3, 2], [1, -1, 3, 0], [-1, 0, 3, 0], [i64::MAX; 4]]
        {
            assert_eq!(run(spans).unwrap_err().kind(), ErrorKind::Input, "{spans:?}");
        }
    }
}
