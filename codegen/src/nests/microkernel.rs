//! Calls of GEMM microkernels.

use std::mem::offset_of;

use graphc_ir::DType;
use graphc_kernels::abi::GemmArgs;
use graphc_plan::Epilogue;
use graphc_plan::machine::Groups;

use crate::emit::{Arguments, Emitter, Int, Strided};

/// Cuts `rows` into the fewest tiles of at most `most` rows, all about equally tall, and runs
/// `body` with each one's index, first row and height. A short last tile would run slowly.
pub(super) fn for_tiles<'e>(
    e: &'e Emitter,
    rows: Int<'e>,
    most: Int<'e>,
    body: impl FnOnce(Int<'e>, Int<'e>, Int<'e>),
) {
    let tiles = rows.div_ceil(most);
    let share = even_shares(rows, tiles);
    e.repeat(tiles, |tile| {
        let [first, height] = share(tile);
        body(tile, first, height);
    });
}

/// Gives the first row and the height of each of `count` parts that differ by one row at most.
pub(super) fn even_shares<'e>(rows: Int<'e>, count: Int<'e>) -> impl Fn(Int<'e>) -> [Int<'e>; 2] {
    let least = rows / count;
    let taller = rows - least * count;
    move |part| match taller.known() {
        Some(0) => [part * least, least],
        _ => [part * least + part.min(taller), least + part.is_below(taller)],
    }
}

/// What a microkernel multiplies. The fields are those of [`GemmArgs`].
pub(super) struct GemmOperands<'e> {
    pub rows: Int<'e>,
    pub columns: Int<'e>,
    pub activations: Vec<Int<'e>>,
    pub segments: Int<'e>,
    pub segment_offsets: Int<'e>,
    pub k: Int<'e>,
    pub panel: Int<'e>,
    pub groups: Groups,
    pub prefetch: Int<'e>,
    pub prefetch_bytes: Int<'e>,
    pub prefetch_window: Int<'e>,
    pub partial: Option<Strided<'e>>,
}

/// The arguments of a microkernel that stores `output_type`. `block` locates the epilogue's
/// operands.
pub(super) fn arguments<'e, 'a>(
    e: &'e Emitter<'a>,
    gemm: &GemmOperands<'e>,
    epilogue: &Epilogue,
    block: impl Fn(usize) -> Strided<'e>,
    (output, output_type): (Strided<'e>, DType),
) -> Arguments<'e, 'a> {
    let arguments = Arguments::new::<GemmArgs>(e);
    macro_rules! set_each {
        ($($field:ident),* => |$offset:ident, $value:ident| $set:expr, from $source:expr) => {$({
            let ($offset, $value) = (offset_of!(GemmArgs, $field), $source.$field);
            $set;
        })*};
    }
    set_each!(rows, columns, segments, segment_offsets, k, panel, prefetch, prefetch_bytes, prefetch_window
        => |offset, value| arguments.set(offset, value), from gemm);
    set_each!(row_zero, column_sums, row_sums, column_zero, row_scale, column_scale, bias, residual
        => |offset, operand| arguments.set_block(offset, operand.map(&block)), from epilogue);
    for (row, &address) in gemm.activations.iter().enumerate() {
        arguments.set(offset_of!(GemmArgs, activations) + 8 * row, address);
    }
    for (index, word) in gemm.groups.words().into_iter().enumerate() {
        arguments.preset(offset_of!(GemmArgs, groups) + 4 * index, 4, word.into());
    }
    arguments.set_block(offset_of!(GemmArgs, partial), gemm.partial);
    arguments.set_block(offset_of!(GemmArgs, output), Some(output));

    let (scale, zero) = epilogue.quantize.map_or((1.0, 0), |(scale, zero)| (scale.0, zero));
    let floats = [
        (offset_of!(GemmArgs, low), epilogue.low.map_or(f32::NEG_INFINITY, |low| low.0)),
        (offset_of!(GemmArgs, high), epilogue.high.map_or(f32::INFINITY, |high| high.0)),
        (offset_of!(GemmArgs, output_scale), scale),
    ];
    floats.into_iter().for_each(|(offset, x)| arguments.preset(offset, 4, x.to_bits().into()));
    arguments.preset(offset_of!(GemmArgs, output_zero), 4, zero.into());
    arguments.preset(offset_of!(GemmArgs, output_type), 1, output_type as i64);
    arguments
}
