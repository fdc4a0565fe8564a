//! Models that are refused, and what is said of them.

use graphc_ir::DType::F32;
use graphc_ir::{ErrorKind, Limits};
use prost::Message;

use super::support::*;
use crate::proto;

fn on_x(nodes: impl IntoIterator<Item = proto::Node>) -> proto::Model {
    graph(nodes, "y").input("x", F32, "2").model()
}

#[test]
fn every_unsupported_operator_is_listed_with_a_node() {
    let branch = graph([node("a = Inner x")], "a");
    let mut model = on_x([
        node("broken = Neg nowhere"),
        proto::Node { name: bytes("first"), ..node("t = acme:Outer x") },
        node("u = If x").subgraph("then_branch", branch),
        node("y = local:Call t"),
    ]);
    model.functions.push(function("Call", "p", [node("q = Deep p")], "q"));
    let phrases = ["acme.Outer (node \"first\")", "Inner (node \"Inner a\")", "Deep (node"];
    assert_refused(model.load(), &phrases);
    assert_eq!(model.load().unwrap_err().kind(), ErrorKind::Unsupported);
}

#[test]
fn malformed_graphs_are_refused_at_load() {
    let cases = [
        (vec![node("y = Relu x").int("slope", 1)], "Relu node \"Relu y\": unknown attribute slope"),
        (vec![node("y = Relu z")], "nothing computes \"z\""),
        (vec![node("y = Relu x x")], "more than 1 input"),
        (vec![node("y = Relu x"), node("y = Neg x")], "defined twice"),
        (vec![node("y = Add x z"), node("z = Neg y")], "cycle"),
    ];
    for (nodes, phrase) in cases {
        assert_refused(on_x(nodes).load(), &[phrase]);
    }
    assert_refused(graph([], "").in_opset(1000).load(), &["opset 1000"]);
}

#[test]
fn errors_in_specialising_name_the_operator_and_the_node() {
    let cases = [
        (node("y = Softmax x").int("axis", 4), "no axis 4"),
        (node("y = Softmax x").float("axis", 0.0), "axis must be an integer"),
        (node("y = Gather x"), "input 1 is missing"),
        (node("y = Gelu x").text("approximate", "fast"), "none, tanh"),
        (node("y = Cast x").int("to", 17), "8-bit floats"),
        (node("_ y = Neg x"), "only 1 output"),
    ];
    for (node, phrase) in cases {
        let place = format!("{} node \"culprit\"", proto::text(&node.op_type));
        let model = on_x([proto::Node { name: bytes("culprit"), ..node }]);
        assert_refused(model.run(&[counting(&[2])]), &[&place, phrase]);
    }
}

#[test]
fn a_count_that_comes_from_data_must_be_an_integer() {
    let model = graph([node("y = TopK x x")], "y").input("x", F32, "1").model();
    assert_refused(model.run(&[counting(&[1])]), &["a count is needed, not f32[]"]);
}

#[test]
fn a_tensor_must_have_the_data_that_its_shape_claims() {
    for (dims, phrase) in
        [(vec![1 << 40], "bytes, not 8"), (vec![1 << 62, 4], "too large"), (vec![-2], "no shape")]
    {
        let initializer = vec![proto::Tensor { dims, ..stored("w", &counting(&[2])) }];
        assert_refused(proto::Graph { initializer, ..graph([], "w") }.model().load(), &[phrase]);
    }
}

#[test]
fn functions_that_recurse_or_multiply_meet_a_limit() {
    let mut model = on_x([node("y = local:F0 x")]);
    model.functions.push(function("F0", "p", [node("q = local:F0 p")], "q"));
    assert_refused(model.load(), &["nest more than 32"]);

    let doubling = |level: usize| {
        let calls = ["t = local:F{} p", "q = local:F{} t"];
        let calls = calls.map(|call| node(&call.replace("{}", &(level + 1).to_string())));
        function(&format!("F{level}"), "p", calls, "q")
    };
    model.functions = (0..30).map(doubling).collect();
    model.functions.push(function("F30", "p", [node("q = Neg p")], "q"));
    let mut limits = Limits::default();
    limits.nodes = 1000;
    assert_refused(crate::from_bytes(&model.encode_to_vec(), None, &limits), &["1000 nodes"]);
}

#[test]
fn damaged_bytes_never_panic() {
    let nodes = [node("t = Conv x w").ints("pads", &[1, 1]), node("y = Reshape t shape")];
    let graph = graph(nodes, "y").constant("x", counting(&[1, 1, 3]));
    let graph = graph.constant("w", counting(&[1, 1, 2])).constant("shape", vector(&[2, -1]));
    let whole = graph.model().encode_to_vec();
    let mut refused = 0;
    for (position, byte) in itertools::iproduct!(0..whole.len(), [0, 1, 2, 0x7f, 0xff]) {
        let mut damaged = whole.clone();
        damaged[position] = byte;
        let model = crate::from_bytes(&damaged, None, &Limits::default());
        refused +=
            usize::from(model.and_then(|model| model.specialise(&Default::default())).is_err());
    }
    assert!(refused > whole.len());
}

#[test]
fn a_sequence_length_outside_the_input_is_refused() {
    for length in [4, 9, -1] {
        for (name, gates) in [("RNN", 1), ("GRU", 3), ("LSTM", 4)] {
            let layer = node(&format!("y = {name} x w r _ lengths"));
            let weights = counting(&[1, gates, 1]);
            let inputs = [counting(&[3, 1, 1]), weights.clone(), weights, vector(&[length])];
            assert_refused(try_apply(22, layer, &inputs), &["out of range"]);
        }
        let inputs = [counting(&[3, 1]), vector(&[length])];
        let reverse = node("y = ReverseSequence x lengths");
        assert_refused(try_apply(22, reverse, &inputs), &["out of range"]);
    }
}
