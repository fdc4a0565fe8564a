//! Bufferisation: the memory that each task reads and writes.
//!
//! Views cost nothing, since they only change strides. Where a kernel can't take a value as it
//! lies, a step that copies it comes first.

mod attention;
mod gemm;
mod movement;
mod program;
mod step;
mod whole_rows;

use std::collections::BTreeSet;

use graphc_ir::{Dim, Graph, Op, Recipe, Span, Symbol, Type, Value};
use graphc_passes::layout::{aligned_stride, is_alias};
use graphc_plan::machine::{Argument, Routine, RowFormat};
use graphc_plan::{Place, View, Weight};
use rustc_hash::FxHashMap;

pub(crate) use self::gemm::as_matrices;
pub(crate) use self::step::{BoundCall, BoundGemm, Loops, StepBuilder, Unscheduled};
use crate::buffers::Buffers;
use crate::place::Placement;
use crate::select::{Instruction, Kernels, Task};

pub(crate) fn bufferise(
    graph: &Graph,
    tasks: Vec<Task>,
    Placement { buffers, inputs, outputs, destinations }: Placement,
) -> (Buffers, Vec<Unscheduled>) {
    let mut state = Bufferiser {
        graph,
        buffers,
        views: inputs,
        destinations,
        packed_rows: FxHashMap::default(),
        controls: graph.controls().map(|(value, _)| value).zip(0..).collect(),
        undefined: graph.extents().run_time().clone(),
        steps: Vec::new(),
    };
    for Task { members, domain, kernels, instructions } in tasks {
        let last = members[members.len() - 1];
        let mut step = StepBuilder::over(domain, members);
        match kernels {
            Kernels::Rows { whole } => {
                let owner = step.nodes[0];
                let has_window =
                    instructions.iter().any(|it| matches!(it.routine, Routine::Window { .. }));
                state.bind_program(&mut step, instructions);
                state.bind_results(&mut step, |_| true);
                state.push(owner, step, Loops::Rows { whole, keeps_columns: whole || has_window });
            }
            Kernels::Gemm(kernels) => state.gemm(step, *kernels, instructions),
            Kernels::Attention(kernels) => {
                state.attention(last, step, *kernels, instructions);
            }
            Kernels::Standalone(kind) => state.standalone(last, kind),
        }
    }
    for (&(_, value), output) in graph.outputs().iter().zip(&outputs) {
        let view = state.view(value);
        state.copy(value, &view, output);
    }
    (state.buffers, state.steps)
}

struct Bufferiser<'a> {
    graph: &'a Graph,
    buffers: Buffers,
    /// Where each value that has been computed is.
    views: FxHashMap<Value, View>,
    destinations: FxHashMap<Value, View>,
    /// Activations that several GEMMs share are packed once.
    packed_rows: FxHashMap<(Value, RowFormat), View>,
    /// The position of each loop and branch in the plan's table.
    controls: FxHashMap<Value, usize>,
    /// The run-time symbols that no step has defined so far.
    undefined: BTreeSet<Symbol>,
    steps: Vec<Unscheduled>,
}

impl Bufferiser<'_> {
    fn push(&mut self, owner: Value, parts: StepBuilder, loops: Loops) {
        self.steps.push(Unscheduled { label: self.graph[owner].label.clone(), parts, loops });
    }

    /// Copies between views of the same shape, unless they are the same.
    fn copy(&mut self, owner: Value, from: &View, to: &View) {
        if from == to || from.shape().contains(&Dim::ZERO) {
            return;
        }
        let mut step = StepBuilder::default();
        let places = [(Argument::X, step.read(from)), (Argument::Y, step.write(to))];
        let copy = Instruction::bare(Routine::Copy { size: from.dtype.size() });
        step.call(copy, places.map(|(name, operand)| (name, Place::Operand(operand))), None);
        self.push(owner, step, Loops::Rows { whole: false, keeps_columns: false });
    }

    /// Settles where `value` is to be computed: at its destination, if the producer `accepts` that.
    fn destination(&mut self, value: Value, accepts: impl Fn(&View) -> bool) -> View {
        let view =
            match self.destinations.get(&value).filter(|view| self.exists(view) && accepts(view)) {
                Some(view) => view.clone(),
                None => self.allocate_for(value, accepts),
            };
        self.views.insert(value, view.clone());
        view
    }

    /// Whether the size and place of `view` are known by now.
    fn exists(&self, view: &View) -> bool {
        let of_axes = view.axes.iter().flat_map(|axis| [&axis.extent, &axis.stride]);
        let mut dims = of_axes.chain([&view.offset, &self.buffers.list[view.buffer].bytes]);
        !dims.any(|dim| dim.mentions(&|symbol| self.undefined.contains(symbol)))
    }

    /// New memory for `value`, with aligned rows if it suits them.
    fn allocate_for(&mut self, value: Value, accepts: impl Fn(&View) -> bool) -> View {
        let Type { dtype, shape } = &self.graph[value].ty;
        if let (Some(stride), [rows @ .., width]) = (aligned_stride(self.graph, value), &shape[..])
        {
            let padded = self.buffers.allocate(*dtype, &[rows, &[stride.into()]].concat());
            let view = padded.sliced_along(rows.len(), Span::whole(width));
            if accepts(&view) {
                return view;
            }
        }
        self.buffers.allocate(*dtype, shape)
    }

    /// Where `value` is, once its task has run. A reshape that strides can't express is copied.
    fn view(&mut self, wanted: Value) -> View {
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
                    self.copy(value, &source, &view.with_axes(axes));
                    view
                }
                (None, _) => self.plain_weight(Recipe::of(graph, value)),
            };
            self.views.insert(value, view);
        }
        self.views[&wanted].clone()
    }

    /// As [`view`](Self::view), but from a dense copy unless the consumer `accepts` the original.
    fn view_that(&mut self, value: Value, accepts: impl Fn(&View) -> bool) -> View {
        let view = self.view(value);
        if accepts(&view) {
            return view;
        }
        let dense = self.buffers.allocate(view.dtype, &view.shape());
        self.copy(value, &view, &dense);
        self.views.insert(value, dense.clone());
        dense
    }

    fn plain_weight(&mut self, recipe: Recipe) -> View {
        let Type { dtype, shape } = recipe.ty().clone();
        View::dense(self.buffers.weight(Weight::Plain(recipe)), dtype, &shape)
    }
}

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
