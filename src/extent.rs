//! The extents of a model's axes, and arithmetic on them.

use std::{fmt, ops};

use graphc_ir::Dim;

/// The declared extent of one axis.
///
/// Extents add, subtract and multiply, and divide by a number, rounding down:
///
/// ```
/// use graphc::Extent;
///
/// let total = Extent::from("past") + "new";
/// assert_eq!((&total * 2 - &total - "past").to_string(), "new");
/// assert_eq!((Extent::from(7) / 2).fixed(), Some(3));
/// ```
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Extent {
    /// Always this size.
    Fixed(usize),
    /// Any size. Axes with the same name have the same size, but in an ONNX model they may differ.
    Named(String),
    /// Arithmetic on named extents. A [`Port`](crate::Port) gives its text as a name instead.
    #[non_exhaustive]
    Computed {
        #[doc(hidden)]
        dim: Dim,
    },
}

impl Extent {
    /// The size, if it is always the same.
    pub fn fixed(&self) -> Option<usize> {
        if let Self::Fixed(size) = *self { Some(size) } else { None }
    }

    pub(crate) fn of(dim: Dim) -> Self {
        match (dim.as_usize(), dim.as_symbol()) {
            (Some(size), _) => Self::Fixed(size),
            (_, Some(symbol)) => Self::Named(symbol.to_string()),
            _ => Self::Computed { dim },
        }
    }

    pub(crate) fn dim(&self) -> Dim {
        match self {
            Self::Fixed(size) => Dim::from(*size),
            Self::Named(name) => Dim::symbol(name.as_str()),
            Self::Computed { dim } => dim.clone(),
        }
    }
}

impl From<usize> for Extent {
    fn from(size: usize) -> Self {
        Self::Fixed(size)
    }
}

impl From<&str> for Extent {
    fn from(name: &str) -> Self {
        Self::Named(name.to_owned())
    }
}

impl From<&Extent> for Extent {
    fn from(extent: &Extent) -> Self {
        extent.clone()
    }
}

impl fmt::Display for Extent {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Fixed(size) => size.fmt(f),
            Self::Named(name) => name.fmt(f),
            Self::Computed { dim } => dim.fmt(f),
        }
    }
}

macro_rules! arithmetic {
    ($left:ty: $($operator:ident $method:ident),*) => {
        $(impl<T: Into<Extent>> ops::$operator<T> for $left {
            type Output = Extent;
            fn $method(self, other: T) -> Extent {
                Extent::of(ops::$operator::$method(self.dim(), other.into().dim()))
            }
        })*

        /// Rounds down. It panics if the divisor is 0, as integers do.
        impl ops::Div<usize> for $left {
            type Output = Extent;
            fn div(self, divisor: usize) -> Extent {
                assert!(divisor > 0, "an extent is divided by 0");
                Extent::of(self.dim().div_floor(i64::try_from(divisor).unwrap_or(i64::MAX)))
            }
        }
    };
}

arithmetic!(Extent: Add add, Sub sub, Mul mul);
arithmetic!(&Extent: Add add, Sub sub, Mul mul);

/// The extents of a shape, from numbers, names and [`Extent`]s.
///
/// ```
/// let past = graphc::Extent::from("past");
/// let shape = graphc::shape!["batch", 8, &past + "new"];
/// assert_eq!(shape[1].fixed(), Some(8));
/// ```
#[macro_export]
macro_rules! shape {
    ($($extent:expr),* $(,)?) => { [$($crate::Extent::from($extent)),*] };
}
