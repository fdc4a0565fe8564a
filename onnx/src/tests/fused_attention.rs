//! The `com.microsoft` attention operators.

use graphc_ir::DType::{F32, I32};
use graphc_ir::{Result, Tensor};

use super::support::*;
use crate::proto;

/// Layers of grouped-query attention, with two query heads and one key head of width 2.
fn decoder(layers: usize) -> proto::Model {
    let layer = |index: usize| {
        let next = index + 1;
        let line = format!(
            "q{next} k{next} = com.microsoft:GroupQueryAttention q{index} k k past past last total"
        );
        node(&line).int("num_heads", 2).int("kv_num_heads", 1)
    };
    let graph = graph((0..layers).map(layer), &format!("q{layers} k{layers}"));
    let graph = graph.input("q0", F32, "1 new 4").input("k", F32, "1 new 2");
    graph.input("past", F32, "1 1 past 2").input("last", I32, "1").input("total", I32, "").model()
}

fn one_step(past: Tensor) -> [Tensor; 5] {
    [mixed(&[1, 1, 4], 1), mixed(&[1, 1, 2], 2), past, lengths(&[1], &[2]), lengths(&[], &[3])]
}

#[test]
fn grouped_query_attention_agrees_with_the_standard_operator() {
    let inputs = one_step(mixed(&[1, 1, 2, 2], 3));
    let standard = node("y keys = Attention q k v _ past_k past_v").int("is_causal", 1);
    let standard = standard.int("q_num_heads", 2).int("kv_num_heads", 1);
    let expected = try_apply(23, standard, &[0, 1, 1, 2, 2].map(|i| inputs[i].clone())).unwrap();
    assert_eq!(decoder(1).run(&inputs).unwrap(), expected);

    // A cache with spare capacity is written in place, and what lies beyond is not read.
    let mut preallocated = inputs[2].as_slice::<f32>().unwrap().to_vec();
    preallocated.resize(10, f32::NAN);
    let outputs = decoder(1).run(&one_step(floats(&[1, 1, 5, 2], &preallocated))).unwrap();
    assert_close(&outputs[0], &expected[0]);
    assert_eq!(outputs[1].shape(), [1, 1, 5, 2]);
    assert!(outputs[1].bytes().starts_with(expected[1].bytes()));
}

#[test]
fn an_empty_cache_need_not_know_its_width() {
    let layer = node("y keys = com.microsoft:GroupQueryAttention q k k past past last total");
    let graph = graph([layer.int("num_heads", 2).int("kv_num_heads", 1)], "y keys");
    let graph = graph.input("q", F32, "1 1 4").input("k", F32, "1 1 2");
    let graph = graph.input("past", F32, "1 1 past width").input("last", I32, "1");
    let model = graph.input("total", I32, "").model();
    let run = |width| {
        let [q, k, past, ..] = one_step(floats(&[1, 1, 0, width], &[]));
        model.run(&[q, k, past, lengths(&[1], &[0]), lengths(&[], &[1])]).unwrap()
    };
    assert_eq!(run(0), run(2));
}

#[test]
fn all_layers_share_their_graph_breaks_and_the_lengths_stay_symbolic() {
    let segments = |layers| {
        run(&decoder(layers).load().unwrap(), &one_step(mixed(&[1, 1, 2, 2], 3))).unwrap().segments
    };
    let deep = segments(4);
    assert_eq!(deep.len(), segments(1).len());
    let last = deep.last().unwrap();
    let total = last.extents().symbols().keys().find(|name| name.starts_with("data")).unwrap();
    assert!(serves(last, &[("past", 0), ("new", 7), (total, 7)]));
}

#[test]
fn multi_head_attention_takes_a_mask_as_lengths_or_in_full() {
    let attention = node("y = com.microsoft:MultiHeadAttention q k v _ mask").int("num_heads", 1);
    let (zeros, values) = (floats(&[1, 3, 1], &[0.0; 3]), floats(&[1, 3, 1], &[2.0, 4.0, 99.0]));
    for mask in [lengths(&[1], &[2]), lengths(&[1, 3], &[1, 1, 0])] {
        let y = apply(attention.clone(), &[zeros.clone(), zeros.clone(), values.clone(), mask]);
        assert_close(&y, &floats(&[1, 3, 1], &[3.0; 3]));
    }
}

const MASKED: f32 = f32::NEG_INFINITY;

