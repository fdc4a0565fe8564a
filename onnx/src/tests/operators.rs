//! Operators whose decomposition has a corner to get wrong.

use graphc_ir::{DType, Tensor};

use super::support::*;

#[test]
fn softmax_flattens_before_opset_13() {
    let softmax = node("y = Softmax x").int("axis", 1);
    for (opset, share) in [(11, 0.25), (13, 0.5)] {
        let y = try_apply(opset, softmax.clone(), &[floats(&[1, 2, 2], &[3.0; 4])]).unwrap();
        assert_eq!(y, [floats(&[1, 2, 2], &[share; 4])]);
    }
}

#[test]
fn axes_come_as_an_attribute_or_as_an_input() {
    let (x, sums) = (counting(&[2, 2]), floats(&[2, 1], &[1.0, 5.0]));
    let old = try_apply(11, node("y = ReduceSum x").ints("axes", &[-1]), std::slice::from_ref(&x));
    assert_eq!(old.unwrap()[0], sums);
    assert_eq!(apply(node("y = ReduceSum x axes"), &[x, vector(&[-1])]), sums);
}

#[test]
fn layer_norm_works_in_every_float_type() {
    for dtype in [DType::F16, DType::BF16, DType::F32, DType::F64] {
        let typed = |elements: [f64; 2]| Tensor::from_floats(dtype, &[2], elements).unwrap();
        let norm = node("y = LayerNormalization x g b").float("epsilon", 0.0);
        let y = apply(norm, &[typed([1000.0, 3000.0]), typed([2.0, 3.0]), typed([0.5, 0.0])]);
        assert_eq!(y, typed([-1.5, 3.0]));
    }
}

#[test]
fn a_remainder_has_the_sign_that_fmod_chooses() {
    let inputs = [vector(&[-7, 7, -6, 7]), vector(&[3, -3, 3, 3])];
    assert_eq!(apply(node("y = Mod a b"), &inputs), vector(&[2, -2, 0, 1]));
    assert_eq!(apply(node("y = Mod a b").int("fmod", 1), &inputs), vector(&[-1, 1, 0, 1]));
}

#[test]
fn each_coordinate_of_an_index_wraps_and_is_checked_by_itself() {
    let x = counting(&[2, 3]);
    let gather = |operator: &str, indices| {
        try_apply(23, node(&format!("y = {operator} x i")), &[x.clone(), indices])
    };
    assert_eq!(gather("GatherND", vector(&[-1, -3])).unwrap(), [floats(&[], &[3.0])]);
    assert_eq!(
        gather("GatherElements", integers(&[1, 2], &[-1, 0])).unwrap(),
        [floats(&[1, 2], &[3.0, 1.0])]
    );
    assert_refused(gather("GatherND", vector(&[0, 3])), &["index 3"]);
    assert_refused(gather("GatherElements", integers(&[1, 1], &[2])), &["index 2"]);
    assert_refused(gather("Gather", integers(&[], &[-3])), &["index -3"]);
}

#[test]
fn scatters_combine_repeated_indices() {
    let inputs = [vector(&[1, -2]), vector(&[1, -1]), vector(&[3, -5])];
    for (reduction, combined) in [("none", -5), ("add", -4), ("mul", 30), ("max", 3), ("mean", -2)]
    {
        let scatter = node("y = ScatterElements x i u").text("reduction", reduction);
        assert_eq!(apply(scatter, &inputs), vector(&[1, combined]));
    }
}

#[test]
fn einsum_contracts_broadcasts_and_takes_diagonals() {
    let (square, column) = (counting(&[2, 2]), floats(&[2, 1], &[1.0, 10.0]));
    let cases = [
        ("ij,jk", floats(&[2, 1], &[10.0, 32.0])),
        ("ji,jk->ki", floats(&[1, 2], &[20.0, 31.0])),
        ("ii,ik->i", floats(&[2], &[0.0, 30.0])),
        ("ij,ij->", floats(&[], &[51.0])),
        ("...j, ...k -> ...", floats(&[2], &[1.0, 50.0])),
    ];
    for (equation, expected) in cases {
        let einsum = node("y = Einsum a b").text("equation", equation);
        assert_eq!(apply(einsum, &[square.clone(), column.clone()]), expected, "{equation}");
    }
}

#[test]
fn top_k_keeps_ties_in_order() {
    let outputs = try_apply(23, node("v i = TopK x k"), &[vector(&[1, 5, 2, 5]), vector(&[3])]);
    assert_eq!(outputs.unwrap(), [vector(&[5, 5, 2]), vector(&[1, 3, 2])]);
}

#[test]
fn unique_may_keep_the_order_of_first_appearance() {
    let unique = node("y first inverse counts = Unique x").int("sorted", 0);
    let outputs = try_apply(23, unique, &[vector(&[7, 1, 7, 3])]).unwrap();
    assert_eq!(outputs, [&[7, 1, 3][..], &[0, 1, 3], &[0, 1, 0, 2], &[2, 1, 1]].map(vector));
}

