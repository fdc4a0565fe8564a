//! graphc behind ONNX Runtime's C API. Each module fills in the functions of one kind of object.

mod binding;
mod boundary;
mod environment;
mod memory;
mod metadata;
mod options;
mod run;
mod session;
mod status;
mod table;
mod types;
mod value;

use std::ffi::{c_int, c_void};
use std::sync::{LazyLock, Mutex, MutexGuard, PoisonError};

use graphc::internal::ONNX_RUNTIME_VERSION;

use crate::boundary::{Slot, c_string, slot};
use crate::table::{Api, VERSION};

/// A panic is reported to its caller, and leaves what these locks guard intact.
fn lock<T>(mutex: &Mutex<T>) -> MutexGuard<'_, T> {
    mutex.lock().unwrap_or_else(PoisonError::into_inner)
}

static API: LazyLock<Api> = LazyLock::new(|| {
    let mut api = Api::lacking();
    binding::fill(&mut api);
    environment::fill(&mut api);
    memory::fill(&mut api);
    metadata::fill(&mut api);
    options::fill(&mut api);
    run::fill(&mut api);
    session::fill(&mut api);
    status::fill(&mut api);
    types::fill(&mut api);
    value::fill(&mut api);
    api
});

/// `OrtApiBase`: `GetApi`, and then `GetVersionString`.
static BASE: LazyLock<[Slot; 2]> = LazyLock::new(|| {
    static RELEASE: LazyLock<std::ffi::CString> = LazyLock::new(|| c_string(ONNX_RUNTIME_VERSION));
    let get_api = |version: u32| match version {
        1..=VERSION => &raw const *API,
        _ => std::ptr::null(),
    };
    [slot(get_api), slot(|| RELEASE.as_ptr())]
});

/// The way into the API.
#[unsafe(no_mangle)]
pub extern "system" fn OrtGetApiBase() -> *const c_void {
    BASE.as_ptr().cast()
}

/// ONNX Runtime's only other export. It succeeds, since the CPU always runs the model.
#[unsafe(no_mangle)]
pub extern "system" fn OrtSessionOptionsAppendExecutionProvider_CPU(
    _options: *mut c_void,
    _uses_arena: c_int,
) -> *mut c_void {
    std::ptr::null_mut()
}
