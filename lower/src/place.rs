//! Placement: where values would best be computed.
//!
//! A value that ends up inside an output, a concat or a pad is given that place as its
//! *destination*, so that it is computed there. A destination is a hint: whoever wanted the value
//! there copies it if its producer declined.

use graphc_ir::{DType, Dim, Graph, Op, Span, Symbol, Type, Value};
use graphc_passes::kv_cache::side;
use graphc_passes::matching::Patch;
use graphc_passes::{GemmSelector, inverse};
use graphc_plan::{InPlace, Storage, Update, View};
use rustc_hash::FxHashMap;

use crate::buffers::Buffers;

pub(crate) struct Placement {
    pub buffers: Buffers,
    pub inputs: FxHashMap<Value, View>,
    /// In the graph's order.
    pub outputs: Vec<View>,
    pub destinations: FxHashMap<Value, View>,
}

pub(crate) fn place(graph: &Graph, state: &[(usize, usize)], formats: &GemmSelector) -> Placement {
    let mut placement = Placement {
        buffers: Buffers::new(graph.extents().clone()),
        inputs: FxHashMap::default(),
        outputs: Vec::new(),
        destinations: FxHashMap::default(),
    };
    placement.add_ports(graph, state, formats);
    for value in graph.computed_values().rev() {
        for (operand, destination) in placement.wishes(graph, value) {
            placement.destinations.entry(operand).or_insert(destination);
        }
    }
    placement
}

impl Placement {
    fn add_ports(&mut self, graph: &Graph, state: &[(usize, usize)], formats: &GemmSelector) {
        for (position, &(_, input)) in graph.inputs().iter().enumerate() {
            let ty = &graph[input].ty;
            self.inputs
                .insert(input, self.buffers.add(Storage::Input(position), ty.dtype, &ty.shape));
        }
        for (output, &(_, value)) in graph.outputs().iter().enumerate() {
            let pair = state.iter().find(|&&(_, own)| own == output);
            let view = pair.and_then(|&(input, _)| self.in_place(graph, [input, output], formats));
            let Type { dtype, shape } = &graph[value].ty;
            let view =
                view.unwrap_or_else(|| self.buffers.add(Storage::Output(output), *dtype, shape));
            self.destinations.entry(value).or_insert_with(|| view.clone());
            self.outputs.push(view);
        }
    }

    /// Places an output of the state in the memory of its input, if it can be computed there.
    fn in_place(
        &mut self,
        graph: &Graph,
        [input, output]: [usize; 2],
        formats: &GemmSelector,
    ) -> Option<View> {
        let (old, new) = (graph.inputs()[input].1, graph.outputs()[output].1);
        let (node, storage) = (&graph[new], Storage::Output(output));
        let Type { dtype, mut shape } = node.ty.clone();
        let (update, view) = match node.op {
            Op::Append => {
                let side = side(graph, new).expect("`kv-cache` has seen to that");
                let (_, format) = formats.for_cache(side, graph[node.operands[1]].ty.dtype);
                let entries = shape[2].div_floor(format.tokens as i64) + 1;
                (Update::Paged(format), self.buffers.add(storage, DType::U64, &[entries]))
            }
            Op::Concat { axis } if node.operands[0] == old => {
                let length = shape[axis].clone();
                let capacity = Symbol::from(format!("capacity for {length}"));
                let hint = self.buffers.extents.hint(&length);
                shape[axis] = self.buffers.extents.declare(capacity.clone(), hint);
                let whole = self.buffers.add(storage, dtype, &shape);
                self.inputs
                    .insert(old, whole.sliced_along(axis, Span::whole(&graph.shape(old)[axis])));
                (Update::Grown { axis, capacity }, whole.sliced_along(axis, Span::whole(&length)))
            }
            _ => {
                let scatter = scatter_between(graph, old, new)?;
                let whole = self.buffers.add(storage, dtype, &shape);
                self.inputs.insert(old, whole.clone());
                self.destinations
                    .insert(scatter, View::dense(whole.buffer, dtype, graph.shape(scatter)));
                (Update::Scattered, whole)
            }
        };
        self.buffers.in_place.push(InPlace { input, output, update });
        Some(view)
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

/// The scatter that makes `new` of `old`, but for reshapes, if nothing else reads `old`.
fn scatter_between(graph: &Graph, old: Value, new: Value) -> Option<Value> {
    let unreshaped =
        |x: Value| if let Op::Reshape(_) = graph[x].op { graph[x].operands[0] } else { x };
    let scatter = unreshaped(new);
    let (Op::Scatter { .. }, &[rows, indices, updates]) =
        (&graph[scatter].op, &graph[scatter].operands[..])
    else {
        return None;
    };
    let is_it = unreshaped(rows) == old
        && graph[old].ty == graph[new].ty
        && (rows == old || graph.sole_user(old) == Some(rows))
        && graph.sole_user(rows) == Some(scatter)
        && ![indices, updates].contains(&rows);
    is_it.then_some(scatter)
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
