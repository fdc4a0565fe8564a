//! The loops and blocks of a step that runs a program over rows.

use graphc_heuristics::tuning::rows::{
    DOUBLE_MATMUL_ROWS, FFT_POINTS, FFT_ROWS, OVERLAPPED_ROWS, SHORT, SLAB, STRIP, TRANSPOSED_SIDE,
};
use graphc_ir::{DType, Extents, Graph, Value};
use graphc_plan::machine::{Routine, Target};
use graphc_plan::{Axis, Operand, Program, coalesce};

use crate::bufferise::StepBuilder;
use crate::select::Instruction;

/// Makes whole lines the rows of a window's step, if its pixels have too few channels for a vector
/// and lie side by side.
pub(super) fn join_pixels(operands: &mut [Operand], extents: &Extents) {
    let [.., lines, _, channels] = &operands[0].axes[..] else { return };
    let line = |x: &Operand| {
        let [.., pixels, channels] = &x.axes[..] else { unreachable!("all have the same axes") };
        let suits = |line: &Axis| line.stride == 1 || line.stride == 0 && x.window.is_empty();
        pixels.joined(channels).filter(suits)
    };
    if extents.size_hint(&channels.extent) < extents.size_hint(&lines.extent).min(SHORT)
        && let Some(lines) = operands.iter().map(line).collect::<Option<Vec<_>>>()
    {
        for (operand, line) in operands.iter_mut().zip(lines) {
            operand.axes.splice(operand.axes.len() - 2.., [line]);
        }
    }
}

/// Turns the operands' common axes into as few loops as possible: `[outer.., rows, columns]`.
pub(super) fn arrange(operands: &mut [Operand], keeps_columns: bool, extents: &Extents) {
    let columns: Vec<_> = operands.iter_mut().map(|x| x.axes.pop_if(|_| keeps_columns)).collect();
    // Loops follow the order of the result's memory.
    let result = operands.iter().position(|x| x.is_written).unwrap_or(0);
    let mut order: Vec<_> = (0..operands[result].axes.len()).collect();
    order.sort_by_key(|&axis| {
        std::cmp::Reverse(extents.size_hint(&operands[result].axes[axis].stride))
    });
    let sorted = |x: &Operand| order.iter().map(|&axis| x.axes[axis].clone()).collect::<Vec<_>>();
    let sorted: Vec<_> = operands.iter().map(sorted).collect();
    let joined = coalesce(&sorted.iter().map(Vec::as_slice).collect::<Vec<_>>());
    for ((operand, axes), column) in operands.iter_mut().zip(joined).zip(columns) {
        operand.axes = axes.into_iter().chain(column).collect();
        let missing = 2_usize.saturating_sub(operand.axes.len());
        operand.axes.splice(0..0, vec![Axis::new(1, 0); missing]);
    }

    let sizes: Vec<_> =
        operands[0].axes.iter().map(|axis| extents.size_hint(&axis.extent)).collect();
    let (rows, last) = (sizes.len() - 2, sizes.len() - 1);
    let transposed = operands
        .iter()
        .filter(|x| is_strided(x))
        .find_map(|x| x.axes.iter().position(|axis| axis.stride == 1));
    let longest = (0..last).max_by_key(|&axis| sizes[axis]).filter(|_| sizes[rows] < SHORT);
    let best = transposed.or(longest).unwrap_or(rows);
    let turns = !keeps_columns && sizes[last] < SHORT && sizes[best] >= SHORT * sizes[last];
    for operand in operands {
        operand.axes[best..last].rotate_left(1);
        if turns {
            operand.axes.swap(rows, last);
        }
    }
}

/// If a step only reduces rows that are strided but lie side by side, has it reduce many of them at
/// once, one to a vector lane, in place of transposing them.
pub(super) fn reduce_across(graph: &Graph, step: &mut StepBuilder, target: &Target) {
    let across = |instruction: &Instruction| {
        let Routine::Reduce { reduction, dtype: DType::F32 } = instruction.routine else {
            return None;
        };
        let x = &step.operands[*step.bound.get(&instruction.values_read().next()?)?];
        let [.., rows, columns] = &x.axes[..] else { return None };
        let positions_fit = reduction.function().is_some()
            || columns.extent.as_usize().is_some_and(|columns| columns <= 1 << 31);
        let routine = Routine::ReduceAcross { reduction };
        let suits = !x.is_written && is_strided(x) && rows.stride == 1 && positions_fit;
        target.find(routine).filter(|_| suits).map(|_| routine)
    };
    let is_per_row = |instruction: &Instruction| {
        let is_column = |x: Value| graph.shape(x).last().is_some_and(|last| *last == 1);
        instruction.routine.is_elementwise() && instruction.result().is_some_and(is_column)
    };
    if step.calls.iter().all(|it| across(&it.instruction).is_some() || is_per_row(&it.instruction))
    {
        for instruction in step.calls.iter_mut().map(|call| &mut call.instruction) {
            instruction.routine = across(instruction).unwrap_or(instruction.routine);
        }
    }
}