/// A sequence for one head of width 1.
fn tokens(elements: &[f32]) -> Tensor {
    floats(&[1, elements.len(), 1], elements)
}

fn cache(elements: &[f32]) -> Tensor {
    floats(&[1, 1, elements.len(), 1], elements)
}

fn causal(inputs: &str) -> proto::Node {
    let attention = node(&format!("y = com.microsoft:MultiHeadAttention {inputs}"));
    attention.int("num_heads", 1).int("unidirectional", 1)
}

#[test]
fn the_last_causal_query_sees_every_key() {
    let (keys, values) = (tokens(&[0.0; 4]), tokens(&[1.0, 3.0, 5.0, 11.0]));
    for means in [&[5.0][..], &[1.0, 5.0], &[1.0, 2.0, 5.0], &[1.0, 2.0, 3.0, 5.0, 5.0]] {
        let y = apply(causal("q k v"), &[tokens(means), keys.clone(), values.clone()]);
        assert_close(&y, &tokens(means));
    }
}

#[test]
fn causal_attention_stays_finite_where_padding_is_masked_by_infinity() {
    let (zeros, values) = (tokens(&[0.0; 3]), tokens(&[1.0, 3.0, 5.0]));
    let inputs = [zeros.clone(), zeros, values, lengths(&[1, 3], &[0, 1, 1])];
    let y = apply(causal("q k v _ mask").float("mask_filter_value", MASKED), &inputs);
    assert_close(&y, &tokens(&[4.0, 3.0, 4.0]));
}

/// A node with one head. `rest` names the inputs that follow the total length.
fn grouped(outputs: &str, rest: &str) -> proto::Node {
    let inputs = "q k v past_k past_v last total";
    let attention = node(&format!("{outputs} = com.microsoft:GroupQueryAttention {inputs} {rest}"));
    attention.int("num_heads", 1).int("kv_num_heads", 1)
}

/// Attention whose scores are all 0, so that it gives the mean of the values that a query sees.
fn means(
    node: proto::Node,
    queries: usize,
    [past, new]: [&[f32]; 2],
    [length, total]: [i32; 2],
    rest: &[Tensor],
) -> Result<Vec<Tensor>> {
    let operands =
        [tokens(&vec![0.0; queries]), tokens(new), tokens(new), cache(past), cache(past)];
    let counts = [lengths(&[1], &[length - 1]), lengths(&[], &[total])];
    try_apply(23, node, &[&operands[..], &counts, rest].concat())
}

#[test]
fn a_grouped_query_whose_keys_are_all_masked_gives_zeros() {
    for masked in [MASKED, f32::MIN] {
        let bias = floats(&[1, 1, 3, 3], &[masked, 0.0, 0.0].repeat(3));
        let y = means(grouped("y", "_ _ _ bias"), 3, [&[], &[1.0, 3.0, 5.0]], [3, 3], &[bias]);
        assert_close(&y.unwrap()[0], &tokens(&[0.0, 3.0, 4.0]));
    }
    // The window of the last query holds only padding.
    let windowed = grouped("y", "").int("local_window_size", 2);
    let y = means(windowed, 4, [&[], &[1.0, 3.0, f32::NAN, 7.0]], [2, 4], &[]);
    assert_close(&y.unwrap()[0], &tokens(&[1.0, 2.0, 3.0, 0.0]));
}

/// The keys' cache after a step of keys `(1, 0)`, which row `p` of the tables turns to `(p, 0)`.
fn turned_keys(past: usize, added: usize, ids: &[i64]) -> Vec<f64> {
    let (rows, total) = (|count| [1.0, 0.0].repeat(count), (past + added) as i32);
    let (new, held) = (floats(&[1, added, 2], &rows(added)), floats(&[1, 1, past, 2], &rows(past)));
    let inputs = [
        mixed(&[1, ids.len(), 2], 1),
        new.clone(),
        new,
        held.clone(),
        held,
        lengths(&[1], &[total - 1]),
        lengths(&[], &[total]),
        counting(&[9, 1]),
        floats(&[9, 1], &[0.0; 9]),
        integers(&[1, ids.len()], ids),
    ];
    let outputs = try_apply(23, grouped("y keys", "cos sin ids").int("do_rotary", 1), &inputs);
    outputs.unwrap()[1].to_floats().unwrap().into_iter().step_by(2).collect()
}

