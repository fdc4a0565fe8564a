//! Keeps `fork` from happening while a thread is inside graphc, where it may hold a lock that the
//! child would then wait for in vain.

use std::cell::RefCell;
use std::sync::{PoisonError, RwLock, RwLockWriteGuard};

use pyo3::prelude::*;

use crate::reports;

/// Work shares it, and a fork has it alone.
static GATE: RwLock<()> = RwLock::new(());

thread_local! {
    static FORKING: RefCell<Option<RwLockWriteGuard<'static, ()>>> = const { RefCell::new(None) };
}

/// Does `work` without the GIL, and raises its warnings and its error.
pub fn detached<T: Send>(
    py: Python,
    work: impl Send + FnOnce() -> graphc::Result<T>,
) -> PyResult<T> {
    // The gate is left before the GIL is taken again, so a fork can wait for it with the GIL held.
    let outcome = py.detach(|| {
        let _working = GATE.read().unwrap_or_else(PoisonError::into_inner);
        work()
    });
    reports::raise_warnings(py)?;
    outcome.map_err(reports::exception)
}

/// Waits for the work of other threads to end, and holds back any more.
#[pyfunction]
pub fn await_idleness() {
    FORKING.set(Some(GATE.write().unwrap_or_else(PoisonError::into_inner)));
}

/// Undoes `await_idleness`, in the parent and in the child.
#[pyfunction]
pub fn allow_work() {
    FORKING.take();
}
