//! What a chain of reshapes, transposes and broadcasts does, however it is spelled.

use graphc_ir::{Builder, Dim, Graph, Op, Result, Shape, Value};
use itertools::Itertools;

use super::{chain, inverse, permuted};
use crate::matching::is_non_negative;

/// A factor of an axis, whose extent is not 1.
#[derive(Clone)]
struct SubAxis {
    extent: Dim,
    /// Its position among the source's sub-axes, outermost first. A repetition has none.
    place: Option<usize>,
}

/// The elements of a source, whose axes are split into sub-axes that are regrouped into axes.
#[derive(Clone)]
pub(crate) struct Arrangement {
    source: Value,
    /// Each axis's sub-axes, outermost first.
    axes: Vec<Vec<SubAxis>>,
}

impl Arrangement {
    /// `value` as an arrangement of the earliest value nearby that it is one of.
    pub(crate) fn of(graph: &Graph, value: Value) -> Self {
        const LONGEST_CHAIN: usize = 12;
        let accepts = |op: &Op| op.is_view() && !matches!(op, Op::Slice(_));
        let views = chain(graph, value, LONGEST_CHAIN, accepts);
        if views.is_empty() { Self::whole(graph, value) } else { Self::through(graph, &views) }
    }

    /// The last of `views`, each of which is a view of the one before.
    pub(super) fn through(graph: &Graph, views: &[Value]) -> Self {
        let first = Self::whole(graph, graph[views[0]].operands[0]);
        views.iter().fold(first, |so_far, &view| {
            so_far.followed_by(graph, &graph[view].op).unwrap_or_else(|| Self::whole(graph, view))
        })
    }

    fn whole(graph: &Graph, source: Value) -> Self {
        let mut places = 0..;
        let mut parts = |extent: &Dim| {
            let part = || SubAxis { extent: extent.clone(), place: places.next() };
            Vec::from_iter((*extent != 1).then(part))
        };
        Self { source, axes: graph.shape(source).iter().map(&mut parts).collect() }
    }

    fn followed_by(mut self, graph: &Graph, op: &Op) -> Option<Self> {
        match op {
            Op::Transpose(permutation) => self.axes = permuted(&self.axes, permutation),
            Op::Reshape(shape) => self.axes = regrouped(graph, self.axes.concat(), shape)?,
            Op::Broadcast(shape) => {
                self.axes.resize(shape.len(), Vec::new());
                for (parts, extent) in self.axes.iter_mut().zip(shape) {
                    if parts.is_empty() && *extent != 1 {
                        parts.push(SubAxis { extent: extent.clone(), place: None });
                    }
                }
            }
            _ => return None,
        }
        Some(self)
    }

    pub(crate) fn source(&self) -> Value {
        self.source
    }

    /// The same arrangement of another value with the source's shape.
    pub(crate) fn with_source(self, source: Value) -> Self {
        Self { source, ..self }
    }

    /// The source as `[outer, down, across, within]`, if the last axis is made of `down` and
    /// `within`, and both `down` and `across` are more than nothing.
    pub(crate) fn last_axis_down_columns(&self) -> Option<[Dim; 4]> {
        let mut parts = Vec::new();
        for (axis, own) in self.axes.iter().enumerate() {
            for part in own {
                parts.push((part.place?, axis + 1 == self.axes.len(), &part.extent));
            }
        }
        let mut rest = parts.into_iter().sorted_by_key(|&(place, ..)| place).peekable();
        let extents = [false, true, false, true].map(|wanted| {
            let run = rest.peeking_take_while(|&(_, is_last, _)| is_last == wanted);
            run.map(|(.., extent)| extent).product::<Dim>()
        });
        (rest.next().is_none() && extents[1] != 1 && extents[2] != 1).then_some(extents)
    }

    /// An arrangement in the source's order, and the transposition that makes this one of it, if
    /// there are such and that transposition moves the last axis.
    pub(crate) fn untransposed(&self) -> Option<(Self, Vec<usize>)> {
        let place = |&axis: &usize| self.axes[axis].iter().find_map(|part| part.place);
        let mut order = (0..self.axes.len()).collect_vec();
        let mut placed =
            order.clone().into_iter().filter(|axis| place(axis).is_some()).sorted_by_key(place);
        for axis in order.iter_mut().filter(|axis| place(axis).is_some()) {
            *axis = placed.next()?;
        }
        let in_order = Self { source: self.source, axes: permuted(&self.axes, &order) };
        let moves_last = order.last().is_some_and(|&last| last + 1 != order.len());
        (moves_last && in_order.is_in_order()).then(|| (in_order, inverse(&order)))
    }

    /// Whether a reshape and then a transposition are enough.
    pub(super) fn is_transposition(&self) -> bool {
        self.is_in_order() || self.axes.iter().all(|parts| parts.len() <= 1)
    }

    fn is_in_order(&self) -> bool {
        self.axes.iter().flatten().filter_map(|part| part.place).is_sorted()
    }

