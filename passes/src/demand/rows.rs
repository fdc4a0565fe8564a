//! Where the rows of a value lie, and how they pass through each op.
//!
//! Rows are numbered by a position and perhaps an entry of a batch. Some of them, *packed*, have the
//! value's shape with a batch of 1 and their count as its length. Most ops take that unchanged.

use graphc_ir::{Builder, Dim, Graph, Op, Result, Shape, Span, Value};

use crate::matching::is_non_negative;
use crate::views::inverse;

/// A factor of an axis: the axis is `outer × extent × inner`.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub(super) struct RowAxis {
    pub axis: usize,
    pub extent: Dim,
    inner: Dim,
}

impl RowAxis {
    pub fn whole(shape: &[Dim], axis: usize) -> Self {
        Self { axis, extent: shape[axis].clone(), inner: Dim::ONE }
    }

    fn on(&self, axis: usize) -> Self {
        Self { axis, ..self.clone() }
    }

    /// The same elements of a reshape, unless it cuts through them.
    fn reshaped(&self, graph: &Graph, from: &[Dim], to: &[Dim]) -> Option<Self> {
        let quotient = |a: &Dim, b: &Dim| {
            a.div_exact(b).filter(|quotient| *quotient != 0 && is_non_negative(graph, quotient))
        };
        let stride = &self.inner * from[self.axis + 1..].iter().product::<Dim>();
        (0..to.len()).find_map(|axis| {
            let inner = quotient(&stride, &to[axis + 1..].iter().product())?;
            quotient(&to[axis], &(&inner * &self.extent))?;
            Some(Self { axis, extent: self.extent.clone(), inner })
        })
    }

    /// Where the axis lies in each operand of `value`, and `None` in one that is the same all along
    /// it. The whole answer is `None` if a row of the result reads other rows, or the op does not
    /// say.
    pub fn in_operands(&self, graph: &Graph, value: Value) -> Option<Vec<Option<Self>>> {
        let (node, axis) = (&graph[value], self.axis);
        let (rank, shape) = (node.ty.rank(), |operand: usize| graph.shape(node.operands[operand]));
        let varies = |operand| shape(operand).len() == rank && shape(operand)[axis] != 1;
        let same = |has_rows: &dyn Fn(usize) -> bool| {
            let of = |operand| (has_rows(operand) && varies(operand)).then(|| self.clone());
            Some((0..node.operands.len()).map(of).collect())
        };
        let all_unless = |mixes: bool| same(&|_| true).filter(|_| !mixes);
        match &node.op {
            Op::Map(..) | Op::Broadcast(_) => all_unless(false),
            Op::QuantizedMatMul(_) => same(&|operand| operand == 0).filter(|_| axis + 1 < rank),
            Op::Norm(_) | Op::Row(_) | Op::RowScale(_) | Op::QuantizeRows(..) => {
                all_unless(axis + 1 == rank)
            }
            Op::Reduce { axes, .. } => all_unless(axes.contains(&axis)),
            Op::Scan { axis: own, .. } | Op::Sort { axis: own, .. } | Op::Concat { axis: own } => {
                all_unless(axis == *own)
            }
            Op::Fft { .. } => all_unless(axis + 2 >= rank),
            Op::Slice(spans) => all_unless(spans[axis] != Span::whole(&shape(0)[axis])),
            Op::Pad(widths) => all_unless(widths[axis] != (Dim::ZERO, Dim::ZERO)),
            Op::Transpose(permutation) => Some(vec![Some(self.on(permutation[axis]))]),
            Op::Reshape(own) => Some(vec![Some(self.reshaped(graph, own, shape(0))?)]),
            Op::MatMul if axis + 1 == rank => None,
            // The right operand and its zero point are the odd ones.
            Op::MatMul => same(&|operand| operand % 2 == 0 || axis + 2 < rank),
            Op::Conv { window, .. } => {
                let is_pointwise = |at: usize| {
                    shape(1)[at + 1] == 1
                        && window.strides.get(at) == Some(&1)
                        && window.padding[at] == (Dim::ZERO, Dim::ZERO)
                };
                same(&|operand| operand == 0)
                    .filter(|_| axis.checked_sub(1).is_none_or(is_pointwise))
            }
            &Op::Gather { axis: first } => Some(match axis.checked_sub(first) {
                None => vec![Some(self.clone()), None],
                Some(own) if own < shape(1).len() => vec![None, Some(self.on(own))],
                Some(_) => vec![Some(self.on(axis + 1 - shape(1).len())), None],
            }),
            // Attention reads its keys too, which the analysis sees to.
            Op::Attention(_)
            | Op::RangeEnd(_)
            | Op::Append
            | Op::Pool { .. }
            | Op::Scatter { .. }
            | Op::Suppress
            | Op::NonMaxSuppression { .. }
            | Op::RoiAlign(_)
            | Op::Input(..)
            | Op::Constant(_)
            | Op::Iota(_)
            | Op::Extents(_)
            | Op::Bind(_)
            | Op::Control(_)
            | Op::Result(..) => None,
        }
    }
}

/// The axes that number a value's rows.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub(super) struct Grid {
    pub batch: Option<RowAxis>,
    pub position: RowAxis,
}

