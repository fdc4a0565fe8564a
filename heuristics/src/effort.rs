//! Rough costs of steps, in the units of [`Cost::effort`]. They decide how threads are used.

use graphc_ir::{Dim, Function, RowFunction};
use graphc_plan::machine::{Isa, Microkernel, Routine, Scalars};
use graphc_plan::{Cost, KernelCall, Program};

/// Packing one element in every run.
pub const PACK: i64 = 32;

/// The softmax of one score of attention.
pub const SCORE: i64 = 64;

/// Whether a function takes several times as long as an addition.
pub fn is_costly(function: Function) -> bool {
    use Function::*;
    matches!(
        function,
        Exp | Log | Sin | Cos | Erf | Tanh | Sigmoid | Gelu | GeluTanh | Silu | SiluMul | Pow
    )
}

/// Running `program` on one element.
pub fn per_element(program: &Program) -> i64 {
    /// How many times slower a reference kernel is.
    const SCALAR: i64 = 6;
    let whole = program.calls.iter().filter(|call| !call.is_column);
    whole
        .map(|call| in_vectors(call) * if call.kernel.isa == Isa::Reference { SCALAR } else { 1 })
        .sum()
}

fn in_vectors(call: &KernelCall) -> i64 {
    use Routine::*;
    match call.kernel.routine {
        Lookup => 10,
        Map { function, .. } if is_costly(function) => 64,
        Copy { .. } | Map { .. } | Clamped { .. } | Top { .. } | LiveKeys => 20,
        Reduce { .. } | ReduceAcross { .. } | Scan { .. } => 20,
        Pack { .. } | Widen { .. } | Gemm(_) => PACK,
        Norm { .. } | Row(RowFunction::Rotary) => 40,
        Row(RowFunction::Softmax | RowFunction::LogSoftmax) => 64,
        AttentionWeights | MergeAttention | AddQuantized { .. } | QuantizeRows | PackRows(_) => 64,
        Window { .. } => match call.scalars {
            Scalars::Window { taps, .. } => 8 * i64::from(taps),
            _ => unreachable!("a window has taps"),
        },
        RoiAlign { .. } => match call.scalars {
            // Four pixels for each of about four samples.
            Scalars::RoiAlign(it) => 128 * (it.bins[0] * it.bins[1]) as i64,
            _ => unreachable!("it has bins"),
        },
        // Its columns are K, and N is taken to be a few hundred.
        DoubleMatMul => 1024,
        NonMaxSuppression => 256,
        Fft { .. } => 512,
        Sort { .. } => 1024,
    }
}

/// A `batch` of GEMMs, with an effort of `per_result` on each of their results.
pub fn of_gemm(
    microkernel: Microkernel,
    batch: &[Dim],
    [m, k, n]: [&Dim; 3],
    per_result: i64,
) -> Cost {
    let Microkernel { activations, packing, .. } = microkernel;
    let weights = batch.iter().product::<Dim>() * k * n;
    let results = batch.iter().product::<Dim>() * m * n;
    // Two vectors of multiply-adds a cycle, and about 16 bytes of weights.
    let per_term = (Cost::PER_CYCLE as usize * activations.size() / 8 / packing.lanes).max(1);
    let effort =
        &weights * m * per_term + &weights * packing.encoding.bits() + results * (per_result + 8);
    Cost { arithmetic: Some((weights * m * 2, activations)), effort }
}
