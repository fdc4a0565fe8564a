//! Models whose shapes depend on their data.

use graphc::internal::check;
use graphc::{Model, Options, Session, Tensor};

/// A length-delimited field of a protocol buffer.
fn field(number: u8, parts: &[&[u8]]) -> Vec<u8> {
    let body = parts.concat();
    assert!(body.len() < 128, "its length must fit a byte");
    [vec![number << 3 | 2, body.len() as u8], body].concat()
}

/// An ONNX model that gives twice the elements of `x` that are not 0.
fn doubled_non_zeros() -> Model {
    let text = |number, text: &str| field(number, &[text.as_bytes()]);
    let node = |op, inputs: &[&str], output| {
        let inputs: Vec<_> = inputs.iter().flat_map(|input| text(1, input)).collect();
        field(1, &[&inputs, &text(2, output), &text(4, op)])
    };
    let (float, shape) = ([0x08, 1], field(2, &[&field(1, &[&text(2, "n")])]));
    let graph = [
        node("Add", &["x", "x"], "twice"),
        node("NonZero", &["x"], "at"),
        node("Gather", &["twice", "at"], "y"),
        field(11, &[&text(1, "x"), &field(2, &[&field(1, &[&float, &shape])])]),
        field(12, &[&text(1, "y")]),
    ];
    let (version, opset) = ([0x08, 8], field(8, &[&[0x10, 17]]));
    Model::from_onnx(&[&version[..], &field(7, &[&graph.concat()]), &opset].concat()).unwrap()
}

#[test]
fn each_segment_is_compiled_for_what_the_data_says() {
    let session = Session::new(&doubled_non_zeros(), &Options::new().paranoid(true)).unwrap();
    let mut rng = fastrand::Rng::with_seed(0);
    for length in [5, 5, 0, 1].into_iter().chain(2..40) {
        let elements: Vec<_> = (0..length).map(|_| f32::from(rng.i8(-1..2))).collect();
        let x = Tensor::new(&[length], &elements).unwrap();
        let outputs = check(&session, &[("x", x.view())]).unwrap().1;
        let expected: Vec<_> = elements.iter().filter(|&&x| x != 0.0).map(|x| 2.0 * x).collect();
        assert_eq!(outputs["y"].shape(), [1, expected.len()]);
        assert_eq!(crate::floats(&outputs["y"]), expected);
    }
    assert!(session.compilations() <= 16, "{} compilations", session.compilations());
}
