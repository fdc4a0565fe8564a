//! Which inputs an output of a resize is made of, and their weights, in plain numbers.

/// Where in the input an output lies.
#[derive(Clone, Copy, PartialEq)]
pub enum CoordinateTransform {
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
pub enum NearestMode {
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
    Nearest(NearestMode),
    Linear,
    Cubic { sharpness: f64 },
}

/// One axis's sizes, as numbers.
pub struct Geometry {
    pub old: f64,
    pub new: f64,
    pub scale: f64,
    pub region: [f64; 2],
}

impl CoordinateTransform {
    /// The position in the input of this position in the output.
    ///
    /// For the nearest input, each step is rounded to f32, as in PyTorch and ONNX Runtime. The f32
    /// that stands for a scale of 1/3 is a little more, so the exact quotient falls a pixel short.
    pub fn source(self, output: f64, geometry: &Geometry, filter: Filter) -> f64 {
        let round = |x: f64| if let Filter::Nearest(_) = filter { f64::from(x as f32) } else { x };
        let &Geometry { old, new, scale, region: [from, to] } = geometry;
        let (scale, last) = (round(scale), old - 1.0);
        let unscaled = |position: f64| round(position / scale);
        let spread = |share: f64| round(round(round(output * share) * last) / (new - 1.0));
        round(match self {
            Self::PytorchHalfPixel | Self::AlignCorners if new == 1.0 => 0.0,
            Self::Crop if new == 1.0 => round(from + to) * last / 2.0,
            Self::HalfPixel | Self::PytorchHalfPixel => unscaled(output + 0.5) - 0.5,
            Self::HalfPixelSymmetric => {
                let lost = round(1.0 - round(new / round(scale * old)));
                round(old / 2.0 * lost) + (output + 0.5) / scale - 0.5
            }
            Self::AlignCorners => spread(1.0),
            Self::Asymmetric => unscaled(output),
            Self::TensorflowHalfPixel => unscaled(output + 0.5),
            Self::Crop => round(from * last) + spread(round(to - from)),
        })
    }
}

impl NearestMode {
    /// How near a half ONNX Runtime takes a rounded position to be a tie.
    const TIE: f64 = 1e-6;

    pub fn apply(self, position: f64, is_shrinking: bool) -> f64 {
        match self {
            Self::TiesDown => (position - 0.5 - Self::TIE).ceil(),
            Self::TiesUp => (position + 0.5 + Self::TIE).floor(),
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
pub fn repeats(filter: Filter, placement: CoordinateTransform) -> bool {
    use {CoordinateTransform::*, Filter::Nearest, NearestMode::*};
    matches!(
        (filter, placement),
        (Nearest(Down | ByDirection), Asymmetric | TensorflowHalfPixel)
            | (Nearest(TiesDown | TiesUp), HalfPixel | HalfPixelSymmetric | PytorchHalfPixel)
    )
}
