//! Which ops turn the least error in a float into a large one.

use crate::Function::*;
use crate::{Graph, Op, Value};

impl Graph {
    /// Whether `value` is a step function of floats: a comparison, a rounding or a position.
    /// A rounding to a narrower float is none.
    pub fn is_discontinuous(&self, value: Value) -> bool {
        if let Some(control) = self.control(value) {
            let has_steps = |body: &Graph| body.computed_values().any(|x| body.is_discontinuous(x));
            return control.bodies.iter().any(|body| has_steps(body));
        }
        let node = &self[value];
        if let Op::QuantizedMatMul(attributes) = node.op {
            return attributes.int8_activations;
        }
        let reads_floats = node.operands.first().is_some_and(|&x| self[x].ty.dtype.is_float());
        let gives_integers = !node.ty.dtype.is_float();
        let Op::Map(function, _) = node.op else { return reads_floats && gives_integers };
        reads_floats
            && match function {
                IsNan => false,
                Floor | Ceil | Round | Sign | Rem => true,
                Less | LessEqual => !self.is_hinge(value),
                Neg | Abs | Sqrt | Exp | Log | Log1p | Erf | Tanh | Sigmoid | Sin | Cos | Tan
                | Asin | Acos | Atan | Sinh | Cosh | Asinh | Acosh | Atanh | Gelu | GeluTanh
                | Silu | Not | Add | Sub | Mul | Div | Pow | Min | Max | And | Or | Xor | Shl
                | Shr | Equal | SiluMul | MulAdd | Select | Cast | Bitcast | Quantize
                | Dequantize => gives_integers,
            }
    }

    /// Whether a comparison of `x` with 0 only chooses between `x` and something that is computed,
    /// as in a leaky ReLU or an ELU, whose branches meet there.
    fn is_hinge(&self, comparison: Value) -> bool {
        let is_zero = |x: Value| match &self[x].op {
            Op::Constant(constant) if constant.shape().iter().all(|&extent| extent == 1) => {
                constant.load().and_then(|x| x.to_floats()).is_ok_and(|x| x == [0.0])
            }
            _ => false,
        };
        let x = match self[comparison].operands[..] {
            [x, zero] | [zero, x] if is_zero(zero) => x,
            _ => return false,
        };
        let bends = |user: Value| match (&self[user].op, &self[user].operands[..]) {
            (Op::Map(Select, _), &[_, own, other] | &[_, other, own]) if own == x => {
                !self[other].is_constant || is_zero(other)
            }
            _ => false,
        };
        !self.is_output(comparison) && self.users(comparison).all(bends)
    }
}