#[test]
fn a_first_prompt_counts_on_from_its_first_position_id() {
    assert_eq!(turned_keys(0, 3, &[2, 2, 7]), [2.0, 3.0, 4.0]);
    assert_eq!(turned_keys(1, 3, &[2, 2, 7]), [1.0, 2.0, 2.0, 7.0]);
}

#[test]
fn a_layer_without_keys_of_its_own_reads_a_shared_cache() {
    let outputs = means(grouped("y keys", ""), 2, [&[1.0, 3.0, 8.0], &[]], [3, 3], &[]).unwrap();
    assert_close(&outputs[0], &tokens(&[2.0, 4.0]));
    assert_eq!(outputs[1], cache(&[1.0, 3.0, 8.0]));
    assert_eq!(turned_keys(3, 0, &[4, 5]), [1.0; 3]);
}

#[test]
fn grouped_query_attention_gives_its_scores_before_or_after_the_softmax() {
    let bias = floats(&[1, 1, 2, 2], &[2.0; 4]);
    for (kind, scores) in [(1, [2.0, 0.0, 2.0, 2.0]), (2, [1.0, 0.0, 0.5, 0.5])] {
        let attention = grouped("y keys values scores", "_ _ _ bias").int("qk_output", kind);
        let outputs = means(attention, 2, [&[], &[1.0, 3.0]], [2, 2], std::slice::from_ref(&bias));
        assert_close(&outputs.unwrap()[3], &floats(&[1, 1, 2, 2], &scores));
    }
}

#[test]
fn a_sliding_cache_drops_what_has_left_the_window() {
    let sliding = grouped("y keys", "").int("local_window_size", 2).int("sliding_window_cache", 1);
    // Of four tokens it holds the last two, and of seven the last three.
    let outputs = means(sliding, 3, [&[2.0, 4.0, f32::NAN], &[6.0, 8.0, 10.0]], [7, 7], &[]);
    let outputs = outputs.unwrap();
    assert_close(&outputs[0], &tokens(&[5.0, 7.0, 9.0]));
    assert_eq!(outputs[1], cache(&[6.0, 8.0, 10.0]));
}

#[test]
fn a_padded_chunk_starts_where_its_own_count_says() {
    let chunk = grouped("y", "_ _ _ _ _ _ _ _ _ counts");
    let sequences = [&[1.0, 0.0, 0.0, 0.0][..], &[3.0, 8.0, 99.0]];
    let y = means(chunk, 3, sequences, [3, 4], &[lengths(&[1], &[2])]);
    assert_close(&y.unwrap()[0], &tokens(&[2.0, 4.0, 4.0]));
}

#[test]
fn a_quantised_cache_holds_bytes_or_pairs_of_nibbles() {
    let signed = |rows, codes: &[i8]| Tensor::from_slice(&[1, 1, rows, 2], codes).unwrap();
    let paired = |rows, codes: &[u8]| bytes_of(&[1, 1, rows, 1], codes);
    for (bits, empty, stored, read) in [
        (8, signed(0, &[]), signed(1, &[-2, 20]), [-1.0, 10.0]),
        (4, paired(0, &[]), paired(1, &[0xf6]), [-1.0, 3.5]),
    ] {
        let attention = grouped("y keys", "_ _ _ _ _ sk sv").int("kv_cache_bit_width", bits);
        let attention = attention.text("k_quant_type", "PER_TENSOR");
        let attention = attention.text("v_quant_type", "PER_CHANNEL");
        let inputs = [
            vec![floats(&[1, 1, 2], &[-1.1, 10.0]); 3],
            vec![empty; 2],
            vec![lengths(&[1], &[0]), lengths(&[], &[1])],
            vec![floats(&[1], &[0.5]), floats(&[2], &[0.5; 2])],
        ];
        let outputs = try_apply(23, attention, &inputs.concat()).unwrap();
        assert_eq!(outputs, [floats(&[1, 1, 2], &read), stored]);
    }
}

#[test]
fn lengths_that_do_not_fit_the_cache_are_refused() {
    let step = |counts| means(grouped("y", ""), 2, [&[1.0, 2.0], &[3.0, 4.0]], counts, &[]);
    assert_refused(step([5, 4]), &["seqlens_k", "2 new of 4"]);
    assert_refused(step([1, 4]), &["seqlens_k"]);
    assert_refused(step([5, 5]), &["2 cached and 2 new tokens are fewer than 5"]);
}
