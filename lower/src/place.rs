//! Placement: where values would best be computed.
//!
//! A value that ends up inside an output, a concat or a pad is given that place as its
//! *destination*, so that it is computed there. A destination is a hint: whoever wanted the value
//! there copies it if its producer declined.

use graphc_ir::{Dim, Graph, Op, Span, Symbol, Value};
use graphc_passes::inverse;
use graphc_passes::matching::Patch;
use graphc_plan::{Append, Storage, View};
use rustc_hash::FxHashMap;

use crate::buffers::Buffers;

pub(crate) struct Placement {
    pub buffers: Buffers,
    pub inputs: FxHashMap<Value, View>,
    /// In the graph's order.
    pub outputs: Vec<View>,
    pub destinations: FxHashMap<Value, View>,
}

pub(crate) fn place(graph: &Graph, state: &[(usize, usize)]) -> Placement {
    let mut placement = Placement {
        buffers: Buffers::new(graph.extents().clone()),
        inputs: FxHashMap::default(),
        outputs: Vec::new(),
        destinations: FxHashMap::default(),
    };
    placement.add_ports(graph, state);
    for value in graph.computed_values().rev() {
        for (operand, destination) in placement.wishes(graph, value) {
            placement.destinations.entry(operand).or_insert(destination);
        }
    }
    placement
}

impl Placement {
    fn add_ports(&mut self, graph: &Graph, state: &[(usize, usize)]) {
        for (position, &(_, input)) in graph.inputs().iter().enumerate() {
            let ty = &graph[input].ty;
            self.inputs
                .insert(input, self.buffers.add(Storage::Input(position), ty.dtype, &ty.shape));
        }
        // Outputs are laid out only after the run if one has a size that only the run can tell.
        let mut dims = graph.outputs().iter().flat_map(|&(_, value)| graph.shape(value));
        let state = if dims.any(|dim| graph.extents().is_run_time(dim)) { &[] } else { state };
        for (output, &(_, value)) in graph.outputs().iter().enumerate() {
            let node = &graph[value];
            let grows = |&&(input, to): &&(usize, usize)| {
                to == output && node.operands.first() == Some(&graph.inputs()[input].1)
            };
            let view = match (&node.op, state.iter().find(grows)) {
                (&Op::Concat { axis }, Some(&(input, _))) => {
                    self.append(graph, input, output, axis)
                }
                _ => self.buffers.add(Storage::Output(output), node.ty.dtype, &node.ty.shape),
            };
            self.destinations.entry(value).or_insert_with(|| view.clone());
            self.outputs.push(view);
        }
    }

    /// Places a KV cache: an output with spare capacity along `axis`, that starts with an input.
    fn append(&mut self, graph: &Graph, input: usize, output: usize, axis: usize) -> View {
        let (old, new) = (graph.inputs()[input].1, graph.outputs()[output].1);
        let mut shape = graph.shape(new).to_vec();
        let length = shape[axis].clone();
        let capacity = Symbol::from(format!("capacity for {length}"));
        let hint = self.buffers.extents.hint(&length);
        shape[axis] = self.buffers.extents.declare(capacity.clone(), hint);
        self.buffers.appends.push(Append { input, output, axis, capacity });

        let whole = self.buffers.add(Storage::Output(output), graph[new].ty.dtype, &shape);
        self.inputs.insert(old, whole.sliced_along(axis, Span::whole(&graph.shape(old)[axis])));
        whole.sliced_along(axis, Span::whole(&length))
    }

    /// Where `value` would like its operands to be computed.
    fn wishes(&mut self, graph: &Graph, value: Value) -> Vec<(Value, View)> {
        let node = &graph[value];
        match &node.op {
            Op::Concat { .. } | Op::Pad(_) => parts(graph, value, &self.settle(graph, value)),
            Op::Map(..)
                if let Some(Patch { base, .. }) = Patch::of(graph, value)
                    && may_overwrite(graph, base) =>
            {
                vec![(base, self.settle(graph, value))]
            }
            Op::Reshape(_) => {
                let x = node.operands[0];
                // A transposed operand would otherwise have to be copied.
                if matches!(graph[x].op, Op::Transpose(_)) {
                    self.settle(graph, value);
                }
                let own = self.destinations.get(&value);
                Vec::from_iter(own.and_then(|own| Some((x, own.reshaped(graph.shape(x))?))))
            }
            Op::Transpose(permutation)
                if permutation.last() == Some(&(permutation.len().max(1) - 1)) =>
            {
                let own = self.destinations.get(&value);
                Vec::from_iter(
                    own.map(|own| (node.operands[0], own.transposed(&inverse(permutation)))),
                )
            }
            _ => Vec::new(),
        }
    }

    /// The destination of `value`, which is new memory if it had none.
    fn settle(&mut self, graph: &Graph, value: Value) -> View {
        let new = || self.buffers.allocate(graph[value].ty.dtype, graph.shape(value));
        self.destinations.entry(value).or_insert_with(new).clone()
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
        op => unreachable!("{} has no parts", op.name()),
    }
}

/// Whether the memory of `value` has one reader, though the parts that are computed in it count.
fn may_overwrite(graph: &Graph, value: Value) -> bool {
    let shares = |x: Value| {
        let op = &graph[x].op;
        op.is_view()
            || matches!(op, Op::Concat { .. } | Op::Pad(_))
            || Patch::of(graph, x).is_some()
    };
    let sharers = graph.ancestors([value], |x| !shares(x));
    sharers.into_iter().all(|x| graph[x].is_constant || graph.sole_user(x).is_some())
}
