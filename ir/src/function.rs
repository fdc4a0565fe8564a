//! Scalar functions and reductions.

use crate::{DType, Result, ensure};

/// What an elementwise op computes for each element.
///
/// Integer arithmetic wraps. No function fails, whatever its operands.
#[derive(
    Clone,
    Copy,
    Debug,
    PartialEq,
    Eq,
    Hash,
    PartialOrd,
    Ord,
    strum::Display,
    strum::EnumString,
    strum::VariantArray,
)]
#[strum(serialize_all = "snake_case")]
#[allow(missing_docs)]
pub enum Function {
    Neg,
    Abs,
    /// −1, 0 or 1, and NaN for NaN.
    Sign,
    Floor,
    Ceil,
    /// To the nearest integer, ties to even.
    Round,
    Sqrt,
    Exp,
    Log,
    /// `log(1 + x)`.
    Log1p,
    Erf,
    Tanh,
    Sigmoid,
    Sin,
    Cos,
    Tan,
    Asin,
    Acos,
    Atan,
    Sinh,
    Cosh,
    Asinh,
    Acosh,
    Atanh,
    /// `x · ½(1 + erf(x / √2))`, so −∞ gives NaN.
    Gelu,
    /// `x · ½(1 + tanh(√(2/π) · (x + 0.044715x³)))`, so −∞ gives NaN.
    GeluTanh,
    /// `x · sigmoid(x)`, so −∞ gives NaN.
    Silu,
    /// Logical on `bool`, bitwise on integers; so are `And`, `Or` and `Xor`.
    Not,
    IsNan,
    Add,
    Sub,
    Mul,
    /// Integers round towards zero, and give 0 for a divisor of 0.
    Div,
    /// Has the dividend's sign. Integers give 0 for a divisor of 0.
    Rem,
    /// An integer to a negative power is the real result, rounded towards zero; 0 gives 0.
    Pow,
    /// NaN if either operand is; so is `Max`. Of two zeros, either may result.
    Min,
    Max,
    And,
    Or,
    Xor,
    /// A count outside `0..bits` shifts everything out; so it does in `Shr`.
    Shl,
    /// Keeps the sign of a signed type.
    Shr,
    Equal,
    Less,
    LessEqual,
    /// `silu(a) · b`.
    SiluMul,
    /// `a · b + c`. Floats are rounded once or twice.
    MulAdd,
    /// `if a { b } else { c }`.
    Select,
    /// Float to integer rounds towards zero and saturates, and NaN gives 0. Integer to integer
    /// wraps. Anything to float rounds ties to even. Anything to `bool` is `x != 0`.
    Cast,
    /// The same bits, as another type of the same size.
    Bitcast,
    /// `(x, scale, zero)`: `round(x / scale) + zero`, saturated to the type of `zero`. The
    /// quotient is an f32, ties round to even, and NaN gives `zero`.
    Quantize,
    /// `(q, scale, zero)`: `(q − zero) · scale`, where the difference is exact and then
    /// rounded to f32.
    Dequantize,
}

/// The subject types that a function exists for.
enum Subjects {
    All,
    /// All but `bool`.
    Numbers,
    Floats,
    Integers,
    /// Integers and `bool`.
    Bits,
    /// Integers of up to 32 bits.
    Quantized,
}

impl Function {
    /// The arity, the subject types, and the result's type unless that is the subject.
    const fn typing(self) -> (usize, Subjects, Option<DType>) {
        use Function::*;
        use Subjects::*;
        match self {
            Floor | Ceil | Round | Sqrt | Exp | Log | Log1p | Erf | Tanh | Sigmoid | Sin | Cos
            | Tan | Asin | Acos | Atan | Sinh | Cosh | Asinh | Acosh | Atanh | Gelu | GeluTanh
            | Silu => (1, Floats, None),
            IsNan => (1, Floats, Some(DType::Bool)),
            Neg | Abs | Sign | Bitcast => (1, Numbers, None),
            Not => (1, Bits, None),
            Cast => (1, All, None),
            Add | Sub | Mul | Div | Rem | Pow | Min | Max => (2, Numbers, None),
            SiluMul => (2, Floats, None),
            And | Or | Xor => (2, Bits, None),
            Shl | Shr => (2, Integers, None),
            Equal => (2, All, Some(DType::Bool)),
            Less | LessEqual => (2, Numbers, Some(DType::Bool)),
            MulAdd => (3, Numbers, None),
            Select => (3, All, None),
            Quantize => (3, Quantized, None),
            Dequantize => (3, Quantized, Some(DType::F32)),
        }
    }

    /// The number of operands.
    pub const fn arity(self) -> usize {
        self.typing().0
    }

    /// Whether the result's type is a free choice, and not implied by the operands.
    pub const fn is_conversion(self) -> bool {
        matches!(self, Self::Cast | Self::Bitcast)
    }

    /// The operand types for which `subject` is the [subject](Self::subject).
    pub fn operand_types(self, subject: DType) -> Vec<DType> {
        match self {
            Self::Select => vec![DType::Bool, subject, subject],
            Self::Quantize => vec![DType::F32, DType::F32, subject],
            Self::Dequantize => vec![subject, DType::F32, subject],
            _ => vec![subject; self.arity()],
        }
    }

    /// The type that the function is instantiated at: that of its last operand.
    pub fn subject(self, operands: &[DType]) -> Result<DType> {
        let arity = self.arity();
        ensure!(operands.len() == arity, Invalid, "{self} takes {arity} operand(s)");
        let subject = operands[arity - 1];
        ensure!(
            self.is_defined_for(subject) && operands == self.operand_types(subject),
            Invalid,
            "{self} is not defined for ({})",
            itertools::join(operands, ", ")
        );
        Ok(subject)
    }

    /// Whether the function exists for this subject type.
    pub const fn is_defined_for(self, subject: DType) -> bool {
        match self.typing().1 {
            Subjects::All => true,
            Subjects::Numbers => !matches!(subject, DType::Bool),
            Subjects::Floats => subject.is_float(),
            Subjects::Integers => subject.is_integer(),
            Subjects::Bits => !subject.is_float(),
            Subjects::Quantized => subject.is_integer() && subject.size() <= 4,
        }
    }

    /// The result's type. For a conversion, that of the one that changes nothing.
    pub const fn result_type(self, subject: DType) -> DType {
        match self.typing().2 {
            Some(dtype) => dtype,
            None => subject,
        }
    }
}

/// How many elements become one. No reduction is defined for `bool`.
#[derive(
    Clone,
    Copy,
    Debug,
    PartialEq,
    Eq,
    Hash,
    PartialOrd,
    Ord,
    strum::Display,
    strum::EnumString,
    strum::VariantArray,
)]
#[strum(serialize_all = "snake_case")]
pub enum Reduction {
    /// 0 for no elements.
    Sum,
    /// 1 for no elements.
    Product,
    /// NaN if any element is. For no elements, the type's greatest value or infinity.
    Min,
    /// NaN if any element is. For no elements, the type's least value or minus infinity.
    Max,
    /// The i64 position of the first NaN or else the first least element; 0 for no elements.
    ArgMin,
    /// The i64 position of the first NaN or else the first greatest element; 0 for no elements.
    ArgMax,
}

impl Reduction {
    /// The function that combines two elements, unless the result is a position.
    pub const fn function(self) -> Option<Function> {
        match self {
            Self::Sum => Some(Function::Add),
            Self::Product => Some(Function::Mul),
            Self::Min => Some(Function::Min),
            Self::Max => Some(Function::Max),
            Self::ArgMin | Self::ArgMax => None,
        }
    }
}
