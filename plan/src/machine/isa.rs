//! Instruction sets.

/// An instruction set that kernels are written for.
///
/// Within one architecture, a later variant is preferred to an earlier one.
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
#[strum(serialize_all = "kebab-case")]
#[non_exhaustive]
pub enum Isa {
    /// Portable Rust, for any CPU.
    Reference,
    /// AVX2 with FMA and F16C.
    Avx2,
    /// AVX2 with 256-bit int8 dot products.
    AvxVnni,
    /// AVX-512 F, BW, DQ and VL.
    Avx512,
    /// AVX-512 with int8 dot products.
    Avx512Vnni,
    /// AVX-512 with int8 and bf16 dot products.
    Avx512Bf16,
    /// The vector instructions of every AArch64 CPU.
    Neon,
    /// NEON with `sdot`.
    NeonDotprod,
    /// NEON with `sdot` and `smmla`.
    #[strum(serialize = "neon-i8mm")]
    NeonI8mm,
    /// NEON with the int8 and bf16 dot and matrix products.
    NeonBf16,
}

impl Isa {
    /// The f32 elements of one vector.
    #[doc(hidden)]
    pub fn lanes(self) -> usize {
        match self {
            Self::Reference => 1,
            Self::Avx2 | Self::AvxVnni => 8,
            Self::Avx512 | Self::Avx512Vnni | Self::Avx512Bf16 => 16,
            Self::Neon | Self::NeonDotprod | Self::NeonI8mm | Self::NeonBf16 => 4,
        }
    }

    /// Whether every CPU that has `self` also has `other`.
    #[doc(hidden)]
    pub fn includes(self, other: Self) -> bool {
        let base = match self {
            Self::Reference => return other == self,
            Self::Avx2 | Self::Neon => Self::Reference,
            Self::AvxVnni | Self::Avx512 => Self::Avx2,
            Self::Avx512Vnni => Self::Avx512,
            Self::Avx512Bf16 => Self::Avx512Vnni,
            Self::NeonDotprod => Self::Neon,
            Self::NeonI8mm => Self::NeonDotprod,
            Self::NeonBf16 => Self::NeonI8mm,
        };
        other == self || base.includes(other)
    }
}