    /// How many times in a row each element comes along `axis`.
    pub(crate) fn repeats(&self, axis: usize) -> usize {
        let innermost = self.axes[axis].last().filter(|part| part.place.is_none());
        innermost.and_then(|part| part.extent.as_usize()).unwrap_or(1)
    }

    /// Keeps one of each run that [`repeats`](Self::repeats) counts.
    pub(crate) fn drop_repeats(&mut self, axis: usize) {
        if self.repeats(axis) > 1 {
            self.axes[axis].pop();
        }
    }

    /// Spells it as at most a reshape, a transposition, a broadcast and a reshape.
    pub(crate) fn build(&self, builder: &mut Builder) -> Result<Value> {
        let extent_of = |parts: &Vec<SubAxis>| parts.iter().map(|part| &part.extent).product();
        let shape: Shape = self.axes.iter().map(extent_of).collect();
        if self.is_in_order() && self.axes.iter().flatten().all(|part| part.place.is_some()) {
            return builder.reshape(self.source, &shape);
        }
        // One axis for each sub-axis, and the result's axes of extent 1 too.
        let unit = [SubAxis { extent: Dim::ONE, place: None }];
        let parts = self.axes.iter().flat_map(|own| if own.is_empty() { &unit } else { &own[..] });
        let parts = parts.collect_vec();
        let full: Shape = parts.iter().map(|part| part.extent.clone()).collect();
        let unrepeated = |part: &&SubAxis| part.place.map_or(Dim::ONE, |_| part.extent.clone());
        let small: Shape = parts.iter().map(unrepeated).collect();

        let order = source_order(&parts, builder.graph().shape(self.source));
        let mut x = builder.reshape(self.source, &permuted(&small, &order))?;
        x = builder.transpose(x, &inverse(&order))?;
        if small != full {
            x = builder.add(Op::Broadcast(full), &[x])?;
        }
        builder.reshape(x, &shape)
    }
}

/// The positions of `parts` in the source's order. Those that are not from the source stand in
/// for its axes of extent 1 where that saves a reshape, and otherwise stay where they are.
fn source_order(parts: &[&SubAxis], source: &[Dim]) -> Vec<usize> {
    let (mut placed, loose): (Vec<_>, Vec<_>) =
        (0..parts.len()).partition(|&position| parts[position].place.is_some());
    placed.sort_by_key(|&position| parts[position].place);
    let units = source.iter().positions(|extent| *extent == 1).collect_vec();
    let fits = source.len() == parts.len() && units.len() == loose.len();
    for (&slot, &position) in if fits { &units } else { &loose }.iter().zip(&loose) {
        placed.insert(slot, position);
    }
    placed
}

/// Deals `parts` out to the axes of `shape`, unless an axis would end in the middle of one.
fn regrouped(graph: &Graph, parts: Vec<SubAxis>, shape: &[Dim]) -> Option<Vec<Vec<SubAxis>>> {
    let quotient = |a: &Dim, b: &Dim| {
        a.div_exact(b).filter(|quotient| *quotient != 0 && is_non_negative(graph, quotient))
    };
    let mut rest = coalesced(parts);
    let mut axes = vec![Vec::<SubAxis>::new(); shape.len()];
    for (axis, extent) in shape.iter().enumerate().rev() {
        let mut wanted = extent.clone();
        while wanted != 1 {
            let mut part = rest.pop()?;
            if part.extent == wanted {
                wanted = Dim::ONE;
            } else if let Some(more) = quotient(&wanted, &part.extent) {
                wanted = more;
            } else {
                let outer = SubAxis { extent: quotient(&part.extent, &wanted)?, ..part };
                part.extent = std::mem::replace(&mut wanted, Dim::ONE);
                if let Some(split) = outer.place {
                    let all = rest.iter_mut().chain(axes.iter_mut().flatten()).chain([&mut part]);
                    let places = all.filter_map(|part| part.place.as_mut());
                    places.filter(|place| **place >= split).for_each(|place| *place += 1);
                }
                rest.push(outer);
            }
            axes[axis].insert(0, part);
        }
    }
    let is_settled = |part: &SubAxis| is_non_negative(graph, &part.extent);
    (rest.is_empty() && axes.iter().flatten().all(is_settled)).then_some(axes)
}

/// Joins neighbours that are neighbours in the source too, or that are both repetitions.
fn coalesced(parts: Vec<SubAxis>) -> Vec<SubAxis> {
    let join = |outer: SubAxis, inner: SubAxis| {
        if outer.place.map(|place| place + 1) == inner.place {
            Ok(SubAxis { extent: outer.extent * inner.extent, place: inner.place })
        } else {
            Err((outer, inner))
        }
    };
    let mut parts = parts.into_iter().coalesce(join).collect_vec();
    let places = parts.iter_mut().filter_map(|part| part.place.as_mut());
    places.sorted().enumerate().for_each(|(renumbered, place)| *place = renumbered);
    parts
}
