//! A thin layer over Cranelift's builder, in which loop nests read like loops.

mod arguments;
mod int;

use std::cell::RefCell;

use cranelift_codegen::ir::{
    AbiParam, Block, FuncRef, InstBuilder, MemFlagsData, Signature, StackSlot, Type, Value, types,
};
use cranelift_codegen::isa::{CallConv, TargetFrontendConfig};
use cranelift_frontend::FunctionBuilder;
use graphc_ir::{Dim, Factor, Sizes};
use graphc_plan::machine::Kernel;

pub(crate) use self::arguments::{Arguments, Strided};
pub(crate) use self::int::Int;
use self::int::{Inserter, IntForm};

/// The signature of a function that takes and returns this many 64-bit integers.
pub(crate) fn signature(convention: CallConv, parameters: usize, results: usize) -> Signature {
    let words = |count| vec![AbiParam::new(types::I64); count];
    Signature { params: words(parameters), returns: words(results), call_conv: convention }
}

/// A store that is the same in every iteration, and so is done once, on entry.
struct Preset {
    slot: StackSlot,
    offset: i32,
    ty: Type,
    bits: i64,
}

/// Emits one [`NestFn`](graphc_runtime::NestFn).
pub(crate) struct Emitter<'a> {
    builder: RefCell<FunctionBuilder<'a>>,
    parameters: Vec<Value>,
    symbols: &'a Sizes,
    kernels: &'a [(Kernel, FuncRef)],
    /// Does the presets, and so is filled last.
    prologue: Block,
    body: Block,
    presets: RefCell<Vec<Preset>>,
    scratch_bytes: RefCell<Dim>,
}

impl Inserter for Emitter<'_> {
    fn append(&self, emit: &mut dyn FnMut(&mut FunctionBuilder) -> Value) -> Value {
        emit(&mut self.builder.borrow_mut())
    }
}

impl<'a> Emitter<'a> {
    pub fn new(
        mut builder: FunctionBuilder<'a>,
        symbols: &'a Sizes,
        kernels: &'a [(Kernel, FuncRef)],
    ) -> Self {
        let [prologue, body] = [(); 2].map(|()| builder.create_block());
        builder.func.layout.append_block(prologue);
        builder.append_block_params_for_function_params(prologue);
        builder.switch_to_block(body);
        Self {
            parameters: builder.block_params(prologue).to_vec(),
            builder: RefCell::new(builder),
            symbols,
            kernels,
            prologue,
            body,
            presets: RefCell::default(),
            // Room for the report of a bad index.
            scratch_bytes: RefCell::new(64.into()),
        }
    }

    /// Ends the function, and returns the bytes of scratch memory that it needs.
    pub fn finish(self, config: TargetFrontendConfig) -> Dim {
        self.leave(0);
        let mut builder = self.builder.into_inner();
        builder.switch_to_block(self.prologue);
        for Preset { slot, offset, ty, bits } in self.presets.into_inner() {
            let bits = builder.ins().iconst(ty, bits);
            builder.ins().stack_store(types::I64, bits, slot, offset);
        }
        builder.ins().jump(self.body, &[]);
        builder.seal_all_blocks();
        builder.finalize(config);
        self.scratch_bytes.into_inner()
    }

    fn leave(&self, status: i64) {
        let mut builder = self.builder.borrow_mut();
        let status = builder.ins().iconst(types::I64, status);
        builder.ins().return_(&[status]);
    }

