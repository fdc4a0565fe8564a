//! The operands of matmuls and convs, and the packing of their weights.

use std::convert::Infallible;

use graphc_ir::{DType, Dim, Op, Value};
use graphc_plan::machine::{Argument, Groups, Microkernel, Packing, Routine, RowFormat, Scalars};
use graphc_plan::{Axis, GemmLoop, Operand, Packed, Place, View, Weight, coalesce};

use super::program::slide;
use super::{BoundGemm, Bufferiser, Loops, StepBuilder};
use crate::select::{GemmKernels, Instruction, WeightPacking};

/// Packed weights in memory.
struct Panels {
    /// Bytes, as `[batch.., N, bytes of a column]`.
    bytes: View,
    /// For integers, `[batch.., 1, N]`.
    column_sums: Option<View>,
}

/// The right operand of a matmul or conv as `[batch.., K, N]`, if strides can express that.
pub(crate) fn as_matrices(op: &Op, view: &View) -> Option<View> {
    let &Op::Conv { groups, .. } = op else { return Some(view.clone()) };
    let shape = view.shape();
    let flat = [groups.into(), shape[0].div_floor(groups as i64), shape[1..].iter().product()];
    Some(view.reshaped(&flat)?.transposed(&[0, 2, 1]))
}

impl Bufferiser<'_> {
    pub(super) fn gemm(
        &mut self,
        mut step: StepBuilder,
        kernels: GemmKernels,
        instructions: Vec<Instruction>,
    ) {
        let GemmKernels { root, microkernel, widening, stored, patch, shortest_run, .. } = kernels;
        let packing = microkernel.gemm().packing;
        let (groups, panels) = match kernels.weights {
            WeightPacking::Once(packed) => (packed.groups, self.stored_panels(packed)),
            WeightPacking::InEveryRun(groups) => {
                (groups, self.computed_panels(root, packing, groups))
            }
        };
        let column_sums = self.bind_operands(&mut step, root, &panels, microkernel.gemm());
        let Ok(mut epilogue) = kernels.epilogue.try_map(|value| {
            let view = self.view_that(value, View::has_adjacent_columns);
            Ok::<_, Infallible>(step.read(&view.broadcast(&step.domain)))
        });
        self.bind_program(&mut step, instructions);
        self.bind_results(&mut step, |view| {
            let runs = coalesce(&[&view.axes[..view.axes.len() - 1]]).remove(0);
            let run = runs[runs.len() - 1].extent.as_usize().unwrap_or(0);
            view.has_adjacent_columns() && (runs.len() == 1 || run >= shortest_run)
        });
        if let Some(patch) = patch {
            let base = self.view(patch.base);
            self.copy(root, &base, &step.results[0].1);
        }
        if let Op::Conv { groups, .. } = self.graph[root].op {
            let others = &mut step.operands[GemmLoop::PANELS + 1..];
            others.iter_mut().for_each(|operand| split_columns(operand, groups));
        }
        if epilogue.row_zero.is_some() || microkernel.gemm().row_format() == Some(RowFormat::Split)
        {
            epilogue.column_sums = column_sums.map(|sums| step.read(&sums));
        }
        let predicate = patch.map(|patch| step.bound[&patch.predicate]);
        let bound = BoundGemm { root, microkernel, widening, groups, predicate, epilogue, stored };
        self.push(root, step, Loops::Gemm(Box::new(bound)));
    }

    fn stored_panels(&mut self, packed: Packed) -> Panels {
        let shape: Vec<_> = packed.sources[0].axes.iter().map(|axis| axis.extent.clone()).collect();
        let [bytes, sums] = panel_shapes(&shape, packed.packing, packed.column_bytes().into());
        let sums_offset = packed.sums_offset();
        let buffer = self.buffers.weight(Weight::Packed(packed));
        let column_sums = sums_offset
            .map(|at| View { offset: (at / 4).into(), ..View::dense(buffer, DType::I32, &sums) });
        Panels { bytes: View::dense(buffer, DType::U8, &bytes), column_sums }
    }

    /// Packs a computed right operand in a step of its own, unless it is a panel as it lies.
    fn computed_panels(&mut self, root: Value, packing: Packing, groups: Groups) -> Panels {
        let node = &self.graph[root];
        let w = self.view_that(node.operands[1], |view| as_matrices(&node.op, view).is_some());
        let w = as_matrices(&node.op, &w).expect("it was checked");
        let [batch @ .., k, n] = &w.axes[..] else { unreachable!("matrices have two axes") };
        if w.dtype == DType::F32 && k.is_panel_of(n, &packing) {
            let in_bytes = |axis: &Axis| Axis::new(&axis.extent, &axis.stride * 4);
            let column = [Axis::new(&n.extent, &k.extent * 4), Axis::new(&k.extent * 4, 1)];
            let axes = batch.iter().map(in_bytes).chain(column).collect();
            let bytes = View { dtype: DType::U8, offset: &w.offset * 4, axes, ..w };
            return Panels { bytes, column_sums: None };
        }
        let shape = w.shape();
        let column_bytes = match k.extent.as_usize() {
            Some(k) => packing.column_bytes(k, groups).into(),
            None => &k.extent * (packing.encoding.bits() / 8),
        };
        let [bytes, sums] = panel_shapes(&shape, packing, column_bytes);
        let bytes = self.buffers.allocate(DType::U8, &bytes);
        let column_sums =
            packing.encoding.is_integer().then(|| self.buffers.allocate(DType::I32, &sums));

        // A block starts at its first column's bytes, and its window is those of each column.
        let mut target = bytes.clone();
        let window = target.axes.split_off(batch.len() + 1);
        target.axes[batch.len()].extent = n.extent.clone();
        target.axes.insert(batch.len(), Axis::new(&k.extent, 0));
        let mut step = StepBuilder::default();
        let (source, target) = (step.read(&w), step.write(&target));
        step.operands[target].window = window;
        let sums = column_sums
            .as_ref()
            .map(|sums| (Argument::ColumnSums, step.write(&sums.broadcast(&shape))));
        let scale = packing
            .encoding
            .is_scaled()
            .then(|| (Argument::Scale, step.read(&self.view(node.operands[2]).broadcast(&shape))));
        let operands = [(Argument::X, source), (Argument::Y, target)];
        let operands = operands.into_iter().chain(sums).chain(scale);
        let pack = Instruction::bare(Routine::Pack { packing, from: w.dtype });
        let places = operands.map(|(name, operand)| (name, Place::Operand(operand)));
        step.call(Instruction { scalars: Scalars::Groups(groups), ..pack }, places, None);
        self.push(root, step, Loops::Pack { nr: packing.nr });
        Panels { bytes, column_sums }
    }

    /// A matmul's activations as `[.., M, bytes of a row]`, from a step of their own.
    fn packed_rows(&mut self, root: Value, format: RowFormat) -> View {
        let x = self.graph[root].operands[0];
        if let Some(rows) = self.packed_rows.get(&(x, format)) {
            return rows.clone();
        }
        let source = self.view_that(x, View::has_adjacent_columns);
        let mut shape = source.shape();
        let k = shape.pop().and_then(|k| k.as_usize()).expect("rows of a fixed length are packed");
        let rows =
            self.buffers.allocate(DType::I8, &[shape, vec![format.row_bytes(k).into()]].concat());
        let mut step = StepBuilder::default();
        let places = [(Argument::X, step.read(&source)), (Argument::Y, step.write(&rows))];
        let places = places.map(|(name, operand)| (name, Place::Operand(operand)));
        step.call(Instruction::bare(Routine::PackRows(format)), places, None);
        self.push_whole_rows(root, step);
        self.packed_rows.insert((x, format), rows.clone());
        rows
    }

    /// Adds the activations and the panels, and returns the column sums over the same loops.
    fn bind_operands(
        &mut self,
        step: &mut StepBuilder,
        root: Value,
        panels: &Panels,
        microkernel: Microkernel,
    ) -> Option<View> {
        let node = &self.graph[root];
        let (n, leading) = node.ty.shape.split_last().expect("a GEMM has axes");
        // If a conv's channels are no multiple of the interleave, a load along K runs on into the
        // next pixel.
        let has_whole_steps = |view: &View| match (&node.op, &view.axes[..]) {
            (Op::Conv { .. }, [.., pixels, channels]) => {
                channels.extent.div_exact(&microkernel.packing.interleave.into()).is_some()
                    || pixels.stride == channels.extent
            }
            _ => true,
        };
        let suits = |view: &View| view.has_adjacent_columns() && has_whole_steps(view);
        let x = match microkernel.row_format() {
            Some(format) => self.packed_rows(root, format),
            None => self.view_that(node.operands[0], suits),
        };
        let (mut loops, mut n) = (leading.to_vec(), n.clone());
        if let Op::Conv { window, groups } = &node.op {
            let weights = self.graph.shape(node.operands[1]);
            let (positions, taps) =
                slide(&x, &weights[1..weights.len() - 1], window, &node.ty.shape);
            step.read(&positions);
            let operand = &mut step.operands[GemmLoop::ACTIVATIONS];
            split_columns(operand, *groups);
            // Taps that follow each other in memory are one longer segment.
            let channels =
                Axis { stride: Dim::ONE, ..operand.axes.pop().expect("it has channels") };
            operand.window = coalesce(&[&[taps, vec![channels]].concat()]).remove(0);
            let segment = operand.window.pop_if(|axis| axis.is_adjacent());
            operand.axes.push(segment.unwrap_or(Axis::new(1, 0)));
            loops.insert(0, (*groups).into());
            n = n.div_floor(*groups as i64);
        } else {
            step.read(&x.broadcast(&[leading, &x.shape()[leading.len()..]].concat()));
        }

        // The batch axes of the weights are the first loops, and they don't move along M.
        let over_loops = |view: &View, inner: &Axis| {
            let batch = view.axes[..view.axes.len() - 2].iter().map(|axis| &axis.stride);
            let strides = batch.chain(std::iter::repeat(&Dim::ZERO));
            let axes = loops.iter().zip(strides).map(|(extent, stride)| Axis::new(extent, stride));
            view.with_axes(axes.chain([inner.clone()]).collect())
        };
        let [.., column, bytes] = &panels.bytes.axes[..] else {
            unreachable!("panels have two axes")
        };
        step.read_window(&over_loops(&panels.bytes, column), vec![bytes.clone()]);
        panels.column_sums.as_ref().map(|sums| over_loops(sums, &Axis::new(&n, 1)))
    }
}

/// The shapes of the bytes and the column sums of [`Panels`], for weights `[batch.., K, N]`.
fn panel_shapes(shape: &[Dim], packing: Packing, column_bytes: Dim) -> [Vec<Dim>; 2] {
    let [batch @ .., _, n] = shape else { unreachable!("matrices have two axes") };
    let padded = n.div_ceil(packing.lanes as i64) * packing.lanes;
    [[padded, column_bytes], [Dim::ONE, n.clone()]].map(|matrix| [batch, &matrix].concat())
}

/// Splits an operand's last axis among a conv's groups, which become its first axis.
fn split_columns(operand: &mut Operand, groups: usize) {
    let Axis { extent, stride } = operand.axes.pop().expect("it has channels");
    let per_group = extent.div_floor(groups as i64);
    operand.axes.insert(0, Axis::new(groups, &per_group * &stride));
    operand.axes.push(Axis::new(per_group, stride));
}
