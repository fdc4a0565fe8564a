//! f16 and bf16 values keep f32 between ops, and round where the model can tell.

use graphc::{DType, Model, Options, Session, Tensor};
use half::f16;

/// The output `y`, as f32, of a model whose input `x` is a vector of `dtype`.
fn outcome(dtype: DType, x: &[f32], body: &str) -> Vec<f32> {
    let source = format!("gir 1\ninput x : {dtype}[{}]\n{body}\noutput y = %y", x.len());
    let model = Model::from_gir(&source).unwrap();
    let x = graphc_ir::Tensor::from_floats(dtype, &[x.len()], x.iter().map(|&x| x.into()));
    let x = graphc::internal::tensor(x.unwrap());
    let [compiled, interpreted] = [false, true].map(|interprets| {
        let session = Session::new(&model, &Options::new().interpret(interprets)).unwrap();
        let y = session.run(&[("x", x.view())]).unwrap()["y"].clone();
        match y.as_slice::<f16>() {
            Ok(halves) => halves.iter().map(|y| y.to_f32()).collect(),
            Err(_) => y.as_slice::<f32>().unwrap().to_vec(),
        }
    });
    assert_eq!(compiled, interpreted);
    compiled
}

const RMS_NORM: &str = "%squares = mul(%x, %x)
    %sum = reduce_sum(%squares, axes=[0])
    %mean = div(%sum, f16 4)
    %shifted = add(%mean, f16 0.001)
    %root = sqrt(%shifted)
    %y = div(%x, %root)";

#[test]
fn a_spelled_out_norm_does_not_overflow() {
    let y = outcome(DType::F16, &[300.0, -300.0, 300.0, 300.0], RMS_NORM);
    assert_eq!(y, [1.0, -1.0, 1.0, 1.0]);
}

#[test]
fn a_spelled_out_norm_is_recognised() {
    let source = format!("gir 1\ninput x : f16[4]\n{RMS_NORM}\noutput y = %y");
    let session = Session::new(&Model::from_gir(&source).unwrap(), &Options::new()).unwrap();
    let x = Tensor::zeros(DType::F16, &[4]).unwrap();
    let report = session.explain(&[("x", x.view())]).unwrap().to_string();
    assert!(report.contains("rms-norm"), "{report}");
}

#[test]
fn integer_accumulators_are_scaled_before_they_are_rounded() {
    let body = "%half = cast(%x, to=f16)\n%y = mul(%half, f16 0.0009765625)";
    assert_eq!(outcome(DType::I32, &[102_400.0, -2048.0], body), [100.0, -2.0]);
}

#[test]
fn views_and_joins_round_nothing() {
    let body = "%squares = mul(%x, %x)
        %joined = concat(%x, %squares, axis=0)
        %last = slice(%joined, starts=[1], counts=[1])
        %y = sqrt(%last)";
    assert_eq!(outcome(DType::F16, &[300.0], body), [300.0]);
}

#[test]
fn an_output_rounds() {
    assert_eq!(outcome(DType::F16, &[300.0, 45.5], "%y = mul(%x, %x)"), [f32::INFINITY, 2070.0]);
}

#[test]
fn a_cast_down_and_back_up_rounds() {
    let x = [2049.0, 1e5, 257.0];
    let through = |dtype| format!("%half = cast(%x, to={dtype})\n%y = cast(%half, to=f32)");
    assert_eq!(outcome(DType::F32, &x, &through("f16")), [2048.0, f32::INFINITY, 257.0]);
    assert_eq!(outcome(DType::F32, &x, &through("bf16")), [2048.0, 99840.0, 256.0]);
    let with_view = "%half = cast(%x, to=f16)
        %column = reshape(%half, shape=[3, 1])
        %y = cast(%column, to=f32)";
    assert_eq!(outcome(DType::F32, &x, with_view), [2048.0, f32::INFINITY, 257.0]);
}

#[test]
fn a_cast_up_of_a_computed_value_does_not_round() {
    let body = "%squares = mul(%x, %x)\n%y = cast(%squares, to=f32)";
    assert_eq!(outcome(DType::F16, &[300.0], body), [90_000.0]);
}

#[test]
fn a_constant_that_is_cast_down_rounds() {
    let body = "%tenth = cast(0.1, to=f16)\n%same = equal(%x, %tenth)\n%y = cast(%same, to=f32)";
    assert_eq!(outcome(DType::F16, &[0.1, 0.2], body), [1.0, 0.0]);
}
