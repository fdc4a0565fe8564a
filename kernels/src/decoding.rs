//! What decoding narrow weights costs on this CPU.

use std::time::{Duration, Instant};

use graphc_ir::DType;
use graphc_plan::machine::{Encoding, Kernel, MAX_MR, Target};

use crate::abi::{Block, GemmArgs};

/// The panel of so many rows stays in L1 for every NR.
const K: usize = 64;

/// How many times longer the target's microkernel takes on bf16 weights than on f32 ones, for each
/// multiply-add. It is near 1 where shifts have ports of their own. Measuring takes about 0.1 ms.
pub fn decoding_slowdown(target: &Target) -> Option<f64> {
    const ROUNDS: usize = 12;
    const CALLS: usize = 4;
    let takes = |kernel: &Kernel, encoding| {
        (kernel.gemm().activations, kernel.gemm().packing.encoding) == (DType::F32, encoding)
    };
    let narrow =
        target.microkernels().filter(|it| takes(it, Encoding::BF16)).max_by_key(|it| it.isa)?;
    let (mr, packing) = (narrow.gemm().mr, narrow.gemm().packing);
    let is_its_twin =
        |wide: &Kernel| wide.isa == narrow.isa && wide.gemm().packing == packing.widened();
    let entries = [narrow, target.microkernels().find(is_its_twin)?].map(crate::entry);
    let [Some(narrow), Some(wide)] = entries else { return None };

    // Zeros are ordinary numbers in both encodings.
    let mut memory = vec![0.0_f32; (K + MAX_MR) * packing.nr + 16];
    let start = memory.as_ptr().align_offset(64);
    let (operands, results) = memory[start..].split_at_mut(K * packing.nr);
    let arguments = GemmArgs {
        rows: mr,
        columns: packing.nr,
        activations: [operands.as_ptr().cast(); MAX_MR],
        k: K,
        panel: operands.as_ptr().cast(),
        output: Block {
            data: results.as_mut_ptr().cast(),
            row_stride: 4 * packing.nr as isize,
            column_stride: 4,
        },
        ..GemmArgs::EMPTY
    };
    let mut fastest = [Duration::MAX; 2];
    for _ in 0..ROUNDS {
        for (entry, fastest) in [narrow, wide].into_iter().zip(&mut fastest) {
            let start = Instant::now();
            // SAFETY: this CPU runs both kernels, and the wide one takes at least as many rows.
            // `operands` holds a row of K and an f32 panel, and `results` a whole tile.
            (0..CALLS).for_each(|_| unsafe { entry((&raw const arguments).cast()) });
            *fastest = start.elapsed().min(*fastest);
        }
    }
    Some(fastest[0].div_duration_f64(fastest[1]))
}
