//! Steps that run a program over blocks of rows.

use graphc_ir::{DType, Dim, Op, Result, Value};
use graphc_plan::machine::Routine;
use graphc_plan::{Axis, Call, Cost, Operand, Place, Program, Rows, View, Work, coalesce};

use crate::Lowering;
use crate::fusion::Group;
use crate::instructions::Instruction;
use crate::program::{Ends, effort_per_element};
use crate::step::Draft;

/// The elements of a block that passes from call to call, so that it stays in L1.
const STRIP: usize = 1024;

/// The elements of a block that one call handles: enough to hide the call, few enough to share.
const SLAB: usize = 16 << 10;

/// The side of a block in which some operand is transposed.
const TRANSPOSED_SIDE: usize = 64;

/// An axis shorter than this wastes most of a call.
const SHORT: usize = 8;

impl Lowering<'_, '_> {
    pub(crate) fn rows(&mut self, group: &Group, whole: bool) -> Result<()> {
        let Group { members, domain, .. } = group;
        let mut draft = Draft::default();
        let mut instructions = self.select(members, domain, &mut draft)?;
        self.bind_all(&mut draft, &instructions, members, domain, |_| true)?;
        let has_window =
            members.iter().any(|&x| matches!(self.graph[x].op, Op::Pool { .. } | Op::Conv { .. }));
        self.arrange(&mut draft.operands, whole || has_window);
        self.reduce_across(&mut instructions, &draft);
        let (program, _) = self.assemble(instructions, &draft, domain, Ends::default())?;
        self.push_rows(members[0], members, draft, program, whole);
        Ok(())
    }

    /// Spares rows that lie side by side their transposition, if they are only reduced.
    fn reduce_across(&self, instructions: &mut [Instruction], draft: &Draft) {
        let across = |instruction: &Instruction| {
            let Routine::Reduce { reduction, dtype: DType::F32 } = instruction.routine else {
                return None;
            };
            let x = &draft.operands[*draft.bound.get(&instruction.values_read().next()?)?];
            let [.., rows, columns] = &x.axes[..] else { return None };
            let positions_fit = reduction.function().is_some()
                || columns.extent.as_usize().is_some_and(|columns| columns <= 1 << 31);
            let routine = Routine::ReduceAcross { reduction };
            let suits = !x.is_written && is_strided(x) && rows.stride == 1 && positions_fit;
            self.context.settings.target.find(routine).filter(|_| suits).map(|_| routine)
        };
        let is_per_row = |instruction: &Instruction| {
            let is_column = |x: Value| self.graph.shape(x).last().is_some_and(|last| *last == 1);
            instruction.routine.is_elementwise() && instruction.outputs[0].is_some_and(is_column)
        };
        if instructions.iter().all(|x| across(x).is_some() || is_per_row(x)) {
            instructions.iter_mut().for_each(|x| x.routine = across(x).unwrap_or(x.routine));
        }
    }

    /// Copies between views of the same shape, unless they are the same.
    pub(crate) fn copy(&mut self, owner: Value, from: &View, to: &View) -> Result<()> {
        if from == to || from.shape().contains(&Dim::ZERO) {
            return Ok(());
        }
        let mut draft = Draft::default();
        let call = Call::new(
            self.kernel(Routine::Copy { size: from.dtype.size() })?,
            vec![Some(Place::Operand(draft.read(from)))],
            vec![Some(Place::Operand(draft.write(to)))],
        );
        self.arrange(&mut draft.operands, false);
        self.push_rows(owner, &[], draft, call.into(), false);
        Ok(())
    }

