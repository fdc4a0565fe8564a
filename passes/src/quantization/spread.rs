//! Following a scale or a zero point while the tensor that it belongs to changes shape.

use graphc_ir::{Builder, Dim, Graph, Op, Result, Shape, Span, Value};

/// Adjacent positions along which a parameter either varies or is repeated.
#[derive(Clone, PartialEq)]
struct Run {
    extent: Dim,
    varies: bool,
}

/// A value, seen as repeated to fill a shape.
///
/// Each axis is a product of runs, so that a scale for each group of 32 survives the reshape of
/// `[groups, 32]` to one axis. A slice may end such an axis within its last group.
#[derive(Clone)]
pub(super) struct Spread {
    /// The elements along the runs that vary, in row-major order and in any shape.
    pub value: Value,
    axes: Vec<Vec<Run>>,
}

impl Spread {
    /// `value` as an operand that broadcasts to `shape`.
    pub fn new(graph: &Graph, value: Value, shape: &[Dim]) -> Self {
        let runs =
            |extent: &Dim| (*extent != 1).then(|| Run { extent: extent.clone(), varies: true });
        let axes = graph.shape(value).iter().map(|extent| Vec::from_iter(runs(extent))).collect();
        Self { value, axes }.broadcast(shape)
    }

    pub fn broadcast(mut self, shape: &[Dim]) -> Self {
        self.axes.resize(shape.len(), Vec::new());
        for (runs, extent) in self.axes.iter_mut().zip(shape) {
            if runs.is_empty() && *extent != 1 {
                runs.push(Run { extent: extent.clone(), varies: false });
            }
        }
        self
    }

    pub fn varies_along(&self, axis: usize) -> bool {
        self.axes[axis].iter().any(|run| run.varies)
    }

    pub fn varies_outside(&self, axis: usize) -> bool {
        (0..self.axes.len()).any(|other| other != axis && self.varies_along(other))
    }

    pub fn is_scalar(&self) -> bool {
        self.axes.iter().flatten().all(|run| !run.varies)
    }

    /// Whether it can be an operand that broadcasts.
    pub fn is_plain(&self) -> bool {
        self.axes.iter().all(|runs| runs.len() <= 1)
    }

    /// For a matrix of `k` rows, how many adjacent ones share one row of values.
    pub fn row_group(&self, k: usize) -> Option<usize> {
        let [rows, columns] = &self.axes[..] else { return None };
        match &rows[..] {
            _ if columns.len() > 1 => None,
            [] | [Run { varies: false, .. }] => Some(k),
            [Run { varies: true, .. }] => Some(1),
            [Run { varies: true, .. }, Run { extent, varies: false }] => extent.as_usize(),
            _ => None,
        }
    }

    /// The number of distinct positions along each axis.
    pub fn compact_shape(&self) -> Shape {
        let extent =
            |runs: &Vec<Run>| runs.iter().filter(|run| run.varies).map(|run| &run.extent).product();
        self.axes.iter().map(extent).collect()
    }

    /// The value in its compact shape, or of rank 0 if it is a scalar.
    pub fn build(&self, builder: &mut Builder) -> Result<Value> {
        builder.reshape(
            self.value,
            &if self.is_scalar() { Shape::new() } else { self.compact_shape() },
        )
    }

    /// The same, for a tensor that is reshaped. It fails if an axis would end within a run at no
    /// divisor of it.
    pub fn reshaped(&self, shape: &[Dim]) -> Option<Self> {
        if self.is_scalar() {
            return Some(Self { value: self.value, axes: Vec::new() }.broadcast(shape));
        }
        let mut pending = Vec::<Run>::new();
        for run in self.axes.iter().flatten().rev() {
            match pending.last_mut() {
                Some(last) if last.varies == run.varies => last.extent = &last.extent * &run.extent,
                _ => pending.push(run.clone()),
            }
        }
        let mut take = |extent: &Dim| {
            let (mut needed, mut runs) = (extent.clone(), Vec::new());
            while needed != 1 {
                let mut run = pending.pop()?;
                if needed.div_exact(&run.extent).is_none() {
                    pending.push(Run { extent: run.extent.div_exact(&needed)?, ..run });
                    run.extent = needed.clone();
                }
                needed = needed.div_exact(&run.extent)?;
                runs.push(run);
            }
            Some(runs)
        };
        let axes = shape.iter().map(&mut take).collect::<Option<_>>()?;
        pending.is_empty().then_some(Self { value: self.value, axes })
    }

