//! The operands of attention.

use graphc_ir::{Dim, Value};
use graphc_plan::{AttentionKernels, AttentionLoop, Axis, View};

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
        step.read(&self.view(operands[1]));
        step.read(&self.view(operands[2]));
        let result = self.destination(node, View::has_adjacent_columns);
        step.write(&result);
        step.results.push((node, result));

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
        self.push(
            node,
            step,
            Loops::Attention { node, are_rows_heads, spans, kernels: kernels.into() },
        );
    }
}
