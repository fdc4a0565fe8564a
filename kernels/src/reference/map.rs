//! Maps that take one element at a time.

use std::mem::MaybeUninit;

use super::Portable;
use crate::abi::BlockArgs;

/// Computes `count` adjacent results from adjacent operands, none of which overlaps the results.
pub type MapFn = fn(results: *mut u8, operands: [*const u8; 3], count: usize);

/// The most elements in a run that needs an operand staged.
const STAGED: usize = 256;

/// A `Map` with operands and results of these sizes.
///
/// An operand that is repeated, or about to be overwritten, is first staged on the stack. So each
/// function needs only one simple loop, which the compiler can vectorise.
#[inline(never)]
pub unsafe fn map(arguments: &BlockArgs, sizes: &[usize], result_size: usize, run: MapFn) {
    let mut staging = MaybeUninit::<[[u64; STAGED]; 3]>::uninit();
    for row in 0..arguments.rows {
        for column in (0..arguments.columns).step_by(STAGED) {
            let count = STAGED.min(arguments.columns - column);
            let results = arguments.outputs[0].row::<u8>(row).wrapping_add(column * result_size);
            let mut operands = [std::ptr::null(); 3];
            for (index, (operand, &size)) in operands.iter_mut().zip(sizes).enumerate() {
                let block = arguments.inputs[index];
                let from = block.at::<u8>(row, column);
                // SAFETY: by the contract, the operand has these columns, or one if its stride is
                // 0. The staging buffer holds a run of any type.
                unsafe {
                    let staged = staging.as_mut_ptr().cast::<u64>().add(index * STAGED);
                    *operand = staged.cast();
                    if block.column_stride == 0 {
                        if column == 0 {
                            repeat(from, size, staged, count);
                        }
                    } else if from == results {
                        staged.cast::<u8>().copy_from_nonoverlapping(from, count * size);
                    } else {
                        *operand = from;
                    }
                }
            }
            run(results, operands, count);
        }
    }
}

/// `Lookup`.
pub unsafe fn look_up(_: Portable<1>, arguments: &BlockArgs) {
    /// So many results are stored at once.
    const WORD: usize = 8;
    let &BlockArgs { rows, columns, inputs: [x, table, ..], outputs: [y, ..], .. } = arguments;
    let words_end = if x.column_stride == 0 { 0 } else { columns - columns % WORD };
    // SAFETY: by the contract, the table has an entry for each byte, and both blocks have these
    // rows and columns. Each byte is read before its result is written.
    unsafe {
        let entry = |byte: u8| *table.data.add(byte.into());
        for row in 0..rows {
            for column in (0..words_end).step_by(WORD) {
                let from = x.row::<u8>(row).add(column);
                let word: [u8; WORD] = std::array::from_fn(|index| entry(*from.add(index)));
                *y.row::<u8>(row).add(column).cast() = word;
            }
            for column in words_end..columns {
                *y.row::<u8>(row).add(column) = entry(*x.at(row, column));
            }
        }
    }
}

/// Writes at least `count` copies of an element.
unsafe fn repeat(element: *const u8, size: usize, to: *mut u64, count: usize) {
    // SAFETY: the caller vouches for the element and for the room.
    unsafe {
        let word = match size {
            1 => u64::from(*element) * 0x0101_0101_0101_0101,
            2 => u64::from(*element.cast::<u16>()) * 0x0001_0001_0001_0001,
            4 => u64::from(*element.cast::<u32>()) * 0x0000_0001_0000_0001,
            _ => *element.cast(),
        };
        (0..(count * size).div_ceil(8)).for_each(|index| to.add(index).write(word));
    }
}
