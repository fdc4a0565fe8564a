//! The threads of another library's OpenMP runtime.
//!
//! Those spin for milliseconds after each of its ops, on the cores that workers of graphc's own
//! would need. So they do graphc's work too.

use std::ffi::{c_uint, c_void};
use std::path::Path;

type Body = extern "C" fn(*mut c_void);

/// `GOMP_parallel`, which the runtimes of GCC, LLVM and Intel all have.
type Parallel = unsafe extern "C" fn(Body, *mut c_void, c_uint, c_uint);

#[derive(Clone, Copy)]
pub struct OpenMp {
    parallel: Parallel,
    process: u32,
}

impl OpenMp {
    /// The runtime that a loaded `library` depends on, if there is one.
    #[cfg(unix)]
    pub fn of(library: &Path) -> Option<Self> {
        let path = std::ffi::CString::new(library.as_os_str().as_encoded_bytes()).ok()?;
        // SAFETY: nothing is loaded, so no initialiser runs. The handle is never closed, so the
        // function stays, and its name has had this signature since GCC 4.9.
        let parallel = unsafe {
            let handle = libc::dlopen(path.as_ptr(), libc::RTLD_LAZY | libc::RTLD_NOLOAD);
            if handle.is_null() {
                return None;
            }
            let address = libc::dlsym(handle, c"GOMP_parallel".as_ptr());
            std::mem::transmute::<*mut c_void, Option<Parallel>>(address)?
        };
        Some(Self { parallel, process: std::process::id() })
    }

    #[cfg(not(unix))]
    pub fn of(_: &Path) -> Option<Self> {
        None
    }

    /// After a fork it has not, and GCC's runtime would wait for them for ever.
    pub fn has_its_threads(&self) -> bool {
        self.process == std::process::id()
    }

    /// Calls `body` on this thread and on up to `threads - 1` others, and waits for them.
    pub fn parallel(self, threads: usize, mut body: &(dyn Fn() + Sync)) {
        extern "C" fn enter(body: *mut c_void) {
            // SAFETY: it is the argument below, which outlives the parallel region.
            unsafe { (*body.cast::<&(dyn Fn() + Sync)>())() }
        }
        // SAFETY: `enter` does not unwind, and `body` may be shared among threads.
        unsafe { (self.parallel)(enter, (&raw mut body).cast(), threads as c_uint, 0) }
    }
}
