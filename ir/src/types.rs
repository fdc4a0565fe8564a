//! The type of a value, and how names and lists print.

use std::fmt;

use crate::{DType, Dim, Sizes};

/// The extent of each axis, outermost first.
pub type Shape = Vec<Dim>;

/// A value's element type and shape.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
#[allow(missing_docs)]
pub struct Type {
    pub dtype: DType,
    pub shape: Shape,
}

impl Type {
    /// No tensor has more elements, counting empty axes as 1. Offsets in bytes then fit an i64.
    pub const MAX_ELEMENTS: i64 = 1 << 48;

    /// A type from anything that converts to extents.
    pub fn new(dtype: DType, shape: impl IntoIterator<Item: Into<Dim>>) -> Self {
        Self { dtype, shape: shape.into_iter().map(Into::into).collect() }
    }

    /// The number of axes.
    pub fn rank(&self) -> usize {
        self.shape.len()
    }

    /// The number of elements.
    pub fn elements(&self) -> Dim {
        self.shape.iter().product()
    }

    /// The size of all elements.
    pub fn bytes(&self) -> Dim {
        self.elements() * self.dtype.size()
    }

    /// The shape at `sizes`, unless an extent is negative or the whole is too large.
    pub fn shape_at(&self, sizes: &Sizes) -> Option<Vec<usize>> {
        let mut elements = 1_i64;
        let extent = |dim: &Dim| {
            let extent = dim.evaluate(sizes)?;
            elements = elements.checked_mul(extent.max(1)).filter(|&n| n <= Self::MAX_ELEMENTS)?;
            usize::try_from(extent).ok()
        };
        self.shape.iter().map(extent).collect()
    }
}

impl fmt::Display for Type {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}{}", self.dtype, List(&self.shape))
    }
}

/// Prints as `[a, b, c]`.
pub struct List<'a, T>(pub &'a [T]);

impl<T: fmt::Display> fmt::Display for List<'_, T> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "[{}]", itertools::Itertools::format(self.0.iter(), ", "))
    }
}

/// Prints a name bare if it is an identifier, and otherwise as a Rust string literal.
pub struct Name<'a>(pub &'a str);

impl fmt::Display for Name<'_> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let is_identifier = self.0.starts_with(|c: char| c.is_ascii_alphabetic() || c == '_')
            && self.0.chars().all(|c| c.is_ascii_alphanumeric() || "_.".contains(c));
        if is_identifier { f.write_str(self.0) } else { write!(f, "{:?}", self.0) }
    }
}