/// The block size, as `[rows, columns]`, for operands that [`arrange`] has ordered. `None` is the
/// whole axis. If `whole`, the program has a row op, and so no block may split a row.
pub(super) fn block(
    operands: &[Operand],
    program: &Program,
    whole: bool,
    extents: &Extents,
    threads: usize,
) -> [Option<usize>; 2] {
    let [outer @ .., Axis { extent: rows, .. }, Axis { extent: columns, .. }] =
        &operands[0].axes[..]
    else {
        unreachable!("they are arranged")
    };
    let (height, width) = (extents.size_hint(rows), extents.size_hint(columns));
    let calls =
        |wanted: fn(Routine) -> bool| program.calls.iter().any(|call| wanted(call.kernel.routine));
    if calls(|routine| matches!(routine, Routine::ReduceAcross { .. })) {
        return [Some((SLAB / width.max(1) + 1).next_multiple_of(TRANSPOSED_SIDE)), None];
    }
    // A box or a class takes long enough to hide a call, and some take far longer than others.
    if calls(|routine| matches!(routine, Routine::RoiAlign { .. } | Routine::NonMaxSuppression)) {
        return [Some(1), None];
    }
    let elements = if program.calls.len() > 1 { STRIP } else { SLAB };
    let (is_transposed, is_short) = (operands.iter().any(is_strided), height < SHORT);
    // `least_rows` is the height that the kernels need to be fast. The width makes way for it.
    let (mut least_rows, most_columns) = match (is_transposed, is_short) {
        // A window kernel loads each weight once for several pixels, which are rows here.
        _ if calls(|routine| matches!(routine, Routine::Window { .. })) => {
            (SHORT, elements / SHORT)
        }
        (true, false) => (1, TRANSPOSED_SIDE),
        // A few planes, such as an image's colours, are interleaved all at once.
        (true, true) => (height.max(1), elements / 4),
        (false, _) => (1, elements),
    };
    let fits = whole || columns.as_usize().is_some_and(|columns| columns <= most_columns);
    let block_columns = (!fits).then_some(most_columns);

    let width = width.min(block_columns.unwrap_or(usize::MAX)).max(1);
    let keeps_rows = least_rows > 1 && !whole;
    if whole || (is_transposed && !is_short) {
        least_rows = (STRIP * 4 / width).clamp(1, OVERLAPPED_ROWS);
    }
    let mut block_rows = (elements / width).max(1).next_multiple_of(least_rows);
    if calls(|routine| matches!(routine, Routine::Fft { .. })) {
        block_rows = (FFT_POINTS / width).clamp(1, FFT_ROWS);
    }
    if calls(|routine| routine == Routine::DoubleMatMul) {
        block_rows = DOUBLE_MATMUL_ROWS;
    }
    // With no outer loop, the blocks are the work items, so their count is a multiple of `threads`.
    if let (Some(rows), [], false) = (rows.as_usize(), outer, keeps_rows) {
        let blocks = rows.div_ceil(block_rows).next_multiple_of(threads);
        block_rows = rows.div_ceil(blocks.max(1)).max(1);
    }
    // A symbolic row may be far longer than its size hint, and temporaries hold whole rows.
    if columns.as_constant().is_none() && !calls(|routine| routine == Routine::DoubleMatMul) {
        block_rows = block_rows.min(OVERLAPPED_ROWS);
    }
    [Some(block_rows), block_columns]
}

/// Whether the elements of a row are neither adjacent nor all the same one.
fn is_strided(operand: &Operand) -> bool {
    operand.axes.last().is_some_and(|axis| axis.stride != 0 && axis.stride != 1)
}
