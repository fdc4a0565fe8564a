//! Single operators, through the public API and on one thread.
//!
//! `GRAPHC_ISA` caps the kernels. Where the CPU lacks a feature, the fallback runs and says so.

#![allow(missing_docs, reason = "criterion makes a public function")]

mod harness;

use criterion::{Criterion, criterion_group, criterion_main};
use graphc::{Isa, Options, Precision, Quantization, Topic};

use self::harness::{OperatorGroup, note_fallback};

/// M, K and N: one token, a few, an encoder's layers, and a square.
const MATMULS: [[usize; 3]; 5] =
    [[1, 1024, 4096], [16, 768, 768], [128, 384, 1536], [128, 3072, 768], [512, 512, 512]];

const INT8: [Isa; 3] = [Isa::AvxVnni, Isa::Avx512Vnni, Isa::NeonDotprod];
const BF16: [Isa; 2] = [Isa::Avx512Bf16, Isa::NeonBf16];
const VECTORS: [Isa; 2] = [Isa::Avx2, Isa::Neon];

fn linear([m, k, n]: [usize; 3], result: &str) -> String {
    format!(
        "input x : f32[{m}, {k}]
         %w = constant f32[{k}, {n}] random(1, -0.1, 0.1)
         %bias = constant f32[1, {n}] random(2, -1, 1)
         %matmul = matmul(%x, %w)
         %biased = add(%matmul, %bias)
         %y = cast(%biased, to={result})"
    )
}

fn matmul(criterion: &mut Criterion) {
    note_fallback("matmul/f32", &VECTORS);
    note_fallback("matmul/bf16", &BF16);
    let mut group = OperatorGroup::new(criterion, "matmul");
    for shape in MATMULS {
        group.case(&shape, 2 * shape.iter().product::<usize>());
        let source = linear(shape, "f32");
        group.time("f32", &source, Options::new());
        group.time("bf16", &source, Options::new().precision(Precision::Bf16));
    }
}

/// Integer activations, with a scale for each row and each column, and a bf16 result.
fn scaled_linear([m, k, n]: [usize; 3], activations: &str, zero: u8) -> String {
    format!(
        "input x : {activations}[{m}, {k}]
         input row_scale : f32[{m}, 1]
         %w = constant i8[{k}, {n}] random(1, -127, 128)
         %column_scale = constant f32[1, {n}] random(2, 0.001, 0.002)
         %bias = constant f32[1, {n}] random(3, -1, 1)
         %accumulators = matmul(%x, %w, {activations} {zero}, i8 0)
         %floats = cast(%accumulators, to=f32)
         %by_row = mul(%floats, %row_scale)
         %scaled = mul(%by_row, %column_scale)
         %biased = add(%scaled, %bias)
         %y = cast(%biased, to=bf16)"
    )
}

fn qlinear(criterion: &mut Criterion) {
    note_fallback("qlinear", &INT8);
    let mut group = OperatorGroup::new(criterion, "qlinear");
    for shape in MATMULS {
        group.case(&shape, 2 * shape.iter().product::<usize>());
        for (name, source, options) in [
            ("w8a8", linear(shape, "bf16"), Options::new().quantize(Quantization::W8A8)),
            ("s8", scaled_linear(shape, "i8", 0), Options::new()),
            ("u8", scaled_linear(shape, "u8", 128), Options::new()),
        ] {
            group.time(name, &source, options.clone());
            group.time(&format!("{name}-unfused"), &source, options.disable("scale-fusion"));
        }
    }
}

