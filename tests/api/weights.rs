//! Weights that are large enough to be made by generated code.

use graphc::internal::check;
use graphc::{Model, Options, Quantization, Session, Tensor};

fn assert_right(body: &str, shape: &[usize], options: &Options) {
    let model = Model::from_gir(&format!("gir 1\ninput x : f32{shape:?}\n{body}\noutput y = %y"));
    let elements: Vec<_> =
        (0..shape.iter().product()).map(|i: usize| (i % 13) as f32 - 6.0).collect();
    let x = Tensor::new(shape, &elements).unwrap();
    let session = Session::new(&model.unwrap(), options).unwrap();
    let (report, _) = check(&session, &[("x", x.view())]).unwrap();
    assert!(report.elements > 0 && report.unbounded == 0, "{report:?}");
}

#[test]
fn a_convs_weights_are_transposed() {
    let body = "%stored = constant f32[150, 200, 3, 3] random(1, -1.0, 1.0)
        %w = transpose(%stored, axes=[0, 2, 3, 1])
        %y = conv(%x, %w)";
    assert_right(body, &[1, 3, 4, 200], &Options::new());
}

#[test]
fn winograds_weights_are_transformed() {
    let body = "%w = constant f32[48, 3, 3, 44] random(1, -1.0, 1.0)
        %y = conv(%x, %w)";
    assert_right(body, &[1, 18, 18, 44], &Options::new());
}

#[test]
fn equal_layers_are_quantised_from_their_own_weights() {
    let body = "%first = constant f32[270, 270] random(1, -1.0, 1.0)
        %second = constant f32[270, 270] random(2, -3.0, 3.0)
        %hidden = matmul(%x, %first)
        %y = matmul(%hidden, %second)";
    assert_right(body, &[2, 270], &Options::new().quantize(Quantization::W8A8).threads(2));
}

#[test]
fn any_arithmetic_on_weights_keeps_to_its_bounds() {
    let body = "%stored = constant f32[300, 260] random(1, -1.0, 1.0)
        %gains = constant f32[1, 260] random(2, 0.5, 2.0)
        %scaled = mul(%stored, %gains)
        %shifted = add(%scaled, %gains)
        %bent = tanh(%shifted)
        %sums = reduce_sum(%bent, axes=[0])
        %w = div(%bent, %sums)
        %y = matmul(%x, %w)";
    assert_right(body, &[2, 300], &Options::new());
}

#[test]
fn quantised_matmuls_of_every_format_suit_every_instruction_set() {
    let zeros = ["u8[1, 1] [2]", "u8[3, 70] random(3, 0, 4)", "f32[3, 70] random(3, 0.0, 4.0)"];
    let isas = graphc_kernels::host_isas();
    let cases = itertools::iproduct!([2, 4, 8], zeros, [false, true], [1, 9, 30]);
    for (index, (bits, zeros, int8, rows)) in cases.enumerate() {
        let (scales, int8) =
            (["f32", "f16", "bf16"][index / 7 % 3], int8 && zeros.starts_with("u8"));
        let body = format!(
            "%codes = constant u8[150, 70] random(1, 0, 256)
            %stored = constant {scales}[3, 70] random(2, -0.1, 0.1)
            %scales = cast(%stored, to=f32)
            %zeros = constant {zeros}
            %y = quantized_matmul(%x, %codes, %scales, %zeros, bits={bits}, group=64, int8_activations={int8})"
        );
        assert_right(&body, &[rows, 150], &Options::new().isa(isas[index / 2 % isas.len()]));
    }
}
