//! The geometry that convolutions and pools share.

use graphc_frontend::Tracer;
use graphc_frontend::emit::iota;
use graphc_frontend::formula::{compute, of};
use graphc_ir::{Dim, Result, Value, Window, ensure};

use crate::call::Call;

/// How padding is chosen.
#[derive(Clone, Copy, PartialEq)]
pub enum AutoPad {
    Explicit,
    Valid,
    /// Enough to keep the size, with an odd one out going after.
    SameUpper,
    /// Likewise, but before.
    SameLower,
}

impl AutoPad {
    /// The node's choice.
    pub fn of(call: &Call) -> Result<Self> {
        let choices = [
            ("NOTSET", Self::Explicit),
            ("", Self::Explicit),
            ("VALID", Self::Valid),
            ("SAME_UPPER", Self::SameUpper),
            ("SAME_LOWER", Self::SameLower),
        ];
        call.choice("auto_pad", &choices)
    }

    /// Whether the size is kept.
    pub fn is_same(self) -> bool {
        matches!(self, Self::SameUpper | Self::SameLower)
    }
}

/// A kernel, and how it slides.
#[derive(Clone)]
pub struct Sliding {
    pub kernel: Vec<usize>,
    pub window: Window,
}

/// The extents of `x [N, C, spatial..]` from the third on.
pub fn spatial_shape(b: &Tracer, x: Value) -> Result<Vec<Dim>> {
    ensure!(b.rank(x) > 2, Invalid, "{} has no spatial axis", b.graph()[x].ty);
    Ok(b.graph().shape(x)[2..].to_vec())
}

/// `x` with axis 1 moved to the end.
pub fn channels_last(b: &mut Tracer, x: Value) -> Result<Value> {
    b.move_axis(x, 1, b.rank(x).saturating_sub(1))
}

/// Undoes [`channels_last`].
pub fn channels_first(b: &mut Tracer, x: Value) -> Result<Value> {
    b.move_axis(x, b.rank(x).saturating_sub(1), 1)
}

/// A list with `count` entries, each `default` unless the attribute says otherwise.
pub fn per_axis(call: &Call, name: &str, count: usize, default: usize) -> Result<Vec<usize>> {
    let list = call.get::<Vec<usize>>(name)?.filter(|list| !list.is_empty());
    let list = list.unwrap_or_else(|| vec![default; count]);
    ensure!(list.len() == count, Invalid, "{name} has {} entries, not {count}", list.len());
    ensure!(list.iter().all(|n| (default..LARGEST).contains(n)), Invalid, "{name} is out of range");
    Ok(list)
}

/// Keeps the arithmetic on sizes from overflowing.
const LARGEST: usize = 1 << 30;

impl Sliding {
    /// The node's attributes just as they stand.
    pub fn stated(call: &Call, kernel: Vec<usize>) -> Result<Self> {
        let is_sane = kernel.iter().all(|size| (1..LARGEST).contains(size));
        ensure!(is_sane, Invalid, "a kernel size is out of range");
        let axes = kernel.len();
        let pads = per_axis(call, "pads", 2 * axes, 0)?;
        let window = Window {
            strides: per_axis(call, "strides", axes, 1)?,
            dilations: per_axis(call, "dilations", axes, 1)?,
            padding: (0..axes).map(|axis| (pads[axis].into(), pads[axes + axis].into())).collect(),
        };
        Ok(Self { kernel, window })
    }

    /// How the node slides `kernel` over these extents, with automatic padding worked out.
    pub fn over(call: &Call, kernel: Vec<usize>, extents: &[Dim]) -> Result<Self> {
        let (own, wanted) = (kernel.len(), extents.len());
        ensure!(own == wanted, Invalid, "the kernel has {own} spatial axes, not {wanted}");
        let (mut sliding, auto_pad) = (Self::stated(call, kernel)?, AutoPad::of(call)?);
        for (axis, extent) in extents.iter().enumerate() {
            sliding.window.padding[axis] = match auto_pad {
                AutoPad::Explicit => continue,
                AutoPad::Valid => (Dim::ZERO, Dim::ZERO),
                AutoPad::SameUpper => sliding.same_padding(axis, extent, 0),
                AutoPad::SameLower => sliding.same_padding(axis, extent, 1),
            };
        }
        Ok(sliding)
    }

