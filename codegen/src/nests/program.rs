//! The calls of a program on one block.

use std::collections::{BTreeMap, HashMap};

use graphc_heuristics::tuning::rows::{GATHERED_RUN, LEAST_CALLED_COLUMNS, LONGEST_INLINE_ROW};
use graphc_ir::{DType, Dim};
use graphc_plan::machine::{Argument, Routine};
use graphc_plan::{Indexed, KernelCall, Place, Program};

use super::memory::Operands;
use crate::emit::{Emitter, Int, Strided};

/// A program, with its scratch memory set aside.
pub(super) struct ProgramCode<'e, 'a> {
    e: &'e Emitter<'a>,
    operands: &'e Operands<'e, 'a>,
    program: &'e Program,
    /// The places that are the same for every block.
    fixed: HashMap<Place, Strided<'e>>,
}

impl<'e, 'a> ProgramCode<'e, 'a> {
    /// Prepares for blocks of at most `[rows, columns]`.
    pub fn new(
        e: &'e Emitter<'a>,
        operands: &'e Operands<'e, 'a>,
        program: &'e Program,
        [rows, columns]: [Dim; 2],
    ) -> Self {
        let mut fixed = HashMap::new();
        // Maps gain more from rows that can be joined than from rows that start on cache lines.
        let is_dense = columns.as_constant().is_some()
            && program.calls.iter().all(|call| {
                let routine = call.kernel.routine;
                routine.is_elementwise() || matches!(routine, Routine::Window { .. })
            });
        for (index, temporary) in program.temporaries.iter().enumerate() {
            let row_bytes = match is_dense && !temporary.is_column {
                true => &columns * temporary.dtype.size(),
                false => temporary.row_bytes(&columns),
            };
            let size = if temporary.is_column { 0 } else { temporary.dtype.size() };
            let block = Strided::rows(e.scratch(&rows * &row_bytes), e.dim(&row_bytes), size);
            fixed.insert(Place::Temporary(index), block);
        }
        for &place in program.calls.iter().flat_map(|call| call.blocks.values()) {
            let memory = match place {
                Place::Taps(operand) => operands.tap_table(operand),
                Place::Extents(operand) => operands.extent_table(operand),
                Place::Scratch => {
                    let needs = program.calls.iter().map(|it| it.kernel.routine.scratch_bytes());
                    e.scratch(needs.map(|[per_column, more]| &columns * per_column + more).sum())
                }
                Place::Operand(_) | Place::Temporary(_) | Place::Table(_) => continue,
            };
            fixed.insert(place, Strided::opaque(memory));
        }
        Self { e, operands, program, fixed }
    }

