//! Keeps `fork` from happening while a thread is inside graphc, where it may hold a lock that the
//! child would then wait for in vain.

use std::sync::{PoisonError, RwLock};

use pyo3::prelude::*;

use crate::reports;

/// Work shares it, and a fork has it alone.
static GATE: RwLock<()> = RwLock::new(());

/// Does `work` without the GIL, and raises its warnings and its error.
pub fn detached<T: Send>(
    py: Python,
    work: impl Send + FnOnce() -> graphc::Result<T>,
) -> PyResult<T> {
    // The gate is left before the GIL is taken again, so work can always end while a fork waits.
    let outcome = py.detach(|| {
        let _working = GATE.read().unwrap_or_else(PoisonError::into_inner);
        work()
    });
    reports::raise_warnings(py)?;
    outcome.map_err(reports::exception)
}

/// Has each fork wait for the work of other threads to end, and hold back any more.
///
/// The hooks are the C library's, which run after all of Python's and with no Python code between
/// them. A hook of Python's would hold the gate while others wait for the GIL or for locks of
/// their own, whose holders may be waiting at the gate.
#[cfg(unix)]
pub fn guard_forks() -> std::io::Result<()> {
    use std::cell::Cell;
    use std::sync::RwLockWriteGuard;

    thread_local! {
        static FORKING: Cell<Option<RwLockWriteGuard<'static, ()>>> = const { Cell::new(None) };
    }
    extern "C" fn close() {
        // A module that is initialised twice has its hooks twice.
        let held = FORKING.take();
        FORKING.set(held.or_else(|| Some(GATE.write().unwrap_or_else(PoisonError::into_inner))));
    }
    extern "C" fn open() {
        FORKING.take();
    }
    // SAFETY: the hooks don't unwind, and stay valid since Python never unloads a module.
    match unsafe { libc::pthread_atfork(Some(close), Some(open), Some(open)) } {
        0 => Ok(()),
        code => Err(std::io::Error::from_raw_os_error(code)),
    }
}