    /// The padding that gives the kernel a position for each stride. `odd_one` is 1 if an odd one
    /// out goes before.
    fn same_padding(&self, axis: usize, extent: &Dim, odd_one: i64) -> (Dim, Dim) {
        let (stride, most) = (self.window.strides[axis] as i64, self.window_size(axis) as i64 - 1);
        let lacking = self.covered(axis, &extent.div_ceil(stride)) - extent;
        let before = (&lacking + odd_one).div_floor(2).positive_part(stride.max(most + 1));
        // The most that any extent lacks adds no position at the others, and keeps sizes simple.
        let total = lacking.as_constant().map_or(most, |lacking| lacking.max(0));
        let after = Dim::from(total) - &before;
        (before, after)
    }

    /// From the kernel's first tap to its last, both included.
    pub fn window_size(&self, axis: usize) -> usize {
        (self.kernel[axis] - 1) * self.window.dilations[axis] + 1
    }

    /// The length that this many positions of the kernel cover.
    pub fn covered(&self, axis: usize, positions: &Dim) -> Dim {
        (positions - 1) * self.window.strides[axis] + self.window_size(axis)
    }

    /// Refuses extents in which the kernel has no position, even with their padding.
    pub fn check_fit(&self, b: &mut Tracer, extents: &[Dim]) -> Result<()> {
        for (axis, extent) in extents.iter().enumerate() {
            ensure!(
                b.extents().at_most(&Dim::ZERO, &self.last_start(axis, extent)),
                Invalid,
                "axis {} has extent {}, which is too small for a kernel that spans {}",
                axis + 2,
                b.extents().hint(extent),
                self.window_size(axis)
            );
        }
        Ok(())
    }

    /// How far the kernel can move within an extent and its padding.
    pub fn last_start(&self, axis: usize, extent: &Dim) -> Dim {
        let (before, after) = &self.window.padding[axis];
        extent + before + after - self.window_size(axis)
    }

    /// The number of the kernel's positions along each axis.
    pub fn positions(&self, extents: &[Dim]) -> Vec<Dim> {
        let strides = self.window.strides.iter().zip(extents).enumerate();
        strides.map(|(axis, (&by, n))| self.last_start(axis, n).div_floor(by as i64) + 1).collect()
    }

    /// For each spatial axis, the coordinate that each tap reads at each position. They broadcast
    /// to `[kernel.., positions..]`, and lie outside `extents` in the padding.
    pub fn coordinates(&self, b: &mut Tracer, extents: &[Dim]) -> Result<Vec<Value>> {
        self.check_fit(b, extents)?;
        let (axes, Window { strides, dilations, padding }) = (extents.len(), &self.window);
        let coordinate = |(axis, count): (usize, Dim)| {
            let tap = of(iota(b, self.kernel[axis], axis, 2 * axes)?) * dilations[axis];
            let position = of(iota(b, count, axes + axis, 2 * axes)?) * strides[axis];
            compute(b, tap + position - &padding[axis].0)
        };
        self.positions(extents).into_iter().enumerate().map(coordinate).collect()
    }
}

/// The row-major position of the element nearest to some integer coordinates, and whether that
/// element is the very one, the coordinates being inside `extents`.
pub fn locate(b: &mut Tracer, coordinates: &[Value], extents: &[Dim]) -> Result<[Value; 2]> {
    let mut position = b.scalar(graphc_ir::DType::I64, 0.0)?;
    let mut is_inside = b.scalar(graphc_ir::DType::Bool, 1.0)?;
    for (&coordinate, extent) in coordinates.iter().zip(extents) {
        let nearest = compute(b, of(coordinate).clamp(0.0, extent - 1))?;
        position = compute(b, of(position) * extent + nearest)?;
        is_inside = compute(b, of(is_inside) & of(nearest).equals(coordinate))?;
    }
    Ok([position, is_inside])
}
