//! The operands of attention.

use graphc_ir::{Attention, Dim, Value};
use graphc_plan::{AttentionKernels, AttentionLoop, Axis, View};

use super::{Bufferiser, Loops, StepBuilder};
use crate::select::Instruction;

impl Bufferiser<'_> {
    /// The `instructions` compute the mask, over the shape of the scores.
    pub(super) fn attention(
        &mut self,
        node: Value,
        mut step: StepBuilder,
        attributes: Attention,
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

        step.domain = [batch, heads, queries, keys].map(Dim::clone).to_vec();
        self.bind_program(&mut step, instructions);
        operands[3..].iter().for_each(|&mask| self.bind(&mut step, mask));
        for (index, operand) in step.operands.iter_mut().enumerate() {
            let Axis { extent, stride } = operand.axes[1].clone();
            let each = extent.div_exact(groups).expect("the key heads divide the query heads");
            let split = [Axis::new(groups, &stride * &each), Axis::new(each, stride)];
            operand.axes.splice(1..2, split);
            // With one query, the heads that share their keys make the rows of a tile.
            if *queries == 1 && !matches!(index, AttentionLoop::KEYS | AttentionLoop::VALUES) {
                operand.axes.swap(2, 3);
            }
        }
        self.push(node, step, Loops::Attention { node, attributes, kernels: kernels.into() });
    }
}
