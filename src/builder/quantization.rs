//! The builder's quantisation, and its matmuls of quantised tensors.

use graphc_frontend::Tracer;
use graphc_frontend::emit::{shape_of, share};
use graphc_frontend::formula::{compute, of};
use graphc_frontend::quantized::QuantizedWeights;
use graphc_ir::Function::{Dequantize, Quantize};
use graphc_ir::{self as ir, DType, Graph, Op, Origin, Result, RowQuantization, ensure, error};

use super::{Builder, Value};

/// Up to this K, no sum of products of two differences of bytes overflows an i32.
const MOST_EXACT_K: usize = i32::MAX as usize / (255 * 255);

/// Integers that stand for the floats `(integers − zero) · scale`.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Quantized {
    /// Usually i8 or u8.
    pub integers: Value,
    /// Floats, which broadcast to the integers.
    pub scale: Value,
    /// Has the integers' type, and broadcasts to them. `None` means 0.
    pub zero: Option<Value>,
}

impl Quantized {
    fn values(self) -> impl Iterator<Item = Value> {
        [self.integers, self.scale].into_iter().chain(self.zero)
    }

    /// The operands of `Dequantize`.
    fn operands(self, graph: &mut Tracer) -> Result<[ir::Value; 3]> {
        let (integers, scale) = (self.integers.node, self.scale.node);
        ensure!(graph.dtype(scale).is_float(), Invalid, "a scale must be floats");
        let zero = match self.zero {
            Some(zero) => zero.node,
            None => graph.scalar(graph.dtype(integers), 0.0)?,
        };
        let is_alike = graph.dtype(zero) == graph.dtype(integers);
        ensure!(is_alike, Invalid, "a zero point must have the type of its integers");
        Ok([integers, graph.cast(scale, DType::F32)?, zero])
    }

    /// The operands of one side of a matmul, whose axis K is `from_end`.
    fn matrix(self, graph: &mut Tracer, from_end: usize) -> Result<[ir::Value; 3]> {
        let [integers, scale, zero] = self.operands(graph)?;
        let mut shape = graph.shape(integers);
        let is_bytes = matches!(graph.dtype(integers), DType::I8 | DType::U8);
        ensure!(is_bytes && shape.len() >= 2, Invalid, "it takes matrices of i8 or u8");
        let k = shape.len() - from_end;
        shape[k] = 1.into();
        Ok([integers, graph.aligned_to(scale, &shape)?, graph.aligned_to(zero, &shape)?])
    }
}

/// Whether `x` is a view of a constant of 4-bit integers.
fn holds_nibbles(graph: &Graph, mut x: ir::Value) -> bool {
    while graph[x].op.is_view() {
        x = graph[x].operands[0];
    }
    matches!(&graph[x].op, Op::Constant(it) if matches!(it.origin(), Origin::Nibbles(_)))
}

/// Quantisation.
impl Builder {
    /// `round(x / scale) + zero` of the f32 `x`, saturated to the integer type of `zero`. Ties go to
    /// even.
    pub fn quantize(&mut self, x: Value, scale: Value, zero: Value) -> Result<Quantized> {
        let integers = self.apply("quantize", [x, scale, zero], |graph, [x, scale, zero]| {
            ensure!(graph.dtype(scale).is_float(), Invalid, "a scale must be floats");
            let scale = graph.cast(scale, DType::F32)?;
            graph.map(Quantize, &[x, scale, zero])
        })?;
        Ok(Quantized { integers, scale, zero: Some(zero) })
    }

    /// The f32 `x` as i8, with a scale for each row along the last axis: the row's greatest
    /// magnitude over `levels`. That is 127 in vLLM, and 127.5 in compressed-tensors.
    pub fn quantize_rows(&mut self, x: Value, levels: f32) -> Result<Quantized> {
        let (least_peak, low, high) = (0.0.into(), i8::MIN.into(), i8::MAX.into());
        let rows =
            RowQuantization { levels: levels.into(), least_peak, low, high, shift: 0, nan: 0 };
        let [integers, scale] = self.attempt("quantize_rows", &[x], |graph, x| {
            ensure!(levels.is_normal() && levels > 0.0, Invalid, "{levels} is no number of levels");
            Ok([
                graph.add(Op::QuantizeRows(rows, DType::I8), x)?,
                graph.add(Op::RowScale(rows), x)?,
            ])
        })?;
        Ok(Quantized { integers: self.value(integers), scale: self.value(scale), zero: None })
    }

    /// The floats that `x` stands for, as f32.
    pub fn dequantize(&mut self, x: Quantized) -> Result<Value> {
        let node = self.attempt("dequantize", &Vec::from_iter(x.values()), |graph, _| {
            let operands = x.operands(graph)?;
            graph.map(Dequantize, &operands)
        })?;
        Ok(self.value(node))
    }

    /// The f32 matmul of the bytes `a [.., M, K]` and `b [.., K, N]`, with exact sums.
    ///
    /// Scales and zero points may vary along M (per token) and N (per channel), but not along K.
    /// The scales join the matmul's epilogue, as do a bias, a residual and a cast that follow.
    pub fn scaled_matmul(&mut self, a: Quantized, b: Quantized) -> Result<Value> {
        let operands = Vec::from_iter(a.values().chain(b.values()));
        let node = self.attempt("scaled_matmul", &operands, |graph, _| {
            let (left, right) = (a.matrix(graph, 1)?, b.matrix(graph, 2)?);
            let k = graph.shape(left[0]).pop().and_then(|k| k.as_usize());
            if k.is_none_or(|k| k > MOST_EXACT_K) {
                // `scale-fusion` makes this an integer matmul if it can prove that no sum overflows.
                let (left, right) = (graph.map(Dequantize, &left)?, graph.map(Dequantize, &right)?);
                return graph.matmul(left, right);
            }
            let zeros = a.zero.or(b.zero).map(|_| [left[2], right[2]]);
            let sums = graph.matmul_with_zeros(left[0], right[0], zeros)?;
            compute(graph, of(sums).cast(DType::F32) * left[1] * right[1])
        })?;
        Ok(self.value(node))
    }

    /// The matmul of the f32 `x [.., K]` with the transpose of the weights `w [N, K]`, which stay 8
    /// or [4](crate::Weight::unpacked) bits wide in memory.
    ///
    /// Each row of `w` is cut into equal groups. Its scale is `[N, groups]`, and its zero point
    /// broadcasts to that.
    pub fn quantized_matmul(&mut self, x: Value, w: Quantized) -> Result<Value> {
        let operands = Vec::from_iter([x].into_iter().chain(w.values()));
        let node = self.attempt("quantized_matmul", &operands, |graph, _| {
            let [codes, scales, zeros] = w.operands(graph)?;
            let ([_, k], [_, groups]) = (shape_of(graph, codes)?, shape_of(graph, scales)?);
            let group = share(graph, &k, &groups)?.as_usize();
            let group = group.ok_or_else(|| error!(Invalid, "the weights need a fixed shape"))?;
            let bits = if holds_nibbles(graph.graph(), codes) { 4 } else { 8 };
            QuantizedWeights { codes, bits, group, scales, zeros }.multiply(graph, x.node, false)
        })?;
        Ok(self.value(node))
    }
}
