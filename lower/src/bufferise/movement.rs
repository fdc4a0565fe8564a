//! The nodes that fuse with nothing. Most are a few copies.

use graphc_ir::{Dim, Op, Reduction, Span, Value};
use graphc_plan::machine::{Argument, Routine};
use graphc_plan::{Axis, HostWork, InPlace, Indexed, Place, Storage, Update, View};

use super::{Bufferiser, Loops, StepBuilder};
use crate::fuse::Standalone;
use crate::place::parts;
use crate::select::Instruction;

impl Bufferiser<'_> {
    pub(super) fn standalone(&mut self, value: Value, kind: Standalone) {
        let first_step = self.steps.len();
        match kind {
            Standalone::Concat => _ = self.join(value),
            // Its pages are no view, and so it has no result to show.
            Standalone::Append => return self.append(value),
            Standalone::Pad => self.pad(value),
            Standalone::Scatter { combine } => self.scatter(value, combine),
            Standalone::TopK { descending } => self.top_k(value, descending),
            Standalone::Fft { inverse } => self.fft(value, inverse),
            Standalone::NonMaxSuppression { centered } => self.non_max_suppression(value, centered),
            Standalone::RoiAlign(attributes) => self.roi_align(value, attributes),
            Standalone::DoubleMatMul => self.double_matmul(value),
            Standalone::Integers => {
                let vector = self.destination(value, |_| true);
                let Op::Extents(dims) = &self.graph[value].op else {
                    self.iota(value, Dim::ZERO, &vector);
                    return self.complete(value, first_step);
                };
                for (index, dim) in dims.iter().enumerate() {
                    self.iota(value, dim.clone(), &vector.sliced_along(0, Span::new(index, 1)));
                }
            }
            Standalone::Host => self.host(value),
        }
        self.complete(value, first_step);
    }

    /// Credits `value` to the last of its steps, if it took any.
    fn complete(&mut self, value: Value, first_step: usize) {
        if let Some(last) = self.steps[first_step..].last_mut() {
            last.parts.nodes.push(value);
            last.parts.results.push((value, self.views[&value].clone()));
        }
    }

    fn join(&mut self, value: Value) -> View {
        let whole = self.destination(value, |_| true);
        for (part, place) in parts(self.graph, value, &whole) {
            let view = self.view(part);
            self.copy(value, &view, &place);
        }
        whole
    }

    fn pad(&mut self, value: Value) {
        let node = &self.graph[value];
        let Op::Pad(widths) = &node.op else { unreachable!("it is a pad") };
        let (fill, mut rest) = (self.view(node.operands[1]), self.join(value));
        for (axis, (before, after)) in widths.iter().enumerate() {
            let inside = &self.graph.shape(node.operands[0])[axis];
            for span in [Span::new(0, before), Span::new(before + inside, after)] {
                let border = rest.sliced_along(axis, span);
                self.copy(value, &fill.broadcast(&border.shape()), &border);
            }
            rest = rest.sliced_along(axis, Span::new(before, inside));
        }
    }

    fn scatter(&mut self, value: Value, combine: Option<Reduction>) {
        let node = &self.graph[value];
        let (x, indices) = (self.view(node.operands[0]), self.view(node.operands[1]));
        let result = self.destination(value, View::is_dense);
        let own = self.buffers.list[result.buffer].storage;
        let in_state = self.buffers.in_place.iter().find(|it| own == Storage::Output(it.output));
        if let Some(&InPlace { output, update: Update::Scattered, .. }) = in_state {
            let mut step = StepBuilder::default();
            step.read(&self.view_that(node.operands[1], View::is_dense));
            step.write(&result);
            self.push(value, step, Loops::Host(HostWork::Journal(output)));
        } else {
            self.copy(value, &x, &result);
        }
        let width: Dim = node.ty.shape[1..].iter().product();
        let flat = |view: &View| view.reshaped(&[view.axes[0].extent.clone(), width.clone()]);
        let updates = self.view_that(node.operands[2], |view| {
            flat(view).is_some_and(|rows| rows.has_adjacent_columns())
        });
        let (Some(updates), Some(mut target)) = (flat(&updates), flat(&result)) else {
            unreachable!("dense views take any shape")
        };

        let mut step = StepBuilder::default();
        let rows = std::mem::replace(&mut target.axes[0], Axis::new(&updates.axes[0].extent, 0));
        let indices = indices.with_axes(vec![indices.axes[0].clone(), Axis::new(&width, 0)]);
        let indexed = Indexed { operand: step.write(&target), indices: step.read(&indices) };
        step.operands[indexed.operand].window.push(rows);
        let [target, updates] = [indexed.operand, step.read(&updates)].map(Place::Operand);
        let dtype = node.ty.dtype;
        let (routine, operands) = match combine.and_then(Reduction::function) {
            Some(function) => {
                (Routine::Map { function, subject: dtype, result: dtype }, vec![target, updates])
            }
            None => (Routine::Copy { size: dtype.size() }, vec![updates]),
        };
        let places = Argument::OPERANDS.into_iter().zip(operands).chain([(Argument::Y, target)]);
        step.call(Instruction::bare(routine), places, Some(indexed));
        self.push(value, step, Loops::Scatter);
    }

    fn append(&mut self, value: Value) {
        let (table, mut step) =
            (self.destination(value, |_| true), StepBuilder::over(Vec::new(), vec![value]));
        let Storage::Output(output) = self.buffers.list[table.buffer].storage else {
            unreachable!("a cache is an output")
        };
        let rows = self.graph[value].operands[1];
        if self.graph.shape(rows)[2] != 0 {
            step.read(&self.view_that(rows, View::is_dense));
            step.write(&table);
            self.push(value, step, Loops::Host(HostWork::Append(output)));
        }
    }

    fn iota(&mut self, owner: Value, first: Dim, vector: &View) {
        let mut step = StepBuilder::default();
        step.write(vector);
        self.push(owner, step, Loops::Iota(first));
    }

    fn host(&mut self, value: Value) {
        let (graph, node, mut step) = (self.graph, &self.graph[value], StepBuilder::default());
        let work = match node.op {
            Op::Bind(ref symbol) => HostWork::Bind(symbol.clone()),
            Op::Control(_) => HostWork::Control(self.controls[&value]),
            Op::Result(position, _) => {
                HostWork::Result { control: self.controls[&node.operands[0]], position }
            }
            ref op => {
                let types = node.operands.iter().chain([&value]).map(|&x| graph[x].ty.clone());
                HostWork::Interpret(op.clone(), types.collect())
            }
        };
        for &operand in node.operands.iter().filter(|_| !matches!(node.op, Op::Result(..))) {
            step.read(&self.view_that(operand, View::is_dense));
        }
        step.write(&self.destination(value, View::is_dense));
        self.push(value, step, Loops::Host(work));
        node.op.binds().iter().for_each(|symbol| _ = self.undefined.remove(symbol));
    }
}
