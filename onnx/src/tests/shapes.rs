//! Shape arithmetic, and keeping dimensions symbolic through it.

use graphc_ir::DType::F32;
use graphc_ir::{Graph, Tensor};

use super::support::*;
use crate::proto;

fn only_segment(graph: proto::Graph, inputs: &[Tensor]) -> (Graph, Tensor) {
    let Outcome { mut outputs, mut segments } =
        run(&graph.model().load().unwrap(), inputs).unwrap();
    assert_eq!(segments.len(), 1);
    (segments.remove(0), outputs.remove(0))
}

#[test]
fn an_exported_reshape_and_expand_pin_nothing() {
    let nodes = [
        node("leading = Shape x").int("end", 2),
        node("split = Concat leading heads").int("axis", 0),
        node("t = Reshape x split"),
        node("keeps = Equal split minus"),
        node("sizes = Where keeps one split"),
        node("y = Expand t sizes"),
    ];
    let graph = graph(nodes, "y").input("x", F32, "batch length 6");
    let graph = graph.constant("heads", vector(&[2, -1])).constant("minus", vector(&[-1]));
    let (graph, y) = only_segment(graph.constant("one", vector(&[1])), &[counting(&[1, 5, 6])]);
    assert_eq!(y, counting(&[1, 5, 2, 3]));
    assert!(serves(&graph, &[("batch", 9), ("length", 1)]));
}

#[test]
fn a_cache_that_starts_empty_may_grow() {
    let nodes = [
        node("all = Concat past x").int("axis", 0),
        node("before = Size past"),
        node("after = Size all"),
        node("positions = Range before after one"),
        node("tail = Slice all zero end"),
        node("y = Gather tail positions"),
    ];
    let graph = graph(nodes, "y").input("past", F32, "past").input("x", F32, "new");
    let graph = graph.constant("one", integers(&[], &[1])).constant("zero", vector(&[0]));
    let graph = graph.constant("end", vector(&[i64::MAX]));
    let (graph, y) = only_segment(graph, &[counting(&[0]), counting(&[3])]);
    assert_eq!(y, counting(&[3]));
    assert!(graph.extents().guards().is_empty());
}

#[test]
fn a_slice_of_a_table_holds_up_to_its_length() {
    let nodes = [node("length = Shape x"), node("y = Slice table zero length")];
    let graph = graph(nodes, "y").input("x", F32, "n").constant("table", counting(&[8]));
    let (graph, _) = only_segment(graph.constant("zero", vector(&[0])), &[counting(&[3])]);
    assert_eq!([1, 8, 9].map(|n| serves(&graph, &[("n", n)])), [true, true, false]);
}

#[test]
fn same_padding_serves_any_length_but_0() {
    let conv = node("y = Conv x w").text("auto_pad", "SAME_UPPER").ints("strides", &[2]);
    let graph = graph([conv], "y").input("x", F32, "1 1 n").constant("w", counting(&[1, 1, 3]));
    let (graph, y) = only_segment(graph, &[counting(&[1, 1, 4])]);
    assert_eq!(y, floats(&[1, 1, 2], &[5.0, 3.0]));
    assert_eq!([2, 7, 0].map(|n| serves(&graph, &[("n", n)])), [true, true, false]);
}

#[test]
fn slices_clamp_their_bounds() {
    let cases: [([i64; 3], &[f32]); 7] = [
        ([-1, i64::MIN, -1], &[3.0, 2.0, 1.0, 0.0]),
        ([i64::MAX, 0, -2], &[3.0, 1.0]),
        ([-9, 9, 3], &[0.0, 3.0]),
        ([-9, -9, -1], &[0.0]),
        ([3, 1, 1], &[]),
        ([1, i64::MAX, i64::MAX], &[1.0]),
        ([2, i64::MIN, i64::MIN], &[2.0]),
    ];
    for ([start, end, step], expected) in cases {
        let inputs = [counting(&[4]), vector(&[start]), vector(&[end]), vector(&[step])];
        assert_eq!(
            apply(node("y = Slice x a b _ c"), &inputs),
            floats(&[expected.len()], expected)
        );
    }
}

