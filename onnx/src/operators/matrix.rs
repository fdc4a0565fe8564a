//! Matmuls, and the determinant.

use graphc_frontend::Tracer;
use graphc_frontend::emit::{
    extent_of, filled, gather, insert_axis, iota, remove_axis, shape_of, swap_last, trips, widen,
};
use graphc_frontend::formula::{compute, of};
use graphc_ir::Function::Abs;
use graphc_ir::{DType, Reduction, Result, Span, Value, ensure};

use super::activation::activation;
use super::indexing::take_along;
use crate::call::Call;
use crate::operator::{ANY, Operator, one};

pub const OPERATORS: &[Operator] = &[
    one("MatMul", 2, "", |b, call| matmul(b, call.input(0)?, call.input(1)?)),
    one("Gemm", 3, "alpha beta transA transB", gemm),
    one("Einsum", ANY, "equation", super::einsum::einsum),
    one("Det", 1, "", determinant),
    one("GroupedMatMul", 4, "transB", grouped_matmul),
    one("FusedMatMul", 2, "alpha transA transB transBatchA transBatchB", fused_matmul).microsoft(),
    one(
        "FusedGemm",
        3,
        "alpha beta transA transB activation activation_alpha activation_beta",
        fused_gemm,
    )
    .microsoft(),
];

/// NumPy's `matmul`, in the type of its operands.
pub fn matmul(b: &mut Tracer, left: Value, right: Value) -> Result<Value> {
    let dtype = b.dtype(left);
    ensure!(dtype == b.dtype(right), Invalid, "{dtype} can't be multiplied by {}", b.dtype(right));
    let accumulators = b.matmul(left, right)?;
    b.cast(accumulators, dtype)
}

/// `x`, with its last two axes swapped if it has them and the attribute `name` says so.
pub fn oriented(b: &mut Tracer, call: &Call, x: Value, name: &str) -> Result<Value> {
    if call.flag(name)? && b.rank(x) > 1 { swap_last(b, x) } else { Ok(x) }
}

fn gemm(b: &mut Tracer, call: &Call) -> Result<Value> {
    let left = oriented(b, call, call.input(0)?, "transA")?;
    let right = oriented(b, call, call.input(1)?, "transB")?;
    let (alpha, beta) = (call.get_or("alpha", 1.0)?, call.get_or("beta", 1.0)?);
    let accumulators = b.matmul(left, right)?;
    let is_exact = b.dtype(accumulators).is_float() || (alpha.fract(), beta.fract()) == (0.0, 0.0);
    let wide = if is_exact { b.dtype(accumulators) } else { DType::F64 };
    let bias = call.optional(2).filter(|_| beta != 0.0);
    let bias = bias.map(|bias| b.aligned_to(bias, &b.shape(accumulators))).transpose()?;
    let bias = bias.map(|bias| of(bias).cast(wide).scaled(beta));
    compute(b, of(accumulators).cast(wide).scaled(alpha).plus(bias).cast(b.dtype(left)))
}

fn fused_gemm(b: &mut Tracer, call: &Call) -> Result<Value> {
    let parameter = |name: &str, default| call.get_or(&format!("activation_{name}"), default);
    let formula = activation(call.require("activation")?, gemm(b, call)?, parameter)?;
    compute(b, formula)
}

fn fused_matmul(b: &mut Tracer, call: &Call) -> Result<Value> {
    let mut operand = |position, batch: &str, matrix: &str| {
        let mut x = call.input(position)?;
        if call.flag(batch)? && b.rank(x) > 2 {
            x = b.move_axis(x, 0, b.rank(x) - 2)?;
        }
        oriented(b, call, x, matrix)
    };
    let (left, right) =
        (operand(0, "transBatchA", "transA")?, operand(1, "transBatchB", "transB")?);
    let accumulators = b.matmul(left, right)?;
    compute(b, of(accumulators).scaled(call.get_or("alpha", 1.0)?).cast(b.dtype(left)))
}

fn grouped_matmul(b: &mut Tracer, call: &Call) -> Result<Value> {
    let [x, weights, groups] = call.inputs()?;
    let weights = oriented(b, call, weights, "transB")?;
    let ([tokens, _], [_, selections]) = (shape_of(b, x)?, shape_of(b, groups)?);
    let [count, k, width] = shape_of(b, weights)?;
    // Copy each token's matrices, or multiply by all and pick: whichever moves less memory.
    let chosen = if b.extents().at_most(&(&tokens * selections), &count) {
        let matrices = gather(b, weights, 0, groups)?;
        let rows = b.reshape(x, &[tokens, 1.into(), 1.into(), k])?;
        let accumulators = b.matmul(rows, matrices)?;
        remove_axis(b, accumulators, 2)?
    } else {
        let rows = insert_axis(b, x, 0)?;
        let accumulators = b.matmul(rows, weights)?;
        let accumulators = b.reshape(accumulators, &[&count * &tokens, width])?;
        let token = iota(b, &tokens, 0, 2)?;
        let positions = compute(b, of(groups).cast(DType::I64) * tokens + token)?;
        gather(b, accumulators, 0, positions)?
    };
    let bias = call.optional(3).map(|bias| gather(b, bias, 0, groups)).transpose()?;
    let bias = bias.map(|bias| of(bias).cast(b.dtype(chosen)));
    compute(b, of(chosen).plus(bias).cast(b.dtype(x)))
}

/// Gaussian elimination with partial pivoting, unrolled.
fn determinant(b: &mut Tracer, call: &Call) -> Result<Value> {
    let x = call.input(0)?;
    let (height, width) = (extent_of(b, x, -2)?, extent_of(b, x, -1)?);
    ensure!(b.extents().equal(&height, &width), Invalid, "its matrices are not square");
    let (mut matrix, down, across) = (widen(b, x)?, b.rank(x) - 2, b.rank(x) - 1);
    let batch = b.shape(x)[..down].to_vec();
    let mut product =
        filled(b, b.dtype(matrix), 1.0, &[&batch[..], &[1.into(), 1.into()]].concat())?;
    for rest in (0..trips(b, &height)?).rev() {
        let head_and_tail = |b: &mut Tracer, x, axis| -> Result<_> {
            Ok((
                b.slice_axis(x, axis, Span::new(0, 1))?,
                b.slice_axis(x, axis, Span::new(1, rest))?,
            ))
        };
        let (column, _) = head_and_tail(b, matrix, across)?;
        let magnitudes = b.map(Abs, &[column])?;
        let best = b.reduce(Reduction::ArgMax, magnitudes, &[down])?;
        let rows = iota(b, rest + 1, down, across + 1)?;
        let swapped = of(rows).equals(0.0).select(best, of(rows).equals(best).select(0.0, rows));
        let swapped = compute(b, swapped)?;
        let swapped = b.broadcast(swapped, &b.shape(matrix))?;
        let swapped = take_along(b, matrix, down, swapped)?;

        let (top, others) = head_and_tail(b, swapped, down)?;
        let ((pivot, top), (column, others)) =
            (head_and_tail(b, top, across)?, head_and_tail(b, others, across)?);
        product = compute(b, of(product) * of(best).equals(0.0).select(pivot, -of(pivot)))?;
        let ratios = of(column) / of(pivot).equals(0.0).select(1.0, pivot);
        matrix = compute(b, of(others) - ratios * top)?;
    }
    let product = b.reshape(product, &batch)?;
    b.cast(product, b.dtype(x))
}
