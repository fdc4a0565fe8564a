//! The loops of each kind of nest.

mod attention;
mod gemm;
mod memory;
mod microkernel;
mod program;

use graphc_plan::{Nest, RowLoop, Work};

use self::memory::Operands;
use self::program::ProgramCode;
use crate::emit::Emitter;

pub(crate) fn emit(e: &Emitter, nest: &Nest) {
    let operands = Operands::new(e, &nest.operands);
    match &nest.work {
        Work::Rows(work) => rows(e, &operands, work),
        Work::Gemm(work) => gemm::emit(e, &operands, work),
        Work::Attention(work) => attention::emit(e, &operands, work, &nest.counts()),
        Work::Iota(first) => e.repeat(operands.extent(0, 0), |index| {
            e.store(operands.element(0, &[index]), 8, e.dim(first) + index);
        }),
        Work::Host(_) => {}
    }
}

fn rows<'a>(e: &Emitter<'a>, operands: &Operands<'_, 'a>, work: &RowLoop) {
    let program = ProgramCode::new(e, operands, &work.program, work.block_extents());
    e.for_work_items(&work.counts(), |_, mut position| {
        let size = [0, 1].map(|side| {
            let axis = position.len() - 2 + side;
            let extent = e.dim(&work.extents[axis]);
            let Some(most) = work.block[side] else { return extent };
            position[axis] = position[axis] * most;
            memory::clipped(position[axis], most, extent)
        });
        program.run(&position, size);
    });
}
