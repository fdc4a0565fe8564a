//! The operands of attention.

use graphc_ir::{Attention, DType, Dim, Op, Value};
use graphc_passes::kv_cache::uncast;
use graphc_plan::machine::{Argument, Routine, Scalars};
use graphc_plan::{AttentionKernels, AttentionLoop, Axis, Place, View};

use super::{Bufferiser, Loops, StepBuilder};
use crate::select::Instruction;

impl Bufferiser<'_> {
    /// The `instructions` compute the mask, over the shape of the scores.
    pub(super) fn attention(
        &mut self,
        node: Value,
        mut step: StepBuilder,
        kernels: AttentionKernels,
        instructions: Vec<Instruction>,
    ) {
        let (graph, operands) = (self.graph, &self.graph[node].operands);
        let ([batch, heads, queries, _], [_, groups, keys, _]) =
            (graph.shape(operands[0]), graph.shape(operands[1]))
        else {
            unreachable!("attention has four axes")
        };
        step.read(&self.view_that(operands[0], View::has_adjacent_columns));
        for &operand in &operands[1..3] {
            if kernels.pages.is_some() {
                let table = self.view(uncast(graph, operand));
                let axes = graph.shape(operand).iter().map(|extent| Axis::new(extent, 0));
                step.read_window(&table.with_axes(axes.collect()), table.axes.clone());
            } else {
                step.read(&self.view(operand));
            }
        }
        let result = self.destination(node, View::has_adjacent_columns);
        step.write(&result);

        let scores = match operands[..] {
            [.., _, _, _, mask, spans] => {
                let positions = &graph.shape(mask)[3];
                [&graph.shape(spans)[0], heads, positions, positions]
            }
            _ => [batch, heads, queries, keys],
        };
        step.domain = scores.map(Dim::clone).to_vec();
        self.bind_program(&mut step, instructions);
        operands.get(3).into_iter().for_each(|&mask| self.bind(&mut step, mask));
        let spans = operands.get(4).map(|&spans| {
            // Every sequence lies in the one entry of the batch.
            let dense = &mut step.operands[..=AttentionLoop::RESULT];
            dense.iter_mut().for_each(|operand| operand.axes[0].stride = Dim::ZERO);
            let mut view = self.view(spans);
            view.axes.splice(1..1, scores[1..3].iter().map(|&extent| Axis::new(extent, 0)));
            step.read(&view)
        });
        // With one query, the heads that share their keys make the rows of a tile.
        let are_rows_heads = *queries == 1 && spans.is_none();
        for (index, operand) in step.operands.iter_mut().enumerate() {
            let Axis { extent, stride } = operand.axes[1].clone();
            let each = extent.div_exact(groups).expect("the key heads divide the query heads");
            let split = [Axis::new(groups, &stride * &each), Axis::new(each, stride)];
            operand.axes.splice(1..2, split);
            if are_rows_heads && !matches!(index, AttentionLoop::KEYS | AttentionLoop::VALUES) {
                operand.axes.swap(2, 3);
            }
        }
        // A single query is too little work for threads, unless they share out its keys.
        let pages = kernels.pages.filter(|_| are_rows_heads);
        let pages = pages.map(|[format, _]| keys.div_ceil(format.tokens as i64));
        let merge = pages.map(|pages| self.split(node, &mut step, &result, pages));
        let (is_split, kernels) = (merge.is_some(), Box::new(kernels));
        let loops = Loops::Attention { node, are_rows_heads, is_split, spans, kernels };
        match merge {
            Some(mut merge) => {
                merge.results.push((node, result));
                self.push(node, step, loops);
                self.push(node, merge, Loops::Rows { whole: true, keeps_columns: true });
            }
            None => {
                step.results.push((node, result));
                self.push(node, step, loops);
            }
        }
    }

    /// Has `step` leave a part for each page, and returns the step that makes `result` of those.
    fn split(
        &mut self,
        node: Value,
        step: &mut StepBuilder,
        result: &View,
        pages: Dim,
    ) -> StepBuilder {
        let extents = Vec::from_iter(
            step.operands[AttentionLoop::RESULT].axes.iter().map(|axis| axis.extent.clone()),
        );
        let [batch, groups, _, each, width] = &extents[..] else {
            unreachable!("it has five axes")
        };
        let shape = [batch.clone(), groups.clone(), each.clone(), pages, width + 2];
        let parts = self.buffers.allocate(DType::F32, &shape);
        step.write(&parts.transposed(&[0, 1, 3, 2, 4]));
        step.operands.swap_remove(AttentionLoop::RESULT);
        step.addresses.swap_remove(AttentionLoop::RESULT);

        let (mut merge, mut axes) = (StepBuilder::default(), parts.axes.clone());
        let window = vec![axes.remove(3)];
        axes.splice(
            1..,
            [Axis::new(groups * each, &shape[3] * &shape[4]), Axis::new(1, 0), Axis::new(width, 1)],
        );
        let (x, y) = (merge.read_window(&parts.with_axes(axes), window), merge.write(result));
        let Op::Attention(Attention { scale, mask_replaces, zero_nan, .. }) = self.graph[node].op
        else {
            unreachable!("it is attention")
        };
        let scalars = Scalars::Attention { scale, mask_replaces, zero_nan, fill: 0.0.into() };
        let places = [
            (Argument::X, Place::Operand(x)),
            (Argument::Extents, Place::Extents(x)),
            (Argument::Y, Place::Operand(y)),
        ];
        merge.call(
            Instruction { scalars, ..Instruction::bare(Routine::MergeAttention) },
            places,
            None,
        );
        merge
    }
}
