//! Where values live.
//!
//! Views cost nothing: they only change strides. And a value that ends up inside an output, a
//! concat or a pad is given that place as its *home*, so that it is computed there. A home is a
//! hint. Whoever wanted the value there copies it if its producer declined.

use graphc_ir::{DType, Dim, Graph, Op, Recipe, Result, Span, Type, Value};
use graphc_passes::inverse;
use graphc_passes::layout::{aligned_stride, is_alias};
use graphc_plan::{Append, Buffer, BufferId, Home, View, Weight};

use crate::Lowering;
use crate::roles::Patch;

/// What an alias makes of the view of its operand, if strides can express it.
pub(crate) fn seen_as(graph: &Graph, alias: Value, view: &View) -> Option<View> {
    match &graph[alias].op {
        Op::Reshape(shape) => view.reshaped(shape),
        Op::Transpose(permutation) => Some(view.transposed(permutation)),
        Op::Broadcast(shape) => Some(view.broadcast(shape)),
        Op::Slice(spans) => Some(view.sliced(spans)),
        &Op::Map(_, dtype) if is_alias(graph, alias) => Some(View { dtype, ..view.clone() }),
        op => unreachable!("{} is no alias", op.name()),
    }
}

/// Each operand of a concat or pad that is copied whole, with its place in the result.
pub(crate) fn parts(graph: &Graph, value: Value, whole: &View) -> Vec<(Value, View)> {
    let node = &graph[value];
    match &node.op {
        &Op::Concat { axis } => {
            let mut start = Dim::ZERO;
            let place = |&part: &Value| {
                let span = Span::new(&start, &graph.shape(part)[axis]);
                start = &start + &span.count;
                (part, whole.sliced_along(axis, span))
            };
            node.operands.iter().map(place).collect()
        }
        Op::Pad(widths) => {
            let inside = widths.iter().zip(graph.shape(node.operands[0]));
            let spans: Vec<_> =
                inside.map(|((before, _), extent)| Span::new(before, extent)).collect();
            vec![(node.operands[0], whole.sliced(&spans))]
        }
        _ => Vec::new(),
    }
}

/// Whether the memory of `value` has one reader, though the parts that are computed in it count.
fn may_overwrite(graph: &Graph, value: Value) -> bool {
    let passes_home =
        |x: Value| graph[x].op.is_view() || matches!(graph[x].op, Op::Concat { .. } | Op::Pad(_));
    let sharers = graph.ancestors([value], |x| !passes_home(x) && Patch::of(graph, x).is_none());
    sharers.into_iter().all(|x| graph[x].is_constant || graph.sole_user(x).is_some())
}

impl Lowering<'_, '_> {
    fn buffer(&mut self, home: Home, dtype: DType, shape: &[Dim]) -> View {
        self.plan
            .buffers
            .push(Buffer { home, bytes: shape.iter().product::<Dim>() * dtype.size() });
        View::dense(self.plan.buffers.len() - 1, dtype, shape)
    }

    /// A dense tensor in the arena.
    pub(crate) fn allocate(&mut self, dtype: DType, shape: &[Dim]) -> View {
        self.buffer(Home::Arena(0), dtype, shape)
    }

    pub(crate) fn weight(&mut self, weight: Weight) -> BufferId {
        *self.weights.entry(weight).or_insert_with_key(|weight| {
            self.plan
                .buffers
                .push(Buffer { bytes: weight.bytes().into(), home: Home::Weight(weight.clone()) });
            self.plan.buffers.len() - 1
        })
    }

    /// Makes the buffers of the inputs and outputs, and returns the outputs' views.
    pub(crate) fn place_ports(&mut self, carried: &[(usize, usize)]) -> Vec<View> {
        let graph = self.graph;
        for (position, &(_, input)) in graph.inputs().iter().enumerate() {
            let view =
                self.buffer(Home::Input(position), graph[input].ty.dtype, graph.shape(input));
            self.views.insert(input, view);
        }
        let place = |(output, &(_, value)): (usize, &(String, Value))| {
            let node = &graph[value];
            let grows = |&&(input, to): &&(usize, usize)| {
                to == output && node.operands.first() == Some(&graph.inputs()[input].1)
            };
            match (&node.op, carried.iter().find(grows)) {
                (&Op::Concat { axis }, Some(&(input, _))) => self.append(input, output, axis),
                _ => self.buffer(Home::Output(output), node.ty.dtype, &node.ty.shape),
            }
        };
        graph.outputs().iter().enumerate().map(place).collect()
    }

    /// Places an output that has spare capacity along `axis`, and the input that it starts with.
    fn append(&mut self, input: usize, output: usize, axis: usize) -> View {
        let (old, new) = (self.graph.inputs()[input].1, self.graph.outputs()[output].1);
        let mut shape = self.graph.shape(new).to_vec();
        let length = shape[axis].clone();
        let capacity = graphc_ir::Symbol::from(format!("room for {length}"));
        let typical = self.plan.extents.typical(&length);
        shape[axis] = self.plan.extents.declare(capacity.clone(), typical);
        self.plan.appends.push(Append { input, output, axis, capacity });

        let room = self.buffer(Home::Output(output), self.graph[new].ty.dtype, &shape);
        self.views.insert(old, room.sliced_along(axis, Span::whole(&self.graph.shape(old)[axis])));
        room.sliced_along(axis, Span::whole(&length))
    }

