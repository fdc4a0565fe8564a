//! Functions, branches, loops and graph breaks.

use graphc_ir::DType::{Bool, F32};
use graphc_ir::{Function, Limits, Op};

use super::support::*;
use crate::proto::{self, AttributeKind};

#[test]
fn functions_take_attributes_defaults_and_omitted_inputs() {
    let reference = proto::Attribute { ref_attr_name: bytes("slope"), ..Default::default() };
    let leak = node("t = LeakyRelu p").with("alpha", AttributeKind::Float, reference);
    let mut leaky = function("Leaky", "p low", [leak, node("q = Clip t low")], "q p");
    leaky.attribute_proto = node("_ = _").float("slope", 0.5).attribute;
    let nodes = [node("a same = local:Leaky x"), node("b = local:Leaky x low").float("slope", 4.0)];
    let graph = graph(nodes, "a same b").input("x", F32, "").constant("low", floats(&[], &[-3.0]));
    let model = proto::Model { functions: vec![leaky], ..graph.model() };
    let expected = [-0.5, -1.0, -3.0].map(|x| floats(&[], &[x]));
    assert_eq!(model.run(&[floats(&[], &[-1.0])]).unwrap(), expected);
}

#[test]
fn a_branch_on_an_input_builds_only_the_side_taken() {
    let branch = node("y = If flag")
        .subgraph("then_branch", graph([node("a = Add x later")], "a"))
        .subgraph("else_branch", graph([node("a = Concat x x").int("axis", 0)], "a"));
    let graph = graph([branch, node("later = Mul x x")], "y");
    let model = graph.input("flag", Bool, "").input("x", F32, "3").model();
    let run = |flag| model.run(&[truth(flag), counting(&[3])]).unwrap().remove(0);
    assert_eq!(run(true), floats(&[3], &[0.0, 2.0, 6.0]));
    assert_eq!(run(false).shape(), [6]);
}

/// Doubles `x` while `again` holds, at most `count` times, and collects the trip numbers.
fn doubling(again: &str, count: i64) -> proto::Model {
    let body = graph([node("twice = Add x x"), node(again)], "again twice i").parameters("i c x");
    let graph = graph([node("y all = Loop count yes x").subgraph("body", body)], "y all");
    let graph = graph.constant("count", integers(&[], &[count])).constant("yes", truth(true));
    graph.constant("two", integers(&[], &[2])).input("x", F32, "").model()
}

#[test]
fn loops_go_on_until_their_count_or_condition_ends_them() {
    let cases = [
        ("again = Identity c", 4, &[0, 1, 2, 3][..]),
        ("again = Identity c", 0, &[]),
        ("again = Less i two", i64::MAX, &[0, 1, 2]),
    ];
    for (again, count, trips) in cases {
        let outputs = doubling(again, count).run(&[floats(&[], &[1.0])]).unwrap();
        assert_eq!(outputs, [floats(&[], &[(1 << trips.len()) as f32]), vector(trips)]);
    }
}

#[test]
fn data_may_end_a_loop() {
    let run = |x| doubling("again = Less x twice", 3).run(&[floats(&[], &[x])]).unwrap();
    assert_eq!(run(1.0), [floats(&[], &[8.0]), vector(&[0, 1, 2])]);
    assert_eq!(run(-1.0), [floats(&[], &[-2.0]), vector(&[0])]);
}

#[test]
fn a_loop_that_changes_a_sequence_is_unrolled_up_to_a_limit() {
    let body = graph([node("more = SequenceInsert all x")], "c more").parameters("i c all");
    let nodes = [
        node("none = SequenceEmpty"),
        node("parts = Loop count yes none").subgraph("body", body),
        node("y = ConcatFromSequence parts").int("axis", 0),
    ];
    let graph =
        graph(nodes, "y").constant("count", integers(&[], &[51])).constant("yes", truth(true));
    let (model, x) = (graph.input("x", F32, "1").model().load().unwrap(), [floats(&[1], &[2.0])]);
    assert_eq!(run(&model, &x).unwrap().outputs, [floats(&[51], &[2.0; 51])]);
    let mut limits = Limits::default();
    limits.unrolling = 50;
    assert_refused(run_within(&model, &x, limits), &["the 50 that are unrolled"]);
}

#[test]
fn a_scan_follows_its_axes_and_directions() {
    let body = graph([node("sum = Add total row")], "sum sum").parameters("total row");
    let scan = node("last all = Scan start x").subgraph("body", body).int("num_scan_inputs", 1);
    let scan = scan.ints("scan_input_axes", &[1]).ints("scan_input_directions", &[1]);
    let outputs = try_apply(23, scan, &[counting(&[1]), counting(&[1, 3])]).unwrap();
    assert_eq!(outputs, [floats(&[1], &[3.0]), floats(&[3, 1], &[2.0, 3.0, 3.0])]);
}

#[test]
fn sequences_live_inside_a_model() {
    let nodes = [
        node("parts = SplitToSequence x two"),
        node("last = SequenceAt parts two"),
        node("fewer = SequenceErase parts"),
        node("turned = SequenceInsert fewer last zero"),
        node("y = ConcatFromSequence turned").int("axis", 0),
    ];
    let graph = graph(nodes, "y").input("x", F32, "5").constant("two", integers(&[], &[2]));
    let outputs = graph.constant("zero", integers(&[], &[0])).model().run(&[counting(&[5])]);
    assert_eq!(outputs.unwrap(), [floats(&[5], &[4.0, 0.0, 1.0, 2.0, 3.0])]);
}

#[test]
fn a_later_segment_reuses_earlier_work_and_serves_every_count() {
    let nodes = [node("t = Floor x"), node("n = Cast t").int("to", 7), node("y = Expand t n")];
    let model = graph(nodes, "y").input("x", F32, "1").model().load().unwrap();
    let Outcome { outputs, segments } = run(&model, &[floats(&[1], &[2.5])]).unwrap();
    assert_eq!(outputs, [floats(&[2], &[2.0, 2.0])]);
    let [_, last] = &segments[..] else { panic!("there are {} segments", segments.len()) };
    let is_floor = |&value: &_| matches!(last[value].op, Op::Map(Function::Floor, _));
    assert!(!last.live_values().iter().any(is_floor));
    let [symbol] = Vec::from_iter(last.extents().symbols().keys())[..] else { panic!("{last}") };
    assert!((0..=4).all(|count| serves(last, &[(symbol, count)])));
}

#[test]
fn a_long_chain_in_reverse_order_needs_no_deep_stack() {
    const LENGTH: usize = 30_001;
    let nodes = (0..LENGTH).rev().map(|index| node(&format!("v{} = Neg v{index}", index + 1)));
    let model = graph(nodes, &format!("v{LENGTH}")).input("v0", F32, "").model();
    assert_eq!(model.run(&[floats(&[], &[2.0])]).unwrap(), [floats(&[], &[-2.0])]);
}
