//! The headers of quantised weights in a panel.

/// How a header holds its scales. Each is the narrowest type that rounds none of them.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, strum::Display, strum::VariantArray)]
#[strum(serialize_all = "lowercase")]
#[repr(i32)]
#[allow(missing_docs)]
pub enum ScaleType {
    F32,
    F16,
    BF16,
}

/// How a header holds its zero points, less [`Groups::zero_base`].
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, strum::VariantArray)]
#[repr(i32)]
#[allow(missing_docs)]
pub enum ZeroType {
    /// It holds none, since all are the base.
    Uniform,
    U8,
    F32,
}

/// How the weights of a scaled encoding are grouped along K. Each group of a panel starts with a
/// *header*: a row of scales, and then a row of zero points.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[repr(C)]
#[allow(missing_docs)]
pub struct Groups {
    /// The rows in a group. It divides K.
    pub size: u32,
    pub scales: ScaleType,
    pub zeros: ZeroType,
    /// What a zero point of 0 in a header stands for, beside the panel's unsigned codes.
    pub zero_base: i32,
}

impl Groups {
    /// What goes with an encoding that is not scaled.
    pub const NONE: Self =
        Self { size: 1, scales: ScaleType::F32, zeros: ZeroType::Uniform, zero_base: 0 };

    /// The bytes of one scale.
    #[inline]
    pub const fn scale_bytes(self) -> usize {
        if matches!(self.scales, ScaleType::F32) { 4 } else { 2 }
    }

    /// The bytes that one column takes in a header.
    #[inline]
    pub const fn header_bytes(self) -> usize {
        self.scale_bytes()
            + match self.zeros {
                ZeroType::Uniform => 0,
                ZeroType::U8 => 1,
                ZeroType::F32 => 4,
            }
    }

    /// The words that it is in memory.
    pub const fn words(self) -> [i32; 4] {
        [self.size as i32, self.scales as i32, self.zeros as i32, self.zero_base]
    }
}
