//! Which inputs an output of a resize is made of, and their weights, in plain numbers.

/// Where in the input an output lies.
#[derive(Clone, Copy, PartialEq)]
pub enum Placement {
    HalfPixel,
    HalfPixelSymmetric,
    PytorchHalfPixel,
    AlignCorners,
    Asymmetric,
    TensorflowHalfPixel,
    Crop,
}

/// Which input is the nearest.
#[derive(Clone, Copy, PartialEq)]
pub enum Rounding {
    TiesDown,
    TiesUp,
    Down,
    Up,
    /// Before opset 11: down when enlarging, and up when shrinking.
    ByDirection,
}

/// How the inputs around a position make one output.
#[derive(Clone, Copy, PartialEq)]
pub enum Filter {
    Nearest(Rounding),
    Linear,
    Cubic { sharpness: f64 },
}

/// One axis's sizes, as numbers.
pub struct Geometry {
    pub old: f64,
    pub new: f64,
    /// The scale as a fraction, so that a ratio of sizes is not rounded before it is used.
    pub scale: [f64; 2],
    pub region: [f64; 2],
}

impl Placement {
    /// The position in the input of this position in the output.
    pub fn source(self, output: f64, geometry: &Geometry) -> f64 {
        let &Geometry { old, new, scale: [over, under], region: [from, to] } = geometry;
        let unscaled = |position: f64| position * under / over;
        let centred = unscaled(output + 0.5) - 0.5;
        let spread = |length: f64| output * length / (new - 1.0);
        match self {
            Self::PytorchHalfPixel | Self::AlignCorners if new == 1.0 => 0.0,
            Self::Crop if new == 1.0 => (from + to) * (old - 1.0) / 2.0,
            Self::HalfPixel | Self::PytorchHalfPixel => centred,
            Self::HalfPixelSymmetric => centred + (old - unscaled(new)) / 2.0,
            Self::AlignCorners => spread(old - 1.0),
            Self::Asymmetric => unscaled(output),
            Self::TensorflowHalfPixel => unscaled(output + 0.5),
            Self::Crop => from * (old - 1.0) + spread((to - from) * (old - 1.0)),
        }
    }
}

impl Rounding {
    pub fn apply(self, position: f64, is_shrinking: bool) -> f64 {
        match self {
            Self::TiesDown => (position - 0.5).ceil(),
            Self::TiesUp => (position + 0.5).floor(),
            Self::Up => position.ceil(),
            Self::ByDirection if is_shrinking => position.ceil(),
            Self::Down | Self::ByDirection => position.floor(),
        }
    }
}

impl Filter {
    /// The weight of an input at some distance.
    pub fn weight(self, distance: f64) -> f64 {
        match (self, distance.abs()) {
            (Self::Cubic { sharpness: a }, d @ ..=1.0) => ((a + 2.0) * d - (a + 3.0)) * d * d + 1.0,
            (Self::Cubic { sharpness: a }, d @ ..2.0) => (((d - 5.0) * d + 8.0) * d - 4.0) * a,
            (_, d) => (1.0 - d).max(0.0),
        }
    }
}

/// Whether enlarging by a whole factor repeats each element that many times.
pub fn repeats(filter: Filter, placement: Placement) -> bool {
    use {Filter::Nearest, Placement::*, Rounding::*};
    matches!(
        (filter, placement),
        (Nearest(Down | ByDirection), Asymmetric | TensorflowHalfPixel)
            | (Nearest(TiesDown | TiesUp), HalfPixel | HalfPixelSymmetric | PytorchHalfPixel)
    )
}