    /// The block of `place` that starts at `position`.
    pub fn block(&self, place: Place, position: &[Int<'e>]) -> Strided<'e> {
        match place {
            Place::Operand(operand) => self.operands.block(operand, position),
            Place::Table(operand) => Strided {
                row_stride: self.operands.stride(operand, &self.operands.list[operand].window[0]),
                ..self.operands.block(operand, position)
            },
            Place::Temporary(_) | Place::Taps(_) | Place::Extents(_) | Place::Scratch => {
                self.fixed[&place]
            }
        }
    }

    /// Runs the program on the block at `position`, of `size` rows and columns.
    pub fn run(&self, position: &[Int<'e>], size: [Int<'e>; 2]) {
        for call in &self.program.calls {
            let block = |place| self.block(place, position);
            match call.indexed {
                Some(indexed) => self.call_indexed(call, indexed, position, size),
                None if call.is_column => self.call_on_column(call, size[0], block),
                None => self.call(call, size, block),
            }
        }
    }

    fn call(&self, call: &KernelCall, size: [Int<'e>; 2], block: impl Fn(Place) -> Strided<'e>) {
        let blocks = call.blocks.iter().map(|(&argument, &place)| (argument, block(place)));
        let blocks = BTreeMap::from_iter(blocks);
        let size = joined_rows(call, size, &blocks).unwrap_or(size);
        self.e.call(call.kernel, size, blocks, call.scalars);
    }

    /// The type of the elements at `place`.
    pub fn dtype(&self, place: Place) -> DType {
        match place {
            Place::Temporary(index) => self.program.temporaries[index].dtype,
            Place::Operand(x) | Place::Taps(x) | Place::Table(x) => self.operands.list[x].dtype,
            Place::Extents(_) => DType::U64,
            Place::Scratch => DType::U8,
        }
    }

    /// A map over one element per row. If those are adjacent it gets them as one row, in vectors.
    fn call_on_column(
        &self,
        call: &KernelCall,
        rows: Int<'e>,
        block: impl Fn(Place) -> Strided<'e>,
    ) {
        let has_stride =
            |place: &Place, stride: usize| block(*place).row_stride.known() == Some(stride as i64);
        let is_adjacent = |place: &Place| has_stride(place, self.dtype(*place).size());
        let is_flat = call.blocks.iter().all(|(argument, place)| {
            is_adjacent(place) || (!argument.is_output() && has_stride(place, 0))
        });
        if is_flat {
            return self.call(call, [self.e.int(1), rows], |place| block(place).transposed());
        }
        self.call(call, [rows, self.e.int(1)], |place| {
            let Strided { data, row_stride, .. } = block(place);
            Strided::rows(data, row_stride, self.dtype(place).size())
        });
    }

    /// A gather or scatter: one call for each row, or inline copies of short rows or of elements.
    fn call_indexed(
        &self,
        call: &KernelCall,
        indexed: Indexed,
        position: &[Int<'e>],
        [rows, columns]: [Int<'e>; 2],
    ) {
        let (e, operands) = (self.e, self.operands);
        let axis = &operands.list[indexed.operand].window[0];
        let indices = operands.block(indexed.indices, position);
        // Checks the index there, and gives the block that each place has from there on.
        let from = |row: Int<'e>, column: Int<'e>| {
            let index =
                e.checked_index(e.load(indices.at(row, column).data, 8), e.dim(&axis.extent));
            let shift = index * operands.stride(indexed.operand, axis);
            move |place: Place| {
                let block = self.block(place, position).at(row, column);
                if place == Place::Operand(indexed.operand) {
                    Strided { data: block.data + shift, ..block }
                } else {
                    block
                }
            }
        };
        let is_short = columns.known().is_some_and(|columns| columns < LEAST_CALLED_COLUMNS);
        let words = |size: usize| {
            let is_adjacent =
                |&it| self.block(it, position).column_stride.known() == Some(size as i64);
            let suits =
                indices.column_stride.known() == Some(0) && call.blocks.values().all(is_adjacent);
            let bytes = columns.known()?.checked_mul(size as i64)?;
            (suits && bytes % 8 == 0 && (8..=LONGEST_INLINE_ROW).contains(&bytes))
                .then_some(bytes / 8)
        };
        let ends = |row, column| {
            let block = from(row, column);
            [Argument::X, Argument::Y].map(|it| block(call.blocks[&it]).data)
        };
        e.repeat(rows, |row| match call.kernel.routine {
            Routine::Copy { size } if let Some(words) = words(size) => {
                let [source, target] = ends(row, e.int(0));
                e.copy_words(source, target, words);
            }
            Routine::Copy { size } if is_short || indices.column_stride.known() != Some(0) => {
                let copy = |column| {
                    let [source, target] = ends(row, column);
                    e.store(target, size, e.load(source, size));
                };
                let runs = if is_short { e.int(0) } else { columns / GATHERED_RUN };
                e.repeat(runs, |run| {
                    (0..GATHERED_RUN).for_each(|column| copy(run * GATHERED_RUN + column))
                });
                e.for_range(runs * GATHERED_RUN, columns, copy);
            }
            _ => e.when(columns.is_not(0), || {
                self.call(call, [e.int(1), columns], from(row, e.int(0)))
            }),
        });
    }
}

/// The size of a map's block as one row, if each of its rows starts where the last ended. Starting a
/// row costs as much as several vectors, which is all that a tile or a pixel of few channels has.
fn joined_rows<'e>(
    call: &KernelCall,
    [rows, columns]: [Int<'e>; 2],
    blocks: &BTreeMap<Argument, Strided<'e>>,
) -> Option<[Int<'e>; 2]> {
    let strides = |block: &Strided| block.row_stride.known().zip(block.column_stride.known());
    let (row, column) = strides(blocks.get(&Argument::Y)?)?;
    let width = row.checked_div(column)?;
    let has_width = |block| strides(block).is_some_and(|(row, column)| row == column * width);
    let may_join = call.kernel.routine.is_elementwise() && rows.known() != Some(1);
    (may_join && blocks.values().all(has_width)).then(|| {
        let is_full = columns.is(columns.constant(width));
        [is_full.choose(1, rows), is_full.choose(rows * columns, columns)]
    })
}
