//! Mixtures of experts.

use graphc_ir::DType::F32;
use graphc_ir::{Op, Tensor};

use super::support::*;
use crate::proto;

const EXPERTS: usize = 16;

/// Experts of width 1, of which number `e` multiplies by `e` and adds 100.
fn mixture(router: proto::Node) -> proto::Model {
    let graph = graph([router.text("activation_type", "identity")], "y");
    let graph = graph.input("x", F32, "tokens 1").input("scores", F32, "tokens 16");
    let graph = graph.constant("w1", counting(&[EXPERTS, 1, 1]));
    let graph = graph.constant("w2", floats(&[EXPERTS, 1, 1], &[1.0; EXPERTS]));
    graph.constant("b2", floats(&[EXPERTS, 1], &[100.0; EXPERTS])).model()
}

fn router() -> proto::Node {
    node("y = com.microsoft:MoE x scores w1 _ w2 b2")
}

/// Tokens that are all 1, of which number `t` likes only the experts `t` and `t + 1`, wrapped.
fn tokens(count: usize) -> [Tensor; 2] {
    let score = |at: usize| {
        let is_liked = (at - at / EXPERTS) % EXPERTS < 2;
        if is_liked { 0.0 } else { f64::NEG_INFINITY }
    };
    let scores = Tensor::from_floats(F32, &[count, EXPERTS], (0..).map(score)).unwrap();
    [floats(&[count, 1], &vec![1.0; count]), scores]
}

#[test]
fn any_number_of_tokens_meet_their_own_experts() {
    for count in [1, 2, 3, 4, 5, 15] {
        let y = mixture(router().int("k", 2)).run(&tokens(count)).unwrap();
        let means: Vec<_> = (0..count).map(|token| 100.5 + token as f32).collect();
        assert_eq!(y, [floats(&[count, 1], &means)]);
    }
}

#[test]
fn the_last_of_equal_experts_wins_and_its_weight_may_be_normalised() {
    for (normalises, y) in [(0, 50.5), (1, 101.0)] {
        let model = mixture(router().int("normalize_routing_weights", normalises));
        assert_eq!(model.run(&tokens(1)).unwrap(), [floats(&[1, 1], &[y])]);
    }
}

#[test]
fn an_expert_works_on_no_more_rows_than_the_busiest_has() {
    let model = mixture(router().int("k", 2)).load().unwrap();
    let graph = run(&model, &tokens(64)).unwrap().segments.pop().unwrap();
    let matmuls = graph.live_values().into_iter().filter(|&x| graph[x].op == Op::MatMul);
    let rows: Vec<_> = matmuls.map(|x| graph.extents().hint(&graph.shape(x)[0])).collect();
    assert_eq!(rows, [8; 2 * EXPERTS]);
}

#[test]
fn three_bit_weights_cross_the_borders_of_bytes() {
    let mixture =
        node("y = com.microsoft:QMoE x scores w1 s1 _ w2 s2").int("expert_weight_bits", 3);
    // Each row holds the codes 0 to 7, whose zero is 4.
    let weights = bytes_of(&[1, 8, 3], &0o7654_3210_u32.to_le_bytes()[..3].repeat(8));
    let layer = [weights, floats(&[1, 8], &[1.0; 8])];
    let inputs = [&[counting(&[1, 8]), floats(&[1, 1], &[0.0])][..], &layer, &layer].concat();
    assert_eq!(apply(mixture, &inputs), floats(&[1, 8], &[28.0 * -4.0; 8]));
}

#[test]
fn quantised_experts_gate_their_interleaved_halves() {
    let line = "y = com.microsoft:QMoE x scores w1 s1 _ w2 s2";
    let mixture = node(line).text("activation_type", "swiglu").int("swiglu_fusion", 1);
    let mixture = mixture.float("activation_alpha", 0.0).float("activation_beta", 1.0);
    let inputs = [
        floats(&[1, 2], &[1.0, 2.0]),
        floats(&[1, 2], &[3.0, 0.0]),
        // The first expert's rows give 1, 2, 7 and −8.
        bytes_of(&[2, 4, 1], &[0x89, 0x98, 0x8f, 0x48, 0, 0, 0, 0]),
        floats(&[2, 4], &[1.0; 8]),
        bytes_of(&[2, 2, 1], &[0x89, 0x98, 0, 0]),
        floats(&[2, 2], &[1.0, 10.0, 1.0, 1.0]),
    ];
    // ½ · 1 · (2 + 1), and ½ · 4 · (−4 + 1).
    assert_eq!(apply(mixture.float("swiglu_limit", 4.0), &inputs), floats(&[1, 2], &[1.5, -60.0]));
}
