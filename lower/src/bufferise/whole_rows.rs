//! The nodes that are one kernel call on whole rows, where each operand's rows have a length of
//! their own. The first operand's are the step's columns.

use graphc_heuristics::tuning::rows::PLANAR_READ;
use graphc_ir::{Dim, RoiAlign, Value};
use graphc_plan::machine::{Argument, Routine, Scalars};
use graphc_plan::{Axis, Indexed, Place, View};

use super::{Bufferiser, Loops, StepBuilder};
use crate::select::Instruction;

/// Whether the last two axes of a view are row-major, without gaps.
fn has_dense_rows(view: &View) -> bool {
    view.with_axes(view.axes[view.axes.len() - 2..].to_vec()).is_dense()
}

/// Adds an operand whose last axis lies within a column, as the parts of a complex number do.
fn read_tuples(step: &mut StepBuilder, view: &View) -> usize {
    let (axes, tuple) = view.axes.split_at(view.axes.len() - 1);
    step.read_window(&view.with_axes(axes.to_vec()), tuple.to_vec())
}

impl Bufferiser<'_> {
    pub(super) fn top_k(&mut self, value: Value, descending: bool) {
        let x = self.view_that(self.graph[value].operands[0], View::has_adjacent_columns);
        let positions = self.destination(value, View::has_adjacent_columns);
        let mut step = StepBuilder::default();
        let routine = Routine::Top { descending, dtype: x.dtype };
        let (x, y) = (step.read(&x), step.write(&positions));
        let places = [
            (Argument::X, Place::Operand(x)),
            (Argument::Extents, Place::Extents(y)),
            (Argument::Y, Place::Operand(y)),
        ];
        step.call(Instruction::bare(routine), places, None);
        self.push_whole_rows(value, step);
    }

    pub(super) fn fft(&mut self, value: Value, inverse: bool) {
        let x = self.view_that(self.graph[value].operands[0], has_dense_rows);
        let spectrum = self.destination(value, has_dense_rows);
        let mut step = StepBuilder::default();
        let scalars = Scalars::Fft { is_real: x.axes[x.axes.len() - 1].extent == 1, inverse };
        let call = Instruction { scalars, ..Instruction::bare(Routine::Fft { dtype: x.dtype }) };
        let [x, y] = [x, spectrum].map(|view| read_tuples(&mut step, &view));
        step.operands[y].is_written = true;
        let places = [
            (Argument::X, Place::Operand(x)),
            (Argument::Extents, Place::Extents(y)),
            (Argument::Y, Place::Operand(y)),
            (Argument::Scratch, Place::Scratch),
        ];
        step.call(call, places, None);
        self.push_whole_rows(value, step);
    }

    /// A row is one of the first operand's, and sees a whole matrix of the second.
    pub(super) fn double_matmul(&mut self, value: Value) {
        let operands = &self.graph[value].operands;
        let x = self.view_that(operands[0], View::has_adjacent_columns);
        let mut matrices = self.view_that(operands[1], has_dense_rows);
        let products = self.destination(value, View::has_adjacent_columns);
        let (shape, rows) = (products.shape(), &products.shape()[..products.axes.len() - 1]);
        let k_axis = matrices.axes.len() - 2;
        let k = vec![std::mem::replace(&mut matrices.axes[k_axis], Axis::new(1, 0))];

        let mut step = StepBuilder::default();
        let x = step.read(&x.broadcast(&[rows, &[k[0].extent.clone()]].concat()));
        let (second, y) = (step.read_window(&matrices.broadcast(&shape), k), step.write(&products));
        let places = [
            (Argument::X, Place::Operand(x)),
            (Argument::Second, Place::Operand(second)),
            (Argument::Extents, Place::Extents(y)),
            (Argument::Y, Place::Operand(y)),
        ];
        step.call(Instruction::bare(Routine::DoubleMatMul), places, None);
        self.push_whole_rows(value, step);
    }

    /// A row is one class of one image.
    pub(super) fn non_max_suppression(&mut self, value: Value, centered: bool) {
        let operands = &self.graph[value].operands;
        let mut boxes = self.view_that(operands[0], has_dense_rows);
        let scores = self.view_that(operands[1], View::has_adjacent_columns);
        let thresholds = self.view_that(operands[2], View::has_adjacent_columns);
        let positions = self.destination(value, View::has_adjacent_columns);
        let [images, classes] = [0, 1].map(|axis| scores.axes[axis].extent.clone());
        boxes.axes.insert(1, Axis::new(&classes, 0));

        let mut step = StepBuilder::default();
        let (x, boxes) = (step.read(&scores), read_tuples(&mut step, &boxes));
        let thresholds = step.read(&thresholds.broadcast(&[images, classes, 2.into()]));
        let y = step.write(&positions);
        let places = [
            (Argument::X, Place::Operand(x)),
            (Argument::Boxes, Place::Operand(boxes)),
            (Argument::Thresholds, Place::Operand(thresholds)),
            (Argument::Extents, Place::Extents(y)),
            (Argument::Y, Place::Operand(y)),
            (Argument::Scratch, Place::Scratch),
        ];
        let call = Instruction::bare(Routine::NonMaxSuppression);
        step.call(Instruction { scalars: Scalars::Centered(centered), ..call }, places, None);
        self.push_whole_rows(value, step);
    }

    /// A row is a box, which gathers its image, and the columns are the channels.
    pub(super) fn roi_align(&mut self, value: Value, attributes: RoiAlign) {
        let operands = &self.graph[value].operands;
        // A few boxes read less than a transposition of the whole image would.
        let pixels =
            |x: Value| self.graph.extents().size_hint(&self.graph.shape(x)[..3].iter().product());
        let taps = pixels(value).saturating_mul(4 * attributes.samples.max(2).pow(2));
        let reads_planes = taps < pixels(operands[0]) / PLANAR_READ;
        let suits =
            |x: &View| x.is_dense() || reads_planes && x.transposed(&[0, 3, 1, 2]).is_dense();
        let x = self.view_that(operands[0], suits);
        let boxes = self.view_that(operands[1], View::has_adjacent_columns);
        let (images, bins) = (self.view(operands[2]), self.destination(value, View::is_dense));
        let call = Instruction::bare(Routine::RoiAlign { dtype: x.dtype });

        let mut step = StepBuilder::default();
        let (rows, channels) = (&bins.axes[0], &bins.axes[3]);
        let repeated = |axis: &Axis| Axis::new(&axis.extent, Dim::ZERO);
        let pixel = x.with_axes(vec![repeated(rows), x.axes[3].clone()]);
        let (x, boxes) = (step.read_window(&pixel, x.axes[..3].to_vec()), step.read(&boxes));
        let indices =
            step.read(&images.with_axes(vec![images.axes[0].clone(), repeated(channels)]));
        let y = step.write(&bins.with_axes(vec![rows.clone(), channels.clone()]));
        step.operands[y].window = bins.axes[1..3].to_vec();
        let places = [
            (Argument::X, Place::Operand(x)),
            (Argument::Boxes, Place::Operand(boxes)),
            (Argument::Extents, Place::Extents(x)),
            (Argument::Y, Place::Operand(y)),
        ];
        let call = Instruction { scalars: Scalars::RoiAlign(attributes), ..call };
        step.call(call, places, Some(Indexed { operand: x, indices }));
        self.push_whole_rows(value, step);
    }

    pub(super) fn push_whole_rows(&mut self, value: Value, step: StepBuilder) {
        self.push(value, step, Loops::Rows { whole: true, keeps_columns: true });
    }
}
