//! `OrtMemoryInfo` and `OrtAllocator`. All memory is the CPU's.

use std::ffi::{c_char, c_void};
use std::ptr::NonNull;

use crate::boundary::{Argument, New, Out, accept, c_string, release, slot};
use crate::status::{Code, Result, fail};
use crate::table::{Api, VERSION};

/// What the caller has said of some memory, to be told it again.
#[derive(Clone, Copy, PartialEq)]
pub struct MemoryInfo {
    allocator_type: i32,
    id: i32,
    memory_type: i32,
}

pub static CPU: MemoryInfo = MemoryInfo { allocator_type: 0, id: 0, memory_type: 0 };

type Allocate = unsafe extern "system" fn(*const Allocator, usize) -> *mut c_void;

/// The start of `OrtAllocator`, which callers may also define. Later versions have more after it.
#[repr(C)]
pub struct Allocator {
    version: u32,
    allocate: Allocate,
    free: unsafe extern "system" fn(*const Allocator, *mut c_void),
    info: unsafe extern "system" fn(*const Allocator) -> *const MemoryInfo,
}

/// An allocator with `Reserve`, and without the optional functions after that.
#[repr(C)]
struct WholeAllocator(Allocator, Allocate, [usize; 3]);

static DEFAULT: WholeAllocator = {
    unsafe extern "system" fn allocate(_: *const Allocator, len: usize) -> *mut c_void {
        // SAFETY: any size may be asked for.
        unsafe { libc::malloc(len) }
    }
    unsafe extern "system" fn free(_: *const Allocator, address: *mut c_void) {
        // SAFETY: the caller gives back what `allocate` gave, or null.
        unsafe { libc::free(address) }
    }
    extern "system" fn info(_: *const Allocator) -> *const MemoryInfo {
        &CPU
    }
    WholeAllocator(Allocator { version: VERSION, allocate, free, info }, allocate, [0; 3])
};

/// An allocator that a caller has given. Its functions may reach beyond [`Allocator`].
#[derive(Clone, Copy)]
pub struct Heap(NonNull<Allocator>);

impl Argument for Heap {
    type Raw = *mut Allocator;
    unsafe fn from_raw(raw: Self::Raw) -> Result<Self> {
        // SAFETY: it is the caller's promise.
        unsafe { NonNull::from_raw(raw) }.map(Self)
    }
}

impl Heap {
    pub fn is_default(self) -> bool {
        std::ptr::addr_eq(self.0.as_ptr(), &DEFAULT)
    }

    pub fn allocate(self, len: usize) -> Result<*mut c_void> {
        // SAFETY: the caller keeps the allocator alive.
        let address = unsafe { (self.0.as_ref().allocate)(self.0.as_ptr(), len) };
        if address.is_null() && len > 0 {
            return fail(Code::Fail, format!("out of memory for {len} bytes"));
        }
        Ok(address)
    }

    /// # Safety
    /// `address` is from this allocator, and is not used again.
    pub unsafe fn free(self, address: *mut c_void) {
        // SAFETY: the caller keeps the allocator alive.
        unsafe { (self.0.as_ref().free)(self.0.as_ptr(), address) }
    }

    /// Moves `items` into an array that the caller frees. It is null if there are none.
    pub fn array<T>(self, items: Vec<T>) -> Result<*mut T> {
        if items.is_empty() {
            return Ok(std::ptr::null_mut());
        }
        let array = self.allocate(size_of_val(&items[..]))?.cast::<T>();
        for (index, item) in items.into_iter().enumerate() {
            // SAFETY: the array has room for them all.
            unsafe { array.add(index).write_unaligned(item) };
        }
        Ok(array)
    }

    /// A copy of `text` that the caller frees.
    pub fn text(self, text: &str) -> Result<*mut c_char> {
        Ok(self.array(c_string(text).into_bytes_with_nul())?.cast())
    }
}

/// An object that only configures ONNX Runtime's own machinery. It has no bytes to free.
fn token(out: New<()>) -> Result {
    out.give(())
}

pub fn fill(api: &mut Api) {
    type Ignored = *mut c_void;
    api.CreateCpuMemoryInfo = slot(|allocator_type, memory_type, out: New<MemoryInfo>| {
        out.give(MemoryInfo { allocator_type, id: 0, memory_type })
    });
    api.CreateMemoryInfo =
        slot(|name: &str, allocator_type, id, memory_type, out: New<MemoryInfo>| match name {
            "Cpu" => out.give(MemoryInfo { allocator_type, id, memory_type }),
            _ => fail(Code::NotImplemented, format!("graphc has no {name} memory, only Cpu")),
        });
    api.CompareMemoryInfo =
        slot(|a: &MemoryInfo, b: &MemoryInfo, out: Out<i32>| out.set(if a == b { 0 } else { -1 }));
    api.MemoryInfoGetName =
        slot(|_: &MemoryInfo, out: Out<*const c_char>| out.set(c"Cpu".as_ptr()));
    api.MemoryInfoGetId = slot(|info: &MemoryInfo, out: Out<i32>| out.set(info.id));
    api.MemoryInfoGetMemType = slot(|info: &MemoryInfo, out: Out<i32>| out.set(info.memory_type));
    api.MemoryInfoGetType = slot(|info: &MemoryInfo, out: Out<i32>| out.set(info.allocator_type));
    // These three mean the CPU, its ordinary memory, and no vendor.
    api.MemoryInfoGetDeviceType = slot(|_: &MemoryInfo, out: Out<i32>| _ = out.set(0));
    api.MemoryInfoGetDeviceMemType = slot(|| 0_i32);
    api.MemoryInfoGetVendorId = slot(|| 0_i32);
    api.ReleaseMemoryInfo = release::<MemoryInfo>();

    api.GetAllocatorWithDefaultOptions = slot(|out: Out<&WholeAllocator>| out.set(&DEFAULT));
    api.CreateAllocator =
        slot(|_: Ignored, _: &MemoryInfo, out: Out<&WholeAllocator>| out.set(&DEFAULT));
    api.GetSharedAllocator = api.CreateAllocator;
    api.ReleaseAllocator = slot(|| ());
    api.AllocatorAlloc =
        slot(|heap: Heap, len, out: Out<*mut c_void>| out.set(heap.allocate(len)?));
    api.AllocatorFree = slot(|heap: Heap, address| -> Result {
        // SAFETY: it is the caller's promise.
        unsafe { heap.free(address) };
        Ok(())
    });
    api.AllocatorGetInfo = slot(|Heap(allocator): Heap, out: Out<*const MemoryInfo>| {
        // SAFETY: the caller keeps the allocator alive.
        out.set(unsafe { (allocator.as_ref().info)(allocator.as_ptr()) })
    });

    // A compiled plan lays out its own working memory and weights.
    api.CreateArenaCfg = slot(|_: usize, _: i32, _: i32, _: i32, out| token(out));
    api.CreateArenaCfgV2 = slot(|_: Ignored, _: Ignored, _: usize, out| token(out));
    api.CreatePrepackedWeightsContainer = slot(token);
    api.CreateAndRegisterAllocator = accept();
    api.RegisterAllocator = accept();
    api.UnregisterAllocator = accept();
}