    pub fn int(&self, value: usize) -> Int<'_> {
        Int { code: self, form: IntForm::Known(value as i64) }
    }

    fn computed(&self, emit: impl FnOnce(&mut FunctionBuilder) -> Value) -> Int<'_> {
        Int { code: self, form: IntForm::Computed(emit(&mut self.builder.borrow_mut())) }
    }

    /// Word `index` of the table that is parameter `table`. It can be hoisted out of any loop.
    fn table_entry(&self, table: usize, index: usize) -> Int<'_> {
        let flags = MemFlagsData::trusted().with_readonly().with_can_move();
        self.computed(|b| b.ins().load(types::I64, flags, self.parameters[table], 8 * index as i32))
    }

    /// Where an operand starts.
    pub fn address(&self, operand: usize) -> Int<'_> {
        self.table_entry(0, operand)
    }

    pub fn dim(&self, dim: &Dim) -> Int<'_> {
        let factor = |factor: &Factor| match factor {
            Factor::Symbol(symbol) => self.table_entry(
                1,
                self.symbols.keys().position(|x| x == symbol).expect("it is declared"),
            ),
            Factor::Quotient(dividend, by) if dividend.is_surely_non_negative() => {
                self.dim(dividend) / *by as usize
            }
            Factor::Quotient(dividend, by) => self.dim(dividend).div_floor(*by as usize),
        };
        let zero = self.int(0);
        dim.terms().iter().fold(zero.constant(dim.constant_term()), |sum, term| {
            sum + term
                .factors
                .iter()
                .fold(zero.constant(term.coefficient), |product, x| product * factor(x))
        })
    }

    /// Sets aside scratch memory that starts on a cache line.
    pub fn scratch(&self, bytes: Dim) -> Int<'_> {
        let offset = self.scratch_bytes.replace_with(|used| &*used + bytes.div_ceil(64) * 64);
        self.computed(|_| self.parameters[2]) + self.dim(&offset)
    }

    /// Loads an integer of `size` bytes, and extends it with zeros.
    pub fn load<'e>(&'e self, address: Int<'e>, size: usize) -> Int<'e> {
        self.computed(|b| {
            let address = address.value(b);
            let value = b.ins().load(int_type(size), MemFlagsData::trusted(), address, 0);
            if size == 8 { value } else { b.ins().uextend(types::I64, value) }
        })
    }

    /// Stores the low `size` bytes of `value`.
    pub fn store(&self, address: Int, size: usize, value: Int) {
        let b = &mut *self.builder.borrow_mut();
        let (address, value) = (address.value(b), value.value(b));
        let value = if size == 8 { value } else { b.ins().ireduce(int_type(size), value) };
        b.ins().store(MemFlagsData::trusted(), value, address, 0);
    }

    /// Copies so many words of 8 bytes, which need not be aligned.
    pub fn copy_words(&self, from: Int, to: Int, words: i64) {
        let b = &mut *self.builder.borrow_mut();
        let (from, to, flags) = (from.value(b), to.value(b), MemFlagsData::new().with_notrap());
        for offset in (0..words as i32).map(|word| 8 * word) {
            let word = b.ins().load(types::I64, flags, from, offset);
            b.ins().store(flags, word, to, offset);
        }
    }

    /// Runs `body` for each index of `begin..end`.
    pub fn for_range<'e>(&'e self, begin: Int<'e>, end: Int<'e>, body: impl FnOnce(Int<'e>)) {
        match begin.known().zip(end.known()) {
            Some((begin, end)) if end <= begin => return,
            Some((first, end)) if end == first + 1 => return body(begin),
            _ => {}
        }
        let [header, inside, after] = [(); 3].map(|()| self.builder.borrow_mut().create_block());
        let jump_with = |index: Int| {
            let b = &mut *self.builder.borrow_mut();
            let index = index.value(b);
            b.ins().jump(header, &[index.into()]);
        };
        jump_with(begin);
        let index = self.computed(|b| {
            b.switch_to_block(header);
            b.append_block_param(header, types::I64)
        });
        self.branch(index.is_below(end), inside, after);
        body(index);
        jump_with(index + 1);
        self.builder.borrow_mut().switch_to_block(after);
    }

    /// Runs `body` for each index below `count`.
    pub fn repeat<'e>(&'e self, count: Int<'e>, body: impl FnOnce(Int<'e>)) {
        self.for_range(self.int(0), count, body);
    }

    /// Whether `holds` for some index below `count`.
    pub fn any<'e>(&'e self, count: Int<'e>, holds: impl FnOnce(Int<'e>) -> Int<'e>) -> Int<'e> {
        let found = self.builder.borrow_mut().declare_var(types::I64);
        let set = |value: Int| {
            let b = &mut *self.builder.borrow_mut();
            let value = value.value(b);
            b.def_var(found, value);
        };
        set(self.int(0));
        self.repeat(count, |index| set(self.computed(|b| b.use_var(found)) + holds(index)));
        self.computed(|b| b.use_var(found)).is_not(0)
    }

    /// Runs `body` for each work item that this call is given, with its index along each axis.
    pub fn for_work_items<'e>(&'e self, counts: &[Dim], body: impl FnOnce(Int<'e>, Vec<Int<'e>>)) {
        let [begin, end] = [3, 4].map(|position| self.computed(|_| self.parameters[position]));
        self.for_range(begin, end, |item| body(item.is(begin), self.unravel(item, counts)));
    }

    /// The index along each axis of row-major position `flat`.
    pub fn unravel<'e>(&'e self, mut flat: Int<'e>, extents: &[Dim]) -> Vec<Int<'e>> {
        let mut indices = vec![self.int(0); extents.len()];
        let mut axes = (0..extents.len()).filter(|&axis| extents[axis] != 1);
        let Some(outermost) = axes.next() else { return indices };
        for axis in axes.rev() {
            let extent = self.dim(&extents[axis]);
            let rest = flat / extent;
            (indices[axis], flat) = (flat - rest * extent, rest);
        }
        indices[outermost] = flat;
        indices
    }

    /// Ends the current block, and continues in `yes`.
    fn branch(&self, condition: Int, yes: Block, no: Block) {
        let b = &mut *self.builder.borrow_mut();
        let condition = condition.value(b);
        b.ins().brif(condition, yes, &[], no, &[]);
        b.switch_to_block(yes);
    }

    fn go_on(&self, after: Block, next: Block) {
        let b = &mut *self.builder.borrow_mut();
        b.ins().jump(after, &[]);
        b.switch_to_block(next);
    }

    pub fn either(&self, condition: Int, yes: impl FnOnce(), no: impl FnOnce()) {
        match condition.known() {
            Some(0) => no(),
            Some(_) => yes(),
            None => {
                let [first, second, after] =
                    [(); 3].map(|()| self.builder.borrow_mut().create_block());
                self.branch(condition, first, second);
                yes();
                self.go_on(after, second);
                no();
                self.go_on(after, after);
            }
        }
    }

    pub fn when(&self, condition: Int, body: impl FnOnce()) {
        self.either(condition, body, || {});
    }

    /// `index` counted from the start. The function fails if it lies outside `extent`.
    pub fn checked_index<'e>(&'e self, index: Int<'e>, extent: Int<'e>) -> Int<'e> {
        let [rare, failure, success] = [(); 3].map(|()| self.builder.borrow_mut().create_block());
        let unless_outside = |position: Int, otherwise: Block| {
            let is_outside = position.is_outside(extent);
            let b = &mut *self.builder.borrow_mut();
            let (is_outside, position) = (is_outside.value(b), position.value(b));
            b.ins().brif(is_outside, otherwise, &[], success, &[position.into()]);
            b.set_cold_block(otherwise);
            b.switch_to_block(otherwise);
        };
        unless_outside(index, rare);
        unless_outside(index + extent, failure);
        let report = self.computed(|_| self.parameters[2]);
        self.store(report, 8, index);
        self.store(report + 8, 8, extent);
        self.leave(1);
        self.computed(|b| {
            b.switch_to_block(success);
            b.append_block_param(success, types::I64)
        })
    }
}

fn int_type(size: usize) -> Type {
    Type::int_with_byte_size(size as u16).expect("elements have 1, 2, 4 or 8 bytes")
}
