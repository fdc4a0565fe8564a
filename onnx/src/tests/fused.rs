//! The `com.microsoft` operators.

use graphc_ir::DType::{F32, I32};
use graphc_ir::{Constant, Graph, Op, Origin, Tensor};

use super::support::*;
use crate::proto;

fn bytes_of(shape: &[usize], elements: &[u8]) -> Tensor {
    Tensor::from_slice(shape, elements).unwrap()
}

fn lengths(shape: &[usize], elements: &[i32]) -> Tensor {
    Tensor::from_slice(shape, elements).unwrap()
}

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

    // A cache with room to spare is written in place, and what lies beyond is not read.
    let mut roomy = inputs[2].as_slice::<f32>().unwrap().to_vec();
    roomy.resize(10, f32::NAN);
    let outputs = decoder(1).run(&one_step(floats(&[1, 1, 5, 2], &roomy))).unwrap();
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
fn all_layers_share_their_stages_and_the_lengths_stay_open() {
    let stages = |layers| {
        run(&decoder(layers).load().unwrap(), &one_step(mixed(&[1, 1, 2, 2], 3))).unwrap().stages
    };
    let deep = stages(4);
    assert_eq!(deep.len(), stages(1).len());
    assert!(serves(deep.last().unwrap(), &[("past", 0), ("new", 7), ("data 1", 7)]));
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

#[test]
fn four_bit_weights_stay_packed_and_are_shared_by_specialisations() {
    const WIDTH: usize = 4096;
    let product = node("y = com.microsoft:MatMulNBits x w scales").int("block_size", 16);
    let graph = graph([product.int("K", 16).int("N", WIDTH as i64)], "y").input("x", F32, "16");
    let graph = graph.constant("w", bytes_of(&[WIDTH, 1, 8], &[0x9a; 8 * WIDTH]));
    let model = graph.constant("scales", floats(&[WIDTH], &[0.5; WIDTH])).model().load().unwrap();
    let nibbles = |graph: &Graph| -> Option<Constant> {
        graph.live_values().into_iter().find_map(|value| match &graph[value].op {
            Op::Constant(c) if matches!(c.origin(), Origin::Nibbles(_)) => Some(c.clone()),
            _ => None,
        })
    };
    let [first, second] = [(); 2].map(|()| run(&model, &[counting(&[16])]).unwrap());
    // The even inputs add up to 56 and meet 10 - 8; the odd ones to 64, and meet 9 - 8.
    assert_eq!(first.outputs, [floats(&[WIDTH], &[88.0; WIDTH])]);
    assert_eq!(nibbles(&first.stages[0]).unwrap(), nibbles(&second.stages[0]).unwrap());
}

#[test]
fn a_quantised_gemm_adds_its_bias_before_scaling() {
    let gemm = node("y = com.microsoft:QGemm a sa za b sb zb c").float("alpha", 2.0);
    let inputs = [
        bytes_of(&[1, 1], &[13]),
        floats(&[], &[0.25]),
        bytes_of(&[], &[10]),
        bytes_of(&[1, 2], &[5, 1]),
        floats(&[2], &[1.0, 4.0]),
        bytes_of(&[2], &[1, 2]),
        lengths(&[2], &[2, 1]),
    ];
    assert_eq!(apply(gemm, &inputs), floats(&[1, 2], &[7.0, -4.0]));
}

#[test]
fn a_skip_norm_also_gives_the_sum_that_it_normalised() {
    let norm = node("y mean inverse sum = com.microsoft:SkipLayerNormalization x skip g _ bias");
    let inputs = [[1.0, 2.0], [0.0, 1.0], [3.0, 3.0], [1.0, 3.0]].map(|row| floats(&[2], &row));
    let outputs = try_apply(23, norm, &inputs).unwrap();
    assert_close(&outputs[0], &floats(&[2], &[-3.0, 3.0]));
    assert_eq!(outputs[3], floats(&[2], &[2.0, 6.0]));
}