#[test]
fn a_zero_in_a_reshape_copies_unless_it_is_allowed() {
    let reshape = node("y = Reshape x shape");
    assert_eq!(
        apply(reshape.clone(), &[counting(&[2, 6]), vector(&[0, 3, -1])]).shape(),
        [2, 3, 2]
    );
    assert_eq!(
        apply(reshape.int("allowzero", 1), &[counting(&[2, 0]), vector(&[0, 5])]).shape(),
        [0, 5]
    );
}

#[test]
fn pads_fill_in_every_mode() {
    let cases = [
        ("constant", [2, -1], &[0, 0, 1, 2][..]),
        ("constant", [-4, 2], &[0]),
        ("edge", [1, 2], &[1, 1, 2, 3, 3, 3]),
        ("reflect", [3, 2], &[2, 3, 2, 1, 2, 3, 2, 1]),
        ("wrap", [4, 1], &[3, 1, 2, 3, 1, 2, 3, 1]),
    ];
    for (mode, pads, expected) in cases {
        let pad = node("y = Pad x pads").text("mode", mode);
        assert_eq!(apply(pad, &[vector(&[1, 2, 3]), vector(&pads)]), vector(expected));
    }
}

#[test]
fn arithmetic_on_32_bit_extents_holds_only_until_it_wraps() {
    let nodes = [
        node("long = Shape x"),
        node("n = Cast long").int("to", 6),
        node("falling = Mul n factor"),
        node("back = Div falling factor"),
        node("shape = Cast back").int("to", 7),
        node("y = Reshape x shape"),
    ];
    let factor = Tensor::from_floats(graphc_ir::DType::I32, &[1], [-1e6]).unwrap();
    let graph = graph(nodes, "y").input("x", F32, "n").constant("factor", factor);
    let (graph, _) = only_segment(graph, &[counting(&[3])]);
    assert_eq!([3, 2148].map(|n| serves(&graph, &[("n", n)])), [true, false]);
}

#[test]
fn float_arithmetic_on_extents_holds_only_while_it_is_exact() {
    let size_at = |operator: &str, operand: f32, n: usize| {
        let nodes = [
            node("long = Shape x"),
            node("n = Cast long").int("to", 1),
            node(&format!("scaled = {operator} n operand")),
            node("shape = Cast scaled").int("to", 7),
            node("y = ConstantOfShape shape"),
        ];
        let graph = graph(nodes, "y").input("x", F32, "n");
        only_segment(graph.constant("operand", floats(&[], &[operand])), &[counting(&[n])])
    };
    let (graph, y) = size_at("Mul", 1.5, 7);
    assert_eq!(y.shape(), [10]);
    assert_eq!([8, 5_592_405, 5_592_406].map(|n| serves(&graph, &[("n", n)])), [true, true, false]);
    let (graph, y) = size_at("Div", 160.0, 479);
    assert_eq!(y.shape(), [2]);
    assert_eq!([480, 1 << 24].map(|n| serves(&graph, &[("n", n)])), [true, false]);
    // The f32 nearest 0.7 is less, but the product rounds up to 7.
    assert_eq!(size_at("Mul", 0.7, 10).1.shape(), [7]);
}

#[test]
fn a_concat_ignores_the_other_extents_of_an_empty_part() {
    let concat = node("y = Concat a b").int("axis", 1);
    let (empty, full) = (counting(&[1, 0, 5]), counting(&[2, 4, 3]));
    assert_eq!(apply(concat.clone(), &[empty.clone(), full.clone()]), full);
    assert_eq!(apply(concat.clone(), &[full.clone(), empty]), full);
    assert_refused(try_apply(23, concat, &[counting(&[0, 1, 3]), full]), &["can't be joined"]);
}