    /// Turns the operands' common axes into as few loops as possible: `[outer.., rows, columns]`.
    pub(crate) fn arrange(&self, operands: &mut [Operand], keeps_columns: bool) {
        let columns: Vec<_> =
            operands.iter_mut().map(|x| x.axes.pop_if(|_| keeps_columns)).collect();
        // In the order of the result's memory.
        let result = operands.iter().position(|x| x.is_written).unwrap_or(0);
        let mut order: Vec<_> = (0..operands[result].axes.len()).collect();
        order.sort_by_key(|&axis| {
            std::cmp::Reverse(self.typical(&operands[result].axes[axis].stride))
        });
        let sorted =
            |x: &Operand| order.iter().map(|&axis| x.axes[axis].clone()).collect::<Vec<_>>();
        let sorted: Vec<_> = operands.iter().map(sorted).collect();
        let joined = coalesce(&sorted.iter().map(Vec::as_slice).collect::<Vec<_>>());
        for ((operand, axes), column) in operands.iter_mut().zip(joined).zip(columns) {
            operand.axes = axes.into_iter().chain(column).collect();
            operand
                .axes
                .splice(0..0, vec![Axis::new(1, 0); 2_usize.saturating_sub(operand.axes.len())]);
        }

        let extents: Vec<_> =
            operands[0].axes.iter().map(|axis| self.typical(&axis.extent)).collect();
        let (rows, last) = (extents.len() - 2, extents.len() - 1);
        let transposed = operands
            .iter()
            .filter(|x| is_strided(x))
            .find_map(|x| x.axes.iter().position(|axis| axis.stride == 1));
        let longest = (0..last).max_by_key(|&axis| extents[axis]).filter(|_| extents[rows] < SHORT);
        let best = transposed.or(longest).unwrap_or(rows);
        let turns =
            !keeps_columns && extents[last] < SHORT && extents[best] >= SHORT * extents[last];
        for operand in operands {
            operand.axes[best..last].rotate_left(1);
            if turns {
                operand.axes.swap(rows, last);
            }
        }
    }

    /// Appends a step whose operands are arranged. If `whole`, blocks don't split a row.
    pub(crate) fn push_rows(
        &mut self,
        owner: Value,
        nodes: &[Value],
        draft: Draft,
        program: Program,
        whole: bool,
    ) {
        let extents: Vec<_> =
            draft.operands[0].axes.iter().map(|axis| axis.extent.clone()).collect();
        let block = self.block(&extents, &draft.operands, &program, whole);
        let cost = Cost {
            arithmetic: None,
            effort: extents.iter().product::<Dim>() * effort_per_element(&program),
        };
        let rows = Rows { extents, block, program };
        self.push(owner, nodes, draft, Work::Rows(rows), cost);
    }

    /// The most rows and columns of a block.
    fn block(
        &self,
        extents: &[Dim],
        operands: &[Operand],
        program: &Program,
        whole: bool,
    ) -> [Option<usize>; 2] {
        let [.., rows, columns] = extents else { unreachable!("they are arranged") };
        let calls = |wanted: fn(Routine) -> bool| {
            program.calls.iter().any(|call| wanted(call.kernel.routine))
        };
        if calls(|routine| matches!(routine, Routine::ReduceAcross { .. })) {
            return [
                Some((SLAB / self.typical(columns).max(1) + 1).next_multiple_of(TRANSPOSED_SIDE)),
                None,
            ];
        }
        let elements = if program.calls.len() > 1 { STRIP } else { SLAB };
        let is_transposed = operands.iter().any(is_strided);
        let is_short = self.typical(rows) < SHORT;
        // Kernels overlap the latencies of several rows, and interleave a few planes at once.
        let (mut least_rows, most_columns) = match (is_transposed, is_short) {
            _ if calls(|routine| matches!(routine, Routine::Window { .. })) => {
                (SHORT, elements / SHORT)
            }
            (true, false) => (1, TRANSPOSED_SIDE),
            (true, true) => (self.typical(rows).max(1), elements / 4),
            (false, _) => (1, elements),
        };
        let fits = whole || columns.as_usize().is_some_and(|columns| columns <= most_columns);
        let block_columns = (!fits).then_some(most_columns);

        let width = self.typical(columns).min(block_columns.unwrap_or(usize::MAX)).max(1);
        let keeps_rows = least_rows > 1 && !whole;
        if whole || (is_transposed && !is_short) {
            least_rows = (STRIP * 4 / width).clamp(1, 16);
        }
        let mut block_rows = (elements / width).max(1).next_multiple_of(least_rows);
        if let (Some(rows), 2, false) = (rows.as_usize(), extents.len(), keeps_rows) {
            let blocks = rows.div_ceil(block_rows).next_multiple_of(self.context.settings.threads);
            block_rows = rows.div_ceil(blocks.max(1)).max(1);
        }
        if columns.as_constant().is_none() {
            block_rows = block_rows.min(16);
        }
        [Some(block_rows), block_columns]
    }
}

/// Whether the elements of a row are neither adjacent nor all the same one.
fn is_strided(operand: &Operand) -> bool {
    operand.axes.last().is_some_and(|axis| axis.stride != 0 && axis.stride != 1)
}