    /// The same, after the tensor goes through `op`, whose operands after the first are `rest`
    /// and whose result has `shape`. It fails for an op that cuts across the runs or mixes values.
    pub fn moved(
        &self,
        builder: &mut Builder,
        op: &Op,
        rest: &[Value],
        shape: &[Dim],
    ) -> Result<Option<Self>> {
        if self.is_scalar() || matches!(op, Op::Reshape(_)) {
            return Ok(self.reshaped(shape));
        }
        if let (false, Op::Slice(spans)) = (self.is_plain(), op) {
            return self.sliced_in_groups(builder, spans);
        }
        if !self.is_plain() && !matches!(op, Op::Transpose(_)) {
            return Ok(None);
        }
        let (compact, extents) = (self.build(builder)?, self.compact_shape());
        let value = match op {
            Op::Transpose(permutation) => {
                let axes = permutation.iter().map(|&axis| self.axes[axis].clone()).collect();
                let varying = permutation.iter().filter(|&&axis| self.varies_along(axis));
                let keeps_order = varying.is_sorted();
                let value = if keeps_order {
                    self.value
                } else {
                    builder.transpose(compact, permutation)?
                };
                return Ok(Some(Self { value, axes }));
            }
            Op::Slice(spans) => {
                let own = |(span, extent): (&Span, &Dim)| {
                    if *extent == 1 { Span::whole(extent) } else { span.clone() }
                };
                builder.slice(compact, spans.iter().zip(&extents).map(own).collect())?
            }
            &Op::Gather { axis } if self.varies_along(axis) => {
                builder.add(op.clone(), &[compact, rest[0]])?
            }
            &Op::Gather { axis } => {
                let ones = vec![Dim::ONE; builder.rank(rest[0])];
                builder
                    .reshape(compact, &[&extents[..axis], &ones, &extents[axis + 1..]].concat())?
            }
            Op::Pad(widths) => {
                let is_untouched = |((before, after), extent): (&(Dim, Dim), &Dim)| {
                    *extent == 1 || (*before == 0 && *after == 0)
                };
                if !widths.iter().zip(&extents).all(is_untouched) {
                    return Ok(None);
                }
                compact
            }
            _ => return Ok(None),
        };
        Ok(Some(Self::new(builder.graph(), value, shape)))
    }

    /// The same after a slice, which must keep a part of every group along an axis that has groups.
    fn sliced_in_groups(&self, builder: &mut Builder, spans: &[Span]) -> Result<Option<Self>> {
        let (mut own, mut axes) = (Vec::new(), Vec::new());
        for (span, runs) in spans.iter().zip(&self.axes) {
            let keeps_groups = |groups: &Dim, size: &Dim| {
                let kept = size.as_constant().map(|size| span.count.div_ceil(size));
                span.start == 0 && span.step == 1 && kept.as_ref() == Some(groups)
            };
            let cut =
                |varies| (span.count != 1).then(|| Run { extent: span.count.clone(), varies });
            let (span, runs) = match &runs[..] {
                [] | [Run { varies: false, .. }] => (Span::new(0, 1), Vec::from_iter(cut(false))),
                [Run { varies: true, .. }] => (span.clone(), Vec::from_iter(cut(true))),
                [Run { extent: groups, varies: true }, Run { extent: size, varies: false }]
                    if keeps_groups(groups, size) =>
                {
                    (Span::whole(groups), runs.clone())
                }
                _ => return Ok(None),
            };
            own.push(span);
            axes.push(runs);
        }
        let compact = self.build(builder)?;
        Ok(Some(Self { value: builder.slice(compact, own)?, axes }))
    }
}