impl Grid {
    /// Whole axes of `shape`. A batch of 1 is none.
    pub fn of(shape: &[Dim], batch: Option<usize>, position: usize) -> Self {
        let batch = batch.filter(|&axis| shape[axis] != 1).map(|axis| RowAxis::whole(shape, axis));
        Self { batch, position: RowAxis::whole(shape, position) }
    }

    /// One axis that holds a batch of sequences of this length.
    pub fn merged(axis: usize, batch: Dim, length: Dim) -> Self {
        let position = RowAxis { axis, extent: length.clone(), inner: Dim::ONE };
        Self { batch: Some(RowAxis { axis, extent: batch, inner: length }), position }
    }

    /// The batch and the length.
    pub fn extents(&self) -> [Dim; 2] {
        let batch = self.batch.as_ref().map_or(Dim::ONE, |batch| batch.extent.clone());
        [batch, self.position.extent.clone()]
    }

    /// As [`RowAxis::in_operands`]. An operand that the whole batch shares has no batch axis.
    pub fn in_operands(&self, graph: &Graph, value: Value) -> Option<Vec<Option<Self>>> {
        let positions = self.position.in_operands(graph, value)?;
        let batches = match &self.batch {
            Some(batch) => batch.in_operands(graph, value)?,
            None => vec![None; positions.len()],
        };
        let grid = |(batch, position)| match (batch, position) {
            (batch, Some(position)) => Some(Some(Self { batch, position })),
            (None, None) => Some(None),
            (Some(_), None) => None,
        };
        batches.into_iter().zip(positions).map(grid).collect()
    }

    /// `shape`, for `count` packed rows.
    pub fn packed(&self, shape: &[Dim], count: &Dim) -> Shape {
        let mut shape = shape.to_vec();
        for RowAxis { axis, extent, .. } in self.batch.iter().chain([&self.position]) {
            shape[*axis] = shape[*axis].div_exact(extent).expect("it is a factor");
        }
        shape[self.position.axis] = &shape[self.position.axis] * count;
        shape
    }

    /// `op`, which rows pass through, as it gives the `packed` shape.
    pub fn packed_op(&self, op: &Op, packed: Shape) -> Op {
        match op {
            Op::Reshape(_) => Op::Reshape(packed),
            Op::Broadcast(_) => Op::Broadcast(packed),
            Op::Slice(spans) => {
                let resized = |(span, count): (&Span, Dim)| Span { count, ..span.clone() };
                Op::Slice(spans.iter().zip(packed).map(resized).collect())
            }
            op => op.clone(),
        }
    }

    /// `shape` with an axis for each of the grid's, and the order of axes that puts the batch just
    /// before the positions. The last result is the place of the first of the two in that order.
    fn split(&self, shape: &[Dim]) -> (Shape, Vec<usize>, usize) {
        let (mut split, mut found) = (Shape::new(), [None; 2]);
        for (axis, mut rest) in shape.iter().cloned().enumerate() {
            let all = [self.batch.as_ref(), Some(&self.position)].into_iter().enumerate();
            let mut own = Vec::from_iter(all.filter_map(|(at, x)| Some((at, x?))));
            own.retain(|(_, x)| x.axis == axis);
            if let [(_, batch), (_, position)] = own[..]
                && batch.inner.div_exact(&(&position.inner * &position.extent)).is_none()
            {
                own.reverse();
            }
            for (at, RowAxis { extent, inner, .. }) in own {
                split.extend(rest.div_exact(&(extent * inner)).filter(|outer| *outer != 1));
                found[at] = Some(split.len());
                split.push(extent.clone());
                rest = inner.clone();
            }
            split.extend(Some(rest).filter(|rest| *rest != 1));
        }
        let mut order = Vec::from_iter((0..split.len()).filter(|&axis| Some(axis) != found[0]));
        let first = order.iter().position(|&axis| Some(axis) == found[1]).expect("it is there");
        order.splice(first..first, found[0]);
        (split, order, first)
    }

    /// `x` with its rows numbered along one axis, and that axis.
    pub fn flatten(&self, b: &mut Builder, x: Value) -> Result<(Value, usize)> {
        let (split, order, axis) = self.split(&b.shape(x));
        let x = b.reshape(x, &split)?;
        let x = b.transpose(x, &order)?;
        let mut shape = b.shape(x);
        shape.splice(
            axis..=axis + usize::from(self.batch.is_some()),
            [self.extents().iter().product()],
        );
        Ok((b.reshape(x, &shape)?, axis))
    }

    /// A value of `shape` that is `packed` at these `rows`, and zeros elsewhere.
    pub fn spread(
        &self,
        b: &mut Builder,
        packed: Value,
        rows: Value,
        shape: &[Dim],
    ) -> Result<Value> {
        let (split, mut order, axis) = self.split(shape);
        let own = axis..=axis + usize::from(self.batch.is_some());
        let mut flat = Vec::from_iter(order.iter().map(|&axis| split[axis].clone()));
        flat.splice(own.clone(), b.shape(rows));
        let x = b.reshape(packed, &flat)?;
        let x = b.move_axis(x, axis, 0)?;
        let x = b.spread(x, rows, &self.extents().iter().product())?;
        order[..=*own.end()].rotate_left(axis);
        let x = b.reshape(x, &Vec::from_iter(order.iter().map(|&axis| split[axis].clone())))?;
        let x = b.transpose(x, &inverse(&order))?;
        b.reshape(x, shape)
    }
}