    /// Passes homes from the outputs back towards the inputs.
    pub(crate) fn choose_homes(&mut self, outputs: &[View]) {
        let graph = self.graph;
        for (&(_, value), view) in graph.outputs().iter().zip(outputs) {
            self.homes.entry(value).or_insert_with(|| view.clone());
        }
        for value in graph.values().rev().filter(|&value| !graph[value].is_constant) {
            let node = &graph[value];
            let wishes = match &node.op {
                Op::Concat { .. } | Op::Pad(_) => parts(graph, value, &self.home(value)),
                Op::Map(..)
                    if let Some(Patch { base, .. }) = Patch::of(graph, value)
                        && may_overwrite(graph, base) =>
                {
                    vec![(base, self.home(value))]
                }
                Op::Reshape(_) => {
                    let x = node.operands[0];
                    // A transposed operand would otherwise have to be copied.
                    if matches!(graph[x].op, Op::Transpose(_)) {
                        self.home(value);
                    }
                    let home =
                        self.homes.get(&value).and_then(|home| home.reshaped(graph.shape(x)));
                    Vec::from_iter(home.map(|home| (x, home)))
                }
                Op::Transpose(permutation)
                    if permutation.last() == Some(&(permutation.len().max(1) - 1)) =>
                {
                    let home = self.homes.get(&value);
                    let home = home.map(|home| home.transposed(&inverse(permutation)));
                    Vec::from_iter(home.map(|home| (node.operands[0], home)))
                }
                _ => Vec::new(),
            };
            for (operand, home) in wishes {
                self.homes.entry(operand).or_insert(home);
            }
        }
    }

    /// The home of `value`, which is new memory if it had none.
    fn home(&mut self, value: Value) -> View {
        if !self.homes.contains_key(&value) {
            let view = self.allocate(self.graph[value].ty.dtype, self.graph.shape(value));
            self.homes.insert(value, view);
        }
        self.homes[&value].clone()
    }

    /// Settles where `value` is to be computed: at its home, if the producer `accepts` that.
    pub(crate) fn destination(&mut self, value: Value, accepts: impl Fn(&View) -> bool) -> View {
        let view = match self.homes.get(&value).filter(|home| accepts(home)) {
            Some(home) => home.clone(),
            None => self.allocate_for(value, accepts),
        };
        self.views.insert(value, view.clone());
        view
    }

    /// New memory for `value`, with aligned rows if it suits them.
    fn allocate_for(&mut self, value: Value, accepts: impl Fn(&View) -> bool) -> View {
        let Type { dtype, shape } = &self.graph[value].ty;
        if let (Some(stride), [rows @ .., width]) = (aligned_stride(self.graph, value), &shape[..])
        {
            let padded = [rows, &[stride.into()]].concat();
            let view = self.allocate(*dtype, &padded).sliced_along(rows.len(), Span::whole(width));
            if accepts(&view) {
                return view;
            }
        }
        self.allocate(*dtype, shape)
    }

    /// Where `value` is, once its group has run. A reshape that strides can't express is copied.
    pub(crate) fn view(&mut self, wanted: Value) -> Result<View> {
        let graph = self.graph;
        // Rearranging a constant once beats reading it with strides in every run.
        let is_baked = |value: Value| {
            graph[value].is_constant
                && (!is_alias(graph, value) || matches!(graph[value].op, Op::Transpose(_)))
        };
        for value in graph.ancestors([wanted], |x| self.views.contains_key(&x) || is_baked(x)) {
            let node = &graph[value];
            if self.views.contains_key(&value) {
                continue;
            }
            let source = (!is_baked(value)).then(|| self.views[&node.operands[0]].clone());
            let view = match (source.as_ref().and_then(|view| seen_as(graph, value, view)), source)
            {
                (Some(view), _) => view,
                (None, Some(source)) if !node.is_constant => {
                    let view = self.destination(value, View::is_dense);
                    let axes = View::dense(view.buffer, view.dtype, &source.shape()).axes;
                    self.copy(value, &source, &view.with_axes(axes))?;
                    view
                }
                (None, _) => {
                    let buffer = self.weight(Weight::Plain(Recipe::of(graph, value)));
                    View::dense(buffer, node.ty.dtype, &node.ty.shape)
                }
            };
            self.views.insert(value, view);
        }
        Ok(self.views[&wanted].clone())
    }

    /// As [`view`](Self::view), but from a dense copy unless the consumer `accepts` the original.
    pub(crate) fn view_that(
        &mut self,
        value: Value,
        accepts: impl Fn(&View) -> bool,
    ) -> Result<View> {
        let view = self.view(value)?;
        if accepts(&view) {
            return Ok(view);
        }
        let dense = self.allocate(view.dtype, &view.shape());
        self.copy(value, &view, &dense)?;
        self.views.insert(value, dense.clone());
        Ok(dense)
    }
}

/// Whether the elements of each row lie side by side.
pub(crate) fn has_adjacent_columns(view: &View) -> bool {
    view.axes.last().is_none_or(|axis| axis.is_adjacent())
}
