//! Running out of memory.

use std::alloc::{GlobalAlloc, Layout, System};
use std::io::{self, Write};

/// The system's allocator, but that a failure ends the command with a message and status 1.
///
/// The library returns an error when a tensor does not fit. This covers every other allocation,
/// whose failure would abort.
pub struct ExitWhenFull;

fn or_exit(data: *mut u8, bytes: usize) -> *mut u8 {
    if data.is_null() {
        // Neither call allocates.
        _ = writeln!(io::stderr(), "error: out of memory for {bytes} bytes");
        std::process::exit(1);
    }
    data
}

// SAFETY: each method returns what the system's allocator does, or never returns.
unsafe impl GlobalAlloc for ExitWhenFull {
    unsafe fn alloc(&self, layout: Layout) -> *mut u8 {
        // SAFETY: the contract is the same.
        or_exit(unsafe { System.alloc(layout) }, layout.size())
    }

    unsafe fn alloc_zeroed(&self, layout: Layout) -> *mut u8 {
        // SAFETY: the contract is the same.
        or_exit(unsafe { System.alloc_zeroed(layout) }, layout.size())
    }

    unsafe fn realloc(&self, data: *mut u8, layout: Layout, bytes: usize) -> *mut u8 {
        // SAFETY: the contract is the same.
        or_exit(unsafe { System.realloc(data, layout, bytes) }, bytes)
    }

    unsafe fn dealloc(&self, data: *mut u8, layout: Layout) {
        // SAFETY: the contract is the same.
        unsafe { System.dealloc(data, layout) }
    }
}
