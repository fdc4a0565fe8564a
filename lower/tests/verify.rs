//! `Plan::verify` rejects each kind of bad plan.

use graphc_ir::{DType, Dim, Limits, text};
use graphc_lower::lower;
use graphc_passes::{Context, PASSES, Settings, optimise};
use graphc_plan::machine::{Caches, Isa, Target};
use graphc_plan::{GemmLoop, Packed, Place, Plan, Storage, Weight, Work};

/// A gemm with a bias, then two row steps that both read its result.
fn plan() -> Plan {
    let source = "gir 1
        input x : f32[5, 64]
        %q = constant u8[2, 32, 16] random(1, 0, 256)
        %scale = constant f32[2, 1, 16] random(2, 0.1, 0.2)
        %zero = constant u8[2, 1, 16] random(4, 100, 150)
        %real = dequantize(%q, %scale, %zero)
        %w = reshape(%real, shape=[64, 16])
        %bias = constant f32[1, 16] random(3, -1, 1)
        %sums = matmul(%x, %w)
        %hidden = add(%sums, %bias)
        %weights = softmax(%hidden)
        %turned = transpose(%weights, axes=[1, 0])
        %y = matmul(%hidden, %turned)
        output y = %y";
    let kernels = graphc_kernels::table().filter(|kernel| Isa::Avx2.includes(kernel.isa));
    let settings = Settings::new(Target::new(kernels, Caches::default()));
    let mut context = Context::new(&settings);
    let graph = text::parse(source, None, Limits::default()).unwrap();
    lower(&optimise(graph, PASSES, &mut context, |_, _| Ok(())).unwrap(), &mut context).unwrap()
}

#[track_caller]
fn assert_rejected(expected: &str, spoil: impl FnOnce(&mut Plan)) {
    let mut plan = plan();
    spoil(&mut plan);
    let message = plan.verify(plan.extents.symbols()).unwrap_err().to_string();
    assert!(message.contains(expected), "{message}");
}

fn gemm(plan: &mut Plan) -> &mut GemmLoop {
    let Work::Gemm(gemm) = &mut plan.steps[0].nest.work else { panic!("it comes first") };
    gemm
}

fn packed(plan: &mut Plan) -> &mut Packed {
    match &mut plan.weights[0] {
        Weight::Packed(packed) => packed,
        other => panic!("{other:?} is not packed"),
    }
}

#[test]
fn accesses_outside_a_buffer() {
    assert_rejected("reaches bytes 4..1284", |plan| plan.steps[0].addresses[0].offset = 4.into());
    assert_rejected("reaches bytes -4..", |plan| plan.steps[0].addresses[0].offset = (-4).into());
    assert_rejected("is negative", |plan| {
        plan.steps[0].nest.operands[0].axes[0].extent = (-1).into()
    });
    assert_rejected("reaches bytes", |plan| packed(plan).sources[0].offset = Dim::ONE);
    assert_rejected("an address is missing", |plan| plan.steps[0].addresses.truncate(1));
}

#[test]
fn a_misaligned_access() {
    assert_rejected("misaligned", |plan| {
        plan.buffers[plan.steps[0].addresses[0].buffer].bytes = 2000.into();
        plan.steps[0].addresses[0].offset = 2.into();
    });
}

#[test]
fn writes_to_inputs_and_weights() {
    for operand in [0, 1] {
        assert_rejected("may not use", |plan| {
            plan.steps[0].nest.operands[operand].is_written = true
        });
    }
}

#[test]
fn a_read_before_the_write() {
    assert_rejected("may not use", |plan| plan.steps.swap(0, 1));
}

#[test]
fn live_buffers_in_one_slot() {
    assert_rejected("two live buffers share slot 0", |plan| {
        let arena =
            plan.buffers.iter_mut().filter(|buffer| matches!(buffer.storage, Storage::Arena(_)));
        arena.for_each(|buffer| buffer.storage = Storage::Arena(0));
    });
}

#[test]
fn bytes_that_are_read_as_another_type() {
    assert_rejected("x can't be f32", |plan| packed(plan).sources.swap(0, 1));
    assert_rejected("zero is missing", |plan| packed(plan).sources.truncate(2));
    assert_rejected("takes f32 for f16", |plan| plan.steps[0].nest.operands[0].dtype = DType::F16);
    assert_rejected("x0 is no f32", |plan| plan.steps[0].nest.operands[0].dtype = DType::I32);
    assert_rejected("x1 is no f32", |plan| gemm(plan).epilogue.bias = Some(1));
    assert_rejected("x can't be i32", |plan| plan.steps[1].nest.operands[0].dtype = DType::I32);
}

#[test]
fn weights_that_are_packed_for_another_microkernel() {
    assert_rejected("packed for another microkernel", |plan| packed(plan).packing.nr *= 2);
}

#[test]
fn places_that_do_not_exist() {
    assert_rejected("there is no t7", |plan| gemm(plan).output = Place::Temporary(7));
}
