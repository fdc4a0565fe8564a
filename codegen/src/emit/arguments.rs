//! Kernel calls. Each has its arguments in a stack slot of its own.

use std::collections::BTreeMap;
use std::mem::offset_of;

use cranelift_codegen::ir::{InstBuilder, StackSlot, StackSlotData, StackSlotKind, types};
use graphc_kernels::abi::{Block, BlockArgs};
use graphc_plan::machine::{Argument, Formal, Kernel, Scalars};

use super::{Emitter, Int, Preset, int_type};

/// A [`Block`] of generated code.
#[derive(Clone, Copy)]
pub(crate) struct Strided<'e> {
    pub data: Int<'e>,
    pub row_stride: Int<'e>,
    pub column_stride: Int<'e>,
}

impl<'e> Strided<'e> {
    /// Rows of adjacent elements of `size` bytes.
    pub fn rows(data: Int<'e>, row_stride: Int<'e>, size: usize) -> Self {
        Self { data, row_stride, column_stride: data.constant(size as i64) }
    }

    /// Memory whose layout the kernel knows.
    pub fn opaque(data: Int<'e>) -> Self {
        Self::rows(data, data.constant(0), 0)
    }

    /// The block that starts at this row and column.
    pub fn at(self, row: Int<'e>, column: Int<'e>) -> Self {
        Self { data: self.data + row * self.row_stride + column * self.column_stride, ..self }
    }

    pub fn transposed(self) -> Self {
        Self { row_stride: self.column_stride, column_stride: self.row_stride, ..self }
    }
}

/// The argument struct of one call site. Each field is set once.
pub(crate) struct Arguments<'e, 'a> {
    emitter: &'e Emitter<'a>,
    slot: StackSlot,
}

impl<'e, 'a> Arguments<'e, 'a> {
    pub fn new<T>(emitter: &'e Emitter<'a>) -> Self {
        let data = StackSlotData::new(StackSlotKind::ExplicitSlot, size_of::<T>() as u32, 3);
        Self { emitter, slot: emitter.builder.borrow_mut().create_sized_stack_slot(data) }
    }

    /// Sets a field of `size` bytes to a constant.
    pub fn preset(&self, offset: usize, size: usize, bits: i64) {
        let bits = if size == 8 { bits } else { bits & ((1 << (8 * size)) - 1) };
        let preset = Preset { slot: self.slot, offset: offset as i32, ty: int_type(size), bits };
        self.emitter.presets.borrow_mut().push(preset);
    }

    /// Sets a field of 8 bytes.
    pub fn set(&self, offset: usize, value: Int) {
        if let Some(bits) = value.known() {
            return self.preset(offset, 8, bits);
        }
        let builder = &mut *self.emitter.builder.borrow_mut();
        let value = value.value(builder);
        builder.ins().stack_store(types::I64, value, self.slot, offset as i32);
    }

    pub fn set_block(&self, offset: usize, block: Option<Strided>) {
        let Strided { data, row_stride, column_stride } =
            block.unwrap_or(Strided::opaque(self.emitter.int(0)));
        self.set(offset + offset_of!(Block, data), data);
        self.set(offset + offset_of!(Block, row_stride), row_stride);
        self.set(offset + offset_of!(Block, column_stride), column_stride);
    }

    pub fn call(&self, kernel: Kernel) {
        let found = self.emitter.kernels.iter().find(|(declared, _)| *declared == kernel);
        let builder = &mut *self.emitter.builder.borrow_mut();
        let address = builder.ins().stack_addr(types::I64, self.slot, 0);
        builder.ins().call(found.expect("a nest lists its kernels").1, &[address]);
    }
}

impl Emitter<'_> {
    /// Calls a kernel that takes [`BlockArgs`]. The blocks that are not given are absent.
    pub fn call<'e>(
        &'e self,
        kernel: Kernel,
        [rows, columns]: [Int; 2],
        blocks: impl IntoIterator<Item = (Argument, Strided<'e>)>,
        scalars: Scalars,
    ) {
        let (arguments, blocks) = (Arguments::new::<BlockArgs>(self), BTreeMap::from_iter(blocks));
        arguments.set(offset_of!(BlockArgs, rows), rows);
        arguments.set(offset_of!(BlockArgs, columns), columns);
        let mut offsets = [offset_of!(BlockArgs, inputs), offset_of!(BlockArgs, outputs)];
        for Formal { argument, .. } in kernel.routine.signature() {
            let offset = &mut offsets[usize::from(argument.is_output())];
            arguments.set_block(*offset, blocks.get(&argument).copied());
            *offset += size_of::<Block>();
        }
        for (index, word) in scalars.words().into_iter().enumerate() {
            arguments.preset(offset_of!(BlockArgs, parameters) + 4 * index, 4, word.into());
        }
        arguments.call(kernel);
    }
}
