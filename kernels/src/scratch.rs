//! The scratch memory that a kernel is given, cut into arrays.

use std::marker::PhantomData;

use graphc_plan::machine::Routine;

use crate::abi::BlockArgs;

/// What is left of a call's scratch memory.
pub struct Scratch<'a> {
    next: *mut u8,
    bytes: usize,
    memory: PhantomData<&'a mut [u8]>,
}

impl<'a> Scratch<'a> {
    /// # Safety
    /// `arguments` suit `routine`, whose second output is its scratch memory. Nothing else uses that.
    #[inline(always)]
    pub unsafe fn of(routine: Routine, arguments: &'a BlockArgs) -> Self {
        let [per_column, more] = routine.scratch_bytes();
        let bytes = per_column * arguments.columns + more;
        Self { next: arguments.outputs[1].data, bytes, memory: PhantomData }
    }

    /// An array of `count` elements that hold anything.
    ///
    /// # Safety
    /// Every pattern of bits is a `T`.
    #[inline(always)]
    pub unsafe fn take<T>(&mut self, count: usize) -> &'a mut [T] {
        let gap = self.next.addr().wrapping_neg() % graphc_plan::machine::CACHE_LINE;
        let (start, used) = (self.next.wrapping_add(gap), gap + count * size_of::<T>());
        self.bytes = self.bytes.checked_sub(used).expect("a routine asks for enough");
        self.next = self.next.wrapping_add(used);
        // SAFETY: the array is aligned, lies within the memory, and is handed out once.
        unsafe { std::slice::from_raw_parts_mut(start.cast(), count) }
    }
}
