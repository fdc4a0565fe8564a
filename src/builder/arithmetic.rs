//! The builder's elementwise ops, matmuls, reductions and norms.

use graphc_frontend::Tracer;
use graphc_ir::{self as ir, DType, Function, Norm, NormPart, Op, Reduction, Result, RowFunction};

use super::{Builder, Value};

macro_rules! elementwise {
    ($($(#[$doc:meta])* $name:ident($($operand:ident),*) = $function:ident;)*) => {$(
        $(#[$doc])*
        pub fn $name(&mut self, $($operand: Value),*) -> Result<Value> {
            self.apply(stringify!($name), [$($operand),*], |graph, operands| {
                graph.map(Function::$function, &operands)
            })
        }
    )*};
}

macro_rules! reductions {
    ($($(#[$doc:meta])* $name:ident = $reduction:ident;)*) => {$(
        $(#[$doc])*
        pub fn $name(&mut self, x: Value, axes: &[usize]) -> Result<Value> {
            self.apply(stringify!($name), [x], |graph, [x]| {
                graph.reduce(Reduction::$reduction, x, axes)
            })
        }
    )*};
}

fn norm(graph: &mut Tracer, x: ir::Value, centered: bool, epsilon: f32) -> Result<ir::Value> {
    graph.add(Op::Norm(Norm { centered, epsilon: epsilon.into(), part: NormPart::Rows }), &[x])
}

/// Arithmetic.
impl Builder {
    elementwise! {
        /// `a + b`.
        add(a, b) = Add;
        /// `a − b`.
        sub(a, b) = Sub;
        /// `a · b`.
        mul(a, b) = Mul;
        /// `a / b`. Integers round towards zero.
        div(a, b) = Div;
        /// `a` to the power `b`.
        pow(a, b) = Pow;
        /// The greater of `a` and `b`, or NaN if either is.
        max(a, b) = Max;
        /// The lesser of `a` and `b`, or NaN if either is.
        min(a, b) = Min;
        /// `−x`.
        neg(x) = Neg;
        /// `|x|`.
        abs(x) = Abs;
        /// The nearest integer. Ties go to even.
        round(x) = Round;
        /// The greatest integer that is at most `x`.
        floor(x) = Floor;
        /// `eˣ`.
        exp(x) = Exp;
        /// The natural logarithm.
        log(x) = Log;
        /// `√x`.
        sqrt(x) = Sqrt;
        /// The sine.
        sin(x) = Sin;
        /// The cosine.
        cos(x) = Cos;
        /// The hyperbolic tangent.
        tanh(x) = Tanh;
        /// `1 / (1 + e⁻ˣ)`.
        sigmoid(x) = Sigmoid;
        /// The exact GELU, `x · Φ(x)`.
        gelu(x) = Gelu;
        /// GELU, as it is approximated with `tanh`.
        gelu_tanh(x) = GeluTanh;
        /// `x · sigmoid(x)`.
        silu(x) = Silu;
        /// `a == b`, as bools.
        equal(a, b) = Equal;
        /// `a < b`, as bools.
        less(a, b) = Less;
        /// `a ≤ b`, as bools.
        less_equal(a, b) = LessEqual;
        /// `a & b`, of bools or integers.
        and(a, b) = And;
        /// `a | b`, of bools or integers.
        or(a, b) = Or;
        /// `!x`, of bools or integers.
        not(x) = Not;
        /// `yes` where the bool `condition` holds, and `no` elsewhere.
        select(condition, yes, no) = Select;
    }

    /// The greater of `x` and 0.
    pub fn relu(&mut self, x: Value) -> Result<Value> {
        self.apply("relu", [x], |graph, [x]| graph.map_with(Function::Max, x, 0.0))
    }

    /// Converts `x`. Floats are rounded towards zero and saturated to become integers.
    pub fn cast(&mut self, x: Value, dtype: DType) -> Result<Value> {
        self.apply("cast", [x], |graph, [x]| graph.cast(x, dtype))
    }

    /// NumPy's `matmul`. 8-bit integers give i32, and 16-bit floats give f32.
    pub fn matmul(&mut self, a: Value, b: Value) -> Result<Value> {
        self.apply("matmul", [a, b], |graph, [a, b]| graph.matmul(a, b))
    }

    reductions! {
        /// The sum over `axes`, which keep an extent of 1.
        sum = Sum;
        /// The greatest element over `axes`, which keep an extent of 1.
        reduce_max = Max;
        /// The least element over `axes`, which keep an extent of 1.
        reduce_min = Min;
    }

    /// The mean over `axes`, which keep an extent of 1.
    pub fn mean(&mut self, x: Value, axes: &[usize]) -> Result<Value> {
        self.apply("mean", [x], |graph, [x]| graph.mean(x, axes))
    }

    /// The i64 position of the first greatest element along an axis, which keeps an extent of 1.
    pub fn arg_max(&mut self, x: Value, axis: usize) -> Result<Value> {
        self.apply("arg_max", [x], |graph, [x]| graph.reduce(Reduction::ArgMax, x, &[axis]))
    }

    /// The running sum along an axis, each element included.
    pub fn cumulative_sum(&mut self, x: Value, axis: usize) -> Result<Value> {
        let op = Op::Scan { reduction: Reduction::Sum, axis };
        self.apply("cumulative_sum", [x], |graph, [x]| graph.add(op, &[x]))
    }

    /// Softmax over the last axis of an f32 tensor.
    pub fn softmax(&mut self, x: Value) -> Result<Value> {
        self.apply("softmax", [x], |graph, [x]| graph.add(Op::Row(RowFunction::Softmax), &[x]))
    }

    /// The logarithm of that.
    pub fn log_softmax(&mut self, x: Value) -> Result<Value> {
        let op = Op::Row(RowFunction::LogSoftmax);
        self.apply("log_softmax", [x], |graph, [x]| graph.add(op, &[x]))
    }

    /// Layer norm over the last axis of an f32 tensor, without weight or bias.
    pub fn layer_norm(&mut self, x: Value, epsilon: f32) -> Result<Value> {
        self.apply("layer_norm", [x], |graph, [x]| norm(graph, x, true, epsilon))
    }

    /// RMS norm over the last axis of an f32 tensor, without weight.
    pub fn rms_norm(&mut self, x: Value, epsilon: f32) -> Result<Value> {
        self.apply("rms_norm", [x], |graph, [x]| norm(graph, x, false, epsilon))
    }
}