#[test]
fn a_suppressed_box_suppresses_no_other() {
    let boxes = floats(&[1, 3, 4], &[0.0, 0.0, 1.0, 4.0, 0.0, 2.0, 1.0, 6.0, 0.0, 4.0, 1.0, 8.0]);
    let inputs = [boxes, floats(&[1, 1, 3], &[0.7, 0.8, 0.9]), vector(&[9]), floats(&[], &[0.3])];
    let kept = apply(node("y = NonMaxSuppression b s most overlap"), &inputs);
    assert_eq!(kept, integers(&[2, 3], &[0, 0, 2, 0, 0, 0]));
}

#[test]
fn a_reversed_layer_starts_at_each_sequence_s_own_end() {
    let layer = node("y last = RNN x w r _ lengths").text("direction", "reverse");
    let x = floats(&[2, 2, 1], &[0.1, 0.2, 0.3, 9.0]);
    let one = floats(&[1, 1, 1], &[1.0]);
    let lengths = Tensor::from_slice(&[2], &[2, 1]).unwrap();
    let outputs = try_apply(23, layer, &[x, one.clone(), one, lengths]).unwrap();
    let (late, short) = (0.3_f32.tanh(), 0.2_f32.tanh());
    assert_close(&outputs[0], &floats(&[2, 1, 2, 1], &[(0.1 + late).tanh(), short, late, 0.0]));
}

#[test]
fn an_lstm_takes_its_gates_in_the_order_input_output_forget_cell() {
    let (one, memory) = (floats(&[1, 1, 1], &[1.0]), floats(&[1, 1, 1], &[2.0]));
    let inputs =
        [one, floats(&[1, 4, 1], &[0.1, 0.5, 1.0, 2.0]), floats(&[1, 4, 1], &[0.0; 4]), memory];
    let outputs = try_apply(23, node("y h c = LSTM x w r _ _ _ c0"), &inputs).unwrap();
    let sigmoid = |x: f32| 1.0 / (1.0 + (-x).exp());
    let memory = sigmoid(1.0) * 2.0 + sigmoid(0.1) * 2_f32.tanh();
    assert_close(&outputs[1], &floats(&[1, 1, 1], &[sigmoid(0.5) * memory.tanh()]));
    assert_close(&outputs[2], &floats(&[1, 1, 1], &[memory]));
}

#[test]
fn attention_gives_zeros_to_a_query_with_no_key() {
    let zeros = floats(&[1, 1, 2, 1], &[0.0; 2]);
    let mask = Tensor::from_slice(&[2, 2], &[false, true, true, true]).unwrap();
    let inputs = [zeros.clone(), zeros, floats(&[1, 1, 2, 1], &[2.0, 4.0]), mask];
    let y = apply(node("y = Attention q k v mask").int("is_causal", 1), &inputs);
    assert_eq!(y, floats(&[1, 1, 2, 1], &[0.0, 3.0]));
}

#[test]
fn a_half_spectrum_turns_back_into_its_signal() {
    let signal = mixed(&[1, 6, 1], 3);
    let half = apply(node("y = DFT x").int("onesided", 1), std::slice::from_ref(&signal));
    assert_eq!(half.shape(), [1, 4, 2]);
    assert_close(&apply(node("y = DFT x").int("onesided", 1).int("inverse", 1), &[half]), &signal);
}

#[test]
fn quantising_to_four_bits_saturates_there_block_by_block() {
    let quantize = node("y = QuantizeLinear x s").int("output_dtype", 22).int("axis", 0);
    let inputs = [floats(&[3], &[2.5, -99.0, 30.0]), floats(&[2], &[1.0, 10.0])];
    assert_eq!(apply(quantize.int("block_size", 2), &inputs).to_integers().unwrap(), [2, -8, 3]);
}

#[test]
fn zeros_survive_dynamic_quantisation() {
    let nodes = [node("q s z = DynamicQuantizeLinear x"), node("y = DequantizeLinear q s z")];
    let zeros = [floats(&[3], &[0.0; 3])];
    assert_eq!(graph(nodes, "y").input("x", DType::F32, "3").model().run(&zeros).unwrap(), zeros);
}

#[test]
fn random_operators_follow_their_distributions_and_differ_by_node() {
    let nodes = [
        node("normal = RandomNormalLike x").float("mean", 3.0).float("scale", 2.0),
        node("uniform = RandomUniform").ints("shape", &[100, 100]).float("low", -1.0),
        node("other = RandomUniform").ints("shape", &[100, 100]).float("low", -1.0),
    ];
    let model =
        graph(nodes, "normal uniform other").input("x", graphc_ir::DType::F32, "10000").model();
    let outputs = model.run(&[counting(&[10_000])]).unwrap();
    assert_ne!(outputs[1], outputs[2]);
    for (drawn, mean, variance) in [(&outputs[0], 3.0, 4.0), (&outputs[1], 0.0, 1.0 / 3.0)] {
        let drawn = drawn.to_floats().unwrap();
        let moment = |power| drawn.iter().map(|x| (x - mean).powi(power)).sum::<f64>() / 1e4;
        assert!(moment(1).abs() < 0.05 && (moment(2) / variance - 1.0).abs() < 0.05);
    }
}

#[test]
fn attention_refuses_an_unknown_kind_of_scores() {
    let attention = node("y k v scores = Attention x x x").int("qk_matmul_output_mode", 4);
    let model = graph([attention], "scores").input("x", DType::F32, "1 1 2 2").in_opset(23);
    assert_refused(model.run(&[counting(&[1, 1, 2, 2])]), &["qk_matmul_output_mode is 4"]);
}