fn qconv(criterion: &mut Criterion) {
    note_fallback("qconv", &INT8);
    let mut group = OperatorGroup::new(criterion, "qconv");
    let shapes =
        [[56, 64, 64, 3, 1], [14, 256, 256, 3, 1], [28, 128, 512, 1, 1], [56, 96, 96, 3, 96]];
    for shape @ [side, channels, outputs, kernel, groups] in shapes {
        let (group_inputs, border) = (channels / groups, kernel / 2);
        group.case(&shape, 2 * side * side * outputs * kernel * kernel * group_inputs);
        for (activations, zero) in [("u8", 128), ("i8", 0)] {
            let source = format!(
                "input x : {activations}[1, {side}, {side}, {channels}]
                 %w = constant i8[{outputs}, {kernel}, {kernel}, {group_inputs}] random(1, -127, 128)
                 %scale = constant f32[1, 1, 1, {outputs}] random(2, 0.0001, 0.0002)
                 %bias = constant f32[1, 1, 1, {outputs}] random(3, -1, 1)
                 %accumulators = conv(%x, %w, {activations} {zero}, i8 0, groups={groups},
                     before=[{border}, {border}], after=[{border}, {border}])
                 %floats = cast(%accumulators, to=f32)
                 %scaled = mul(%floats, %scale)
                 %biased = add(%scaled, %bias)
                 %y = quantize(%biased, 0.05, {activations} {zero})"
            );
            group.time(&activations.replace('i', "s"), &source, Options::new());
        }
    }
}

/// Times the default, and then each choice.
fn choices(group: &mut OperatorGroup, source: &str, topic: Topic, names: [&str; 4]) {
    group.time("default", source, Options::new());
    for name in names {
        group.time(name, source, Options::new().force(topic, name));
    }
}

fn norms(criterion: &mut Criterion) {
    note_fallback("norms", &VECTORS);
    for norm in ["layer_norm", "rms_norm"] {
        let mut group = OperatorGroup::new(criterion, norm);
        for shape @ [rows, width] in
            [[1024, 8], [256, 32], [128, 384], [1, 768], [32, 4096], [8, 32768]]
        {
            group.case(&shape, rows * width);
            let source = format!(
                "input x : f32[{rows}, {width}]
                 %weight = constant f32[1, {width}] random(1, 0.5, 1.5)
                 %bias = constant f32[1, {width}] random(2, -1, 1)
                 %norm = {norm}(%x, epsilon=0.00001)
                 %scaled = mul(%norm, %weight)
                 %y = add(%scaled, %bias)"
            );
            let strategies = ["scalar", "along-row", "across-rows", "blocked"];
            choices(&mut group, &source, Topic::NormStrategy, strategies);
        }
    }
}

/// The matmul lies between a producer and a consumer, which can use its padded rows in place.
fn pad_mm(criterion: &mut Criterion) {
    note_fallback("pad-mm", &VECTORS);
    let mut group = OperatorGroup::new(criterion, "pad-mm");
    let tails = [[127, 255, 129], [512, 27, 100], [7, 769, 771], [256, 64, 1001], [1024, 16, 3001]];
    let strides = [[256, 1024, 64], [384, 32, 1024], [128, 1024, 1024]];
    let computed = [[4, 512, 1024], [64, 128, 2048], [197, 64, 197]];
    let constant = tails.into_iter().chain(strides).map(|shape| (shape, true));
    for (shape @ [m, k, n], is_constant) in constant.chain(computed.map(|shape| (shape, false))) {
        group.case(&shape, 2 * m * k * n);
        let weights = match is_constant {
            true => format!("%w = constant f32[{k}, {n}] random(1, -0.1, 0.1)"),
            false => format!("input v : f32[{k}, {n}]\n%w = max(%v, 0)"),
        };
        let source = format!(
            "input x : f32[{m}, {k}]
             {weights}
             %active = max(%x, 0)
             %matmul = matmul(%active, %w)
             %y = reduce_max(%matmul, axes=[1])"
        );
        choices(&mut group, &source, Topic::PadMm, ["none", "pad", "pad-input", "pad-output"]);
    }
}

criterion_group! {
    name = operators;
    config = harness::brief();
    targets = matmul, qlinear, qconv, norms, pad_mm
}
criterion_main!(operators);
