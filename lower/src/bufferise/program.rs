//! The operands of a program.

use graphc_heuristics::tuning::rows::{LEAST_CALLED_COLUMNS, PLANAR_READ};
use graphc_ir::{Dim, Op, Recipe, Value, Window};
use graphc_plan::machine::Argument;
use graphc_plan::{Axis, Indexed, Place, View};

use super::{Bufferiser, StepBuilder};
use crate::select::{Instruction, Load};

impl Bufferiser<'_> {
    /// Adds `instructions`, and operands for what they take from outside the step.
    pub(super) fn bind_program(&mut self, step: &mut StepBuilder, instructions: Vec<Instruction>) {
        let read: Vec<_> = instructions.iter().flat_map(Instruction::values_read).collect();
        for mut instruction in instructions {
            match instruction.load.take() {
                None => step.call(instruction, [], None),
                Some(load) => self.bind_load(step, instruction, load),
            }
        }
        read.into_iter().for_each(|value| self.bind(step, value));
    }

    /// Adds the operand that holds `value`, unless there is one or the step computes it.
    pub(super) fn bind(&mut self, step: &mut StepBuilder, value: Value) {
        if !step.nodes.contains(&value) && !step.bound.contains_key(&value) {
            let operand = step.read(&self.view(value).broadcast(&step.domain));
            step.bound.insert(value, operand);
        }
    }

    /// Adds operands for the nodes that are needed outside the step. Each goes to its destination
    /// if the nest `accepts` that.
    pub(super) fn bind_results(&mut self, step: &mut StepBuilder, accepts: impl Fn(&View) -> bool) {
        let graph = self.graph;
        for value in step.nodes.clone() {
            if graph.is_output(value) || graph.users(value).any(|user| !step.nodes.contains(&user))
            {
                let view = self.destination(value, &accepts);
                let operand = step.write(&view.broadcast(&step.domain));
                step.bound.insert(value, operand);
                step.results.push((value, view));
            }
        }
    }

    fn bind_load(&mut self, step: &mut StepBuilder, instruction: Instruction, load: Load) {
        match load {
            Load::Gather { table, indices, axis } => {
                let (mut table, mut indices) =
                    (self.table(table, indices, axis), self.view(indices));
                let repeated = |axes: &[Axis]| {
                    axes.iter().map(|axis| Axis::new(&axis.extent, 0)).collect::<Vec<_>>()
                };
                let (before, after) =
                    (repeated(&table.axes[..axis]), repeated(&table.axes[axis + 1..]));
                let indexed_axis =
                    table.axes.splice(axis..=axis, repeated(&indices.axes)).collect();
                indices.axes = [before, indices.axes, after].concat();
                let operand = step.read_window(&table, indexed_axis);
                let indexed = Indexed { operand, indices: step.read(&indices) };
                step.call(instruction, [(Argument::X, Place::Operand(operand))], Some(indexed));
            }
            Load::Window { x, kernel, window, weights } => {
                let x = self.view_that(x, View::has_adjacent_columns);
                let (positions, taps) = slide(&x, &kernel, &window, &step.domain);
                let x = step.read_window(&positions, taps);
                let weights = weights.map(|weights| {
                    let mut table = self.taps_by_channels(weights);
                    let taps = vec![table.axes.remove(0)];
                    (
                        Argument::Weight,
                        Place::Table(step.read_window(&table.broadcast(&step.domain), taps)),
                    )
                });
                let pixels = [(Argument::X, Place::Operand(x)), (Argument::Taps, Place::Taps(x))];
                step.call(instruction, pixels.into_iter().chain(weights), None);
            }
            Load::Table(recipe) => {
                let entries = self.plain_weight(recipe);
                let first = entries.with_axes(Vec::new()).broadcast(&step.domain);
                let table = step.read_window(&first, entries.axes);
                step.call(instruction, [(Argument::Table, Place::Table(table))], None);
            }
        }
    }

    /// A gather's table. Rows that lie in planes are brought together first, if many are read.
    fn table(&mut self, table: Value, indices: Value, axis: usize) -> View {
        let (shape, hint) = (self.graph.shape(table), |dim| self.graph.extents().size_hint(dim));
        let (count, width) = (self.graph[indices].ty.elements(), &shape[shape.len() - 1]);
        let reads_rows = axis + 1 < shape.len()
            && hint(width) >= LEAST_CALLED_COLUMNS as usize
            && hint(&count) >= hint(&shape[axis]) / PLANAR_READ;
        self.view_that(table, |view| {
            let is_planar = view.axes[axis].stride == 1 && view.axes[shape.len() - 1].stride != 0;
            !(reads_rows && is_planar)
        })
    }

    /// A depthwise conv's weights `[C, kernel.., 1]` as a dense `[taps, C]`.
    fn taps_by_channels(&mut self, w: Value) -> View {
        let shape = self.graph.shape(w);
        let flat = [shape[0].clone(), shape[1..].iter().product()];
        let turned = [flat[1].clone(), flat[0].clone()];
        if self.graph[w].is_constant {
            let matrix = Recipe::of(self.graph, w).then(Op::Reshape(flat.to_vec()), &flat);
            return self.plain_weight(matrix.then(Op::Transpose(vec![1, 0]), &turned));
        }
        let source = self.view_that(w, View::is_dense);
        let source = source.with_axes(View::dense(source.buffer, source.dtype, &flat).axes);
        let table = self.buffers.allocate(source.dtype, &turned);
        self.copy(w, &source.transposed(&[1, 0]), &table);
        table
    }
}

/// The axes of a window's positions and of its taps, over `x [N, spatial.., C]`.
pub(super) fn slide(
    x: &View,
    kernel: &[Dim],
    window: &Window,
    result: &[Dim],
) -> (View, Vec<Axis>) {
    let (mut positions, mut taps) = (x.clone(), Vec::new());
    for (axis, extent) in kernel.iter().enumerate() {
        let stride = &x.axes[axis + 1].stride;
        positions.axes[axis + 1] = Axis::new(&result[axis + 1], stride * window.strides[axis]);
        taps.push(Axis::new(extent, stride * window.dilations[axis]));
    }
    (positions, taps)
}
