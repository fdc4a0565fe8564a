//! Which inputs an output of a resize is made of, and their weights.
//!
//! They are formulas in f64, so that sizes and scales may change from run to run.

use graphc_frontend::formula::{Formula, of};
use graphc_ir::Function::{Abs, Ceil, Floor};
use graphc_ir::{DType, Value};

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

/// One axis's sizes, as f64 values of rank 0.
pub struct Geometry {
    pub old: Value,
    pub new: Value,
    pub scale: Value,
    pub region: [Value; 2],
}

impl CoordinateTransform {
    /// The positions in the input of these positions in the output.
    ///
    /// For the nearest input, each step is rounded to f32, as in PyTorch and ONNX Runtime. The f32
    /// that stands for a scale of 1/3 is a little more, so the exact quotient falls a pixel short.
    pub fn source(self, output: Value, geometry: &Geometry, filter: Filter) -> Formula {
        let round = |x: Formula| match filter {
            Filter::Nearest(_) => x.cast(DType::F32).cast(DType::F64),
            Filter::Linear | Filter::Cubic { .. } => x,
        };
        let &Geometry { old, new, scale, region: [from, to] } = geometry;
        let (scale, last) = (|| round(of(scale)), || of(old) - 1.0);
        let unscaled = |position: Formula| round(position / scale());
        let spread = |steps: Formula| round(round(round(steps) * last()) / (of(new) - 1.0));
        let unless_single = |position, single| of(new).equals(1.0).select(single, position);
        let centre = of(output) + 0.5;
        round(match self {
            Self::HalfPixel => unscaled(centre) - 0.5,
            Self::PytorchHalfPixel => unless_single(unscaled(centre) - 0.5, of(0.0)),
            Self::HalfPixelSymmetric => {
                let lost = round(of(1.0) - round(of(new) / round(scale() * old)));
                round(of(old) / 2.0 * lost) + centre / scale() - 0.5
            }
            Self::AlignCorners => unless_single(spread(of(output)), of(0.0)),
            Self::Asymmetric => unscaled(of(output)),
            Self::TensorflowHalfPixel => unscaled(centre),
            Self::Crop => unless_single(
                round(of(from) * last()) + spread(of(output) * round(of(to) - from)),
                round(of(from) + to) * last() / 2.0,
            ),
        })
    }
}

impl NearestMode {
    /// How near a half ONNX Runtime takes a rounded position to be a tie.
    const TIE: f64 = 1e-6;

    pub fn apply(self, position: Value, scale: Value) -> Formula {
        let (down, up) = (of(position).then(Floor), of(position).then(Ceil));
        match self {
            Self::TiesDown => (of(position) - 0.5 - Self::TIE).then(Ceil),
            Self::TiesUp => (of(position) + 0.5 + Self::TIE).then(Floor),
            Self::Up => up,
            Self::Down => down,
            Self::ByDirection => of(scale).below(1.0).select(up, down),
        }
    }
}

impl Filter {
    /// The weight of an input at some offset.
    pub fn weight(self, offset: Value) -> Formula {
        let d = || of(offset).then(Abs);
        let Self::Cubic { sharpness: a } = self else { return (of(1.0) - d()).max(0.0) };
        let near = (d() * (a + 2.0) - (a + 3.0)) * d() * d() + 1.0;
        let far = (((d() - 5.0) * d() + 8.0) * d() - 4.0) * a;
        d().at_most(1.0).select(near, d().below(2.0).select(far, 0.0))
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
