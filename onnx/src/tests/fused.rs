//! The `com.microsoft` operators for quantised models, norms and states.

use graphc_ir::DType::{self, F32};
use graphc_ir::{Constant, Graph, Op, Origin, Tensor};

use super::support::*;

#[test]
fn four_bit_weights_stay_packed_and_are_shared_by_specialisations() {
    const WIDTH: usize = 4096;
    let matmul = node("y = com.microsoft:MatMulNBits x w scales").int("block_size", 16);
    let graph = graph([matmul.int("K", 16).int("N", WIDTH as i64)], "y").input("x", F32, "16");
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
    assert_eq!(nibbles(&first.segments[0]).unwrap(), nibbles(&second.segments[0]).unwrap());
}

#[test]
fn activations_are_rounded_only_at_accuracy_level_4() {
    // Every weight is 1, and the one block of activations gets a scale of 1.
    let x = floats(&[32], &[[127.0].as_slice(), &[0.25; 31]].concat());
    let inputs = [x, bytes_of(&[1, 1, 16], &[0x99; 16]), floats(&[1], &[1.0])];
    for (level, sum) in [(0, 134.75), (3, 134.75), (4, 127.0)] {
        let matmul = node("y = com.microsoft:MatMulNBits x w scales").int("accuracy_level", level);
        let matmul = matmul.int("block_size", 32).int("K", 32).int("N", 1);
        assert_eq!(apply(matmul, &inputs), floats(&[1], &[sum]));
    }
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

#[test]
fn a_matmul_takes_the_scales_of_its_columns_in_either_place() {
    let (ones, scales) =
        (bytes_of(&[2, 2], &[1; 4]), [floats(&[2], &[1.0, 4.0]), floats(&[], &[0.5])]);
    for [first, second] in [[0, 1], [1, 0]] {
        let inputs = [ones.clone(), ones.clone(), scales[first].clone(), scales[second].clone()];
        let y = apply(node("y = com.microsoft:MatMulIntegerToFloat a b sa sb"), &inputs);
        assert_eq!(y, floats(&[2, 2], &[1.0, 4.0, 1.0, 4.0]));
    }
}

#[test]
fn group_indices_say_which_scale_and_zero_point_each_weight_has() {
    let matmul = node("y = com.microsoft:MatMulNBits x w scales zeros groups").int("block_size", 2);
    let (x, weights) = (floats(&[4], &[1.0; 4]), bytes_of(&[1, 2, 1], &[0x21, 0x43]));
    // The weights 1, 2, 3 and 4 stand for themselves in group 0, and for 0 to 30 in group 1.
    let (scales, zeros) = (floats(&[2], &[1.0, 10.0]), bytes_of(&[1], &[0x10]));
    for (groups, sum) in [([0, 0, 1, 1], 53.0), ([1, 0, 1, 0], 26.0), ([0, 1, 1, 1], 61.0)] {
        let inputs =
            [x.clone(), weights.clone(), scales.clone(), zeros.clone(), lengths(&[4], &groups)];
        assert_eq!(apply(matmul.clone().int("K", 4).int("N", 1), &inputs), floats(&[1], &[sum]));
    }
}

#[test]
fn four_bit_floats_come_high_bits_first_in_blocks_that_span_rows() {
    let matmul = node("y = com.microsoft:MatMulBnb4 x w peaks").int("K", 3).int("N", 2);
    let inputs = [
        floats(&[3], &[1.0, 10.0, 100.0]),
        bytes_of(&[3], &[0x35, 0x7d, 0x0f]),
        floats(&[2], &[1.0, 4.0]),
    ];
    let y = |kind| apply(matmul.clone().int("block_size", 4).int("quant_type", kind), &inputs);
    assert_close(&y(0), &floats(&[2], &[31.0, -100.5]));
    assert_close(&y(1), &floats(&[2], &[-2.242_652, 360.562_62]));
}

#[test]
fn quantised_embeddings_are_summed_and_normalised() {
    let line = "y = com.microsoft:QEmbedLayerNormalization ids _ words places _ g b _ \
                s1 s2 _ s3 s4 z1 z2 _ z3 z4";
    let tables = [bytes_of(&[2, 2], &[9, 9, 3, 1]), bytes_of(&[1, 2], &[0, 3])];
    let norm = [bytes_of(&[2], &[4, 6]), bytes_of(&[2], &[1, 2])];
    let scales = [1.0, 0.5, 0.5, 10.0].map(|scale| floats(&[], &[scale]));
    let zeros = [1, 0, 2, 1].map(|zero| bytes_of(&[], &[zero]));
    let inputs = [&[lengths(&[1, 1], &[1])][..], &tables, &norm, &scales, &zeros].concat();
    // The sum is (2, 1.5), which the norm makes (1, −1).
    assert_close(&apply(node(line), &inputs), &floats(&[1, 1, 2], &[1.0, 8.0]));
}

#[test]
fn a_quantised_choice_rescales_both_sides() {
    let side =
        |codes, scale, zero| [bytes_of(&[2], codes), floats(&[], &[scale]), bytes_of(&[], &[zero])];
    let condition = [Tensor::from_slice(&[2], &[true, false]).unwrap()];
    let (yes, no, result) = (side(&[5, 6], 2.0, 1), side(&[7, 8], 0.5, 2), side(&[0, 0], 1.0, 10));
    let inputs = [&condition[..], &yes, &no, &result[1..]].concat();
    let y = apply(node("y = com.microsoft:QLinearWhere c a sa za b sb zb s z"), &inputs);
    assert_eq!(y, bytes_of(&[2], &[18, 13]));
}

#[test]
fn a_quantised_conv_and_pool_take_their_channels_last() {
    let x = bytes_of(&[1, 3, 2], &[1, 6, 2, 5, 3, 4]);
    let pool = node("y = com.microsoft:NhwcMaxPool x").ints("kernel_shape", &[2]);
    assert_eq!(apply(pool, std::slice::from_ref(&x)), bytes_of(&[1, 2, 2], &[2, 6, 3, 5]));

    let conv = node("y = com.microsoft:QLinearConv x sx zx w sw zw s z").int("channels_last", 1);
    let plain = [floats(&[], &[1.0]), bytes_of(&[], &[0])];
    let inputs = [&[x][..], &plain, &[bytes_of(&[1, 2, 1], &[10, 1])], &plain, &plain].concat();
    assert_eq!(apply(conv, &inputs), bytes_of(&[1, 3, 1], &[16, 25, 34]));
}

#[test]
fn quantising_divides_in_a_half_type_only_if_told_to() {
    let [x, scale] = [2050.0, 3.0].map(|x| Tensor::from_floats(DType::F16, &[], [x]).unwrap());
    let zero = Tensor::from_slice(&[], &[0_i16]).unwrap();
    // The quotient is 683⅓. In f16 it is 683½, and so rounds up.
    let inputs = [x, scale, zero];
    let code = |node| apply(node, &inputs).to_integers().unwrap()[0];
    let quantize = node("y = QuantizeLinear x scale zero");
    assert_eq!([code(quantize.clone()), code(quantize.int("precision", 10))], [683, 684]);
}

#[test]
fn a_causal_conv_carries_its_state_in_either_layout() {
    let conv = node("y state = com.microsoft:CausalConvWithState x w _ past");
    let weights = floats(&[2, 1, 2], &[10.0, 1.0, 0.0, -1.0]);
    let run = |is_last, past_shape: &[usize], x: &[f32]| {
        let inputs = [floats(&[1, 2, 2], x), weights.clone(), floats(past_shape, &[5.0, 6.0])];
        try_apply(23, conv.clone().int("channels_last", is_last), &inputs).unwrap()
    };
    assert_eq!(
        run(0, &[1, 2, 1], &[1.0, 2.0, 3.0, 4.0]),
        [floats(&[1, 2, 2], &[51.0, 12.0, -3.0, -4.0]), floats(&[1, 2, 1], &[2.0, 4.0])]
    );
    assert_eq!(
        run(1, &[1, 1, 2], &[1.0, 3.0, 2.0, 4.0]),
        [floats(&[1, 2, 2], &[51.0, -3.0, 12.0, -4.0]), floats(&[1, 1, 2], &[2.0, 4.0])]
    );
}

#[test]
fn linear_attention_may_have_fewer_key_heads_than_value_heads() {
    let attention =
        node("y state = com.microsoft:LinearAttention q k v").text("update_rule", "linear");
    let (q, k) = (floats(&[1, 2, 1], &[1.0, 2.0]), floats(&[1, 2, 1], &[1.0, 10.0]));
    let inputs = [q, k, floats(&[1, 2, 2], &[1.0, 2.0, 3.0, 4.0])];
    assert_eq!(
        try_apply(23, attention.int("q_num_heads", 1).int("kv_num_heads", 2), &inputs).unwrap(),
        [floats(&[1, 2, 2], &[1.0, 2.0, 62.0, 84.0]), floats(&[1, 2, 1, 1], &[31.0, 42.0])]
    );
}

#[test]
fn a_bias_is_not_scaled_with_the_rows() {
    let matmul = node("y = com.microsoft:MatMulIntegerToFloat a b sa sb _ _ bias");
    let operands = [bytes_of(&[2, 1], &[1, 1]), bytes_of(&[1, 1], &[1])];
    let rest = [floats(&[2, 1], &[1.0, 10.0]), floats(&[], &[1.0]), floats(&[1], &[100.0])];
    assert_eq!(apply(matmul, &[&operands[..], &rest].concat()), floats(&[2, 1], &[101.0, 110.0]));
}
