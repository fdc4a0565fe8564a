//! Strided views of buffers.

use graphc_ir::{DType, Dim, Shape, Span};

use crate::BufferId;
use crate::machine::Packing;

/// One axis of strided memory.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
#[allow(missing_docs)]
pub struct Axis {
    pub extent: Dim,
    /// In elements.
    pub stride: Dim,
}

impl Axis {
    /// An axis, whose stride is 0 if it has one element.
    pub fn new(extent: impl Into<Dim>, stride: impl Into<Dim>) -> Self {
        let extent = extent.into();
        Self { stride: if extent == 1 { Dim::ZERO } else { stride.into() }, extent }
    }

    /// Whether its elements lie side by side.
    pub fn is_adjacent(&self) -> bool {
        self.stride == 1 || self.extent == 1
    }

    /// Whether f32 rows of `columns` along this axis are already laid out as `packing` wants.
    pub fn is_panel_of(&self, columns: &Self, packing: &Packing) -> bool {
        columns.stride == 1
            && self.stride == columns.extent
            && columns.extent.as_usize().is_some_and(|columns| packing.leaves_unchanged(columns))
    }

    /// This axis and `inner` as one, if their elements are evenly spaced.
    pub fn joined(&self, inner: &Self) -> Option<Self> {
        let stride = if inner.extent == 1 { &self.stride } else { &inner.stride };
        (self.extent == 1 || self.stride == stride * &inner.extent)
            .then(|| Self::new(&self.extent * &inner.extent, stride))
    }
}

/// Joins neighbouring axes wherever every one of `lists` allows it. The lists have equal extents.
pub fn coalesce(lists: &[&[Axis]]) -> Vec<Vec<Axis>> {
    let mut joined = vec![Vec::<Axis>::new(); lists.len()];
    for axis in 0..lists.first().map_or(0, |list| list.len()) {
        let with_last =
            joined.iter().zip(lists).map(|(done, list)| done.last()?.joined(&list[axis]));
        match with_last.collect::<Option<Vec<_>>>() {
            Some(axes) => joined.iter_mut().zip(axes).for_each(|(done, axis)| {
                done.pop();
                done.push(axis);
            }),
            None => {
                joined.iter_mut().zip(lists).for_each(|(done, list)| done.push(list[axis].clone()))
            }
        }
    }
    joined
}

/// A tensor somewhere in a buffer.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
#[allow(missing_docs)]
pub struct View {
    pub buffer: BufferId,
    pub dtype: DType,
    /// Of the first element, in elements.
    pub offset: Dim,
    pub axes: Vec<Axis>,
}

impl View {
    /// A row-major tensor at the start of a buffer.
    pub fn dense(buffer: BufferId, dtype: DType, shape: &[Dim]) -> Self {
        let axis = |axis: usize| Axis::new(&shape[axis], shape[axis + 1..].iter().product::<Dim>());
        Self { buffer, dtype, offset: Dim::ZERO, axes: (0..shape.len()).map(axis).collect() }
    }

    /// The extent of each axis.
    pub fn shape(&self) -> Shape {
        self.axes.iter().map(|axis| axis.extent.clone()).collect()
    }

    /// Whether it is row-major, without gaps.
    pub fn is_dense(&self) -> bool {
        self.axes == Self::dense(self.buffer, self.dtype, &self.shape()).axes
    }

    /// Whether the elements of each row lie side by side.
    pub fn has_adjacent_columns(&self) -> bool {
        self.axes.last().is_none_or(Axis::is_adjacent)
    }

    /// The same memory under other axes.
    pub fn with_axes(&self, axes: Vec<Axis>) -> Self {
        Self { axes, offset: self.offset.clone(), ..*self }
    }

    /// As [`Op::Transpose`](graphc_ir::Op::Transpose).
    pub fn transposed(&self, permutation: &[usize]) -> Self {
        self.with_axes(permutation.iter().map(|&axis| self.axes[axis].clone()).collect())
    }

    /// As [`Op::Broadcast`](graphc_ir::Op::Broadcast). Missing axes are the leading ones.
    pub fn broadcast(&self, shape: &[Dim]) -> Self {
        let missing = std::iter::repeat_n(&Dim::ZERO, shape.len() - self.axes.len());
        let strides = missing.chain(self.axes.iter().map(|axis| &axis.stride));
        self.with_axes(shape.iter().zip(strides).map(|(n, stride)| Axis::new(n, stride)).collect())
    }

    /// As [`Op::Slice`](graphc_ir::Op::Slice).
    pub fn sliced(&self, spans: &[Span]) -> Self {
        let pairs = || self.axes.iter().zip(spans);
        Self {
            offset: &self.offset
                + pairs().map(|(axis, span)| &axis.stride * &span.start).sum::<Dim>(),
            axes: pairs()
                .map(|(axis, span)| Axis::new(&span.count, &axis.stride * span.step))
                .collect(),
            ..*self
        }
    }

    /// One span of one axis.
    pub fn sliced_along(&self, axis: usize, span: Span) -> Self {
        let mut spans: Vec<_> = self.axes.iter().map(|axis| Span::whole(&axis.extent)).collect();
        spans[axis] = span;
        self.sliced(&spans)
    }

    /// As [`Op::Reshape`](graphc_ir::Op::Reshape), if strides can express it.
    pub fn reshaped(&self, shape: &[Dim]) -> Option<Self> {
        if shape.iter().chain(&self.shape()).any(|extent| *extent == 0) {
            return Some(self.with_axes(Self::dense(self.buffer, self.dtype, shape).axes));
        }
        // Each evenly spaced run of the old axes is split among the new ones, innermost first.
        let mut runs = coalesce(&[&self.axes]).remove(0);
        let (mut run, mut taken) = (runs.pop().unwrap_or(Axis::new(1, 0)), Dim::ONE);
        let mut axes = Vec::new();
        for extent in shape.iter().rev() {
            axes.push(Axis::new(extent, &run.stride * &taken));
            taken = taken * extent;
            if taken == run.extent
                && let Some(next) = runs.pop()
            {
                (run, taken) = (next, Dim::ONE);
            }
        }
        axes.reverse();
        runs.is_empty().then(|| self.with_axes(axes))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn reshapes_keep_strides_where_they_can() {
        let n = Dim::symbol("n");
        let columns =
            View::dense(0, DType::F32, &[n.clone(), 12.into()]).sliced_along(1, Span::new(4, 8));
        let heads = columns.reshaped(&[Dim::ONE, n.clone(), 2.into(), 4.into()]).unwrap();
        let expected = [Axis::new(1, 0), Axis::new(&n, 12), Axis::new(2, 4), Axis::new(4, 1)];
        assert_eq!((heads.offset, &heads.axes[..]), (4.into(), &expected[..]));
        assert_eq!(columns.reshaped(&[&n * 8]), None);
        assert_eq!(columns.reshaped(&[&n * 2, 4.into()]), None);
    }
}
