//! Stopping a run, by `RunOptions.terminate` or by Ctrl-C.
//!
//! A run can't take the GIL to look for signals, since a fork may hold that while it waits for the
//! run. So it watches a count of interrupts, and stops to let Python handle one.

use std::sync::atomic::{AtomicU8, AtomicUsize, Ordering::Relaxed};

use graphc::{ErrorKind, Result, cancellable};
use pyo3::prelude::*;
use pyo3::types::PyByteArray;

use crate::fork::detached;

/// `signal.signal` takes the counting handler out, so a long run puts it back after so many steps.
const STEPS_PER_CHECK: usize = 1024;

static INTERRUPTS: AtomicUsize = AtomicUsize::new(0);

/// What may stop a run: the byte behind `RunOptions.terminate`, and whether the thread is the one
/// that handles signals.
#[derive(FromPyObject)]
pub struct Stops<'py>(Option<Bound<'py, PyByteArray>>, bool);

/// Does `work` without the GIL until it ends or is stopped. If a signal's handler raises nothing,
/// the work begins again.
pub fn stoppable<T: Send>(
    py: Python,
    Stops(terminate, handles_signals): &Stops,
    mut work: impl Send + FnMut() -> Result<T>,
) -> PyResult<T> {
    let flag = terminate.as_ref().filter(|byte| !byte.is_empty());
    let (flag, handles_signals) =
        (flag.map(|byte| byte.data().expose_provenance()), *handles_signals);
    let is_terminated = move || {
        let Some(byte) = flag.map(std::ptr::with_exposed_provenance_mut) else { return false };
        // SAFETY: `terminate` outlives the run, and its one byte is private and never resized.
        unsafe { AtomicU8::from_ptr(byte) }.load(Relaxed) != 0
    };
    loop {
        let (seen, mut steps) = (INTERRUPTS.load(Relaxed), 0_usize);
        py.check_signals()?;
        let should_stop = move || {
            steps += 1;
            if handles_signals && steps.is_multiple_of(STEPS_PER_CHECK) {
                count_interrupts();
            }
            is_terminated() || (handles_signals && INTERRUPTS.load(Relaxed) != seen)
        };
        let outcome = detached(py, || match cancellable(should_stop, &mut work) {
            Err(error) if error.kind() == ErrorKind::Cancelled && !is_terminated() => Ok(None),
            outcome => outcome.map(Some),
        });
        if let Some(result) = outcome? {
            return Ok(result);
        }
    }
}

/// Puts a handler that counts in front of Python's for Ctrl-C, unless another has taken its place.
#[cfg(unix)]
pub fn count_interrupts() {
    /// The handler that was found first. Python has one, whatever function it is to call.
    static PYTHONS: AtomicUsize = AtomicUsize::new(0);
    extern "C" fn count(signal: libc::c_int) {
        // SAFETY: it was a handler without `SA_SIGINFO`, and so has this signature.
        let handler = unsafe {
            std::mem::transmute::<usize, extern "C" fn(libc::c_int)>(PYTHONS.load(Relaxed))
        };
        handler(signal);
        INTERRUPTS.fetch_add(1, Relaxed);
    }
    // SAFETY: zeros are a valid `sigaction`, and `count` does only what a handler may.
    unsafe {
        let mut action: libc::sigaction = std::mem::zeroed();
        libc::sigaction(libc::SIGINT, std::ptr::null(), &raw mut action);
        let found = action.sa_sigaction;
        let is_plain = ![libc::SIG_DFL, libc::SIG_IGN].contains(&found)
            && action.sa_flags & libc::SA_SIGINFO == 0;
        if is_plain
            && PYTHONS
                .compare_exchange(0, found, Relaxed, Relaxed)
                .err()
                .is_none_or(|first| first == found)
        {
            action.sa_sigaction = count as extern "C" fn(libc::c_int) as usize;
            libc::sigaction(libc::SIGINT, &raw const action, std::ptr::null_mut());
        }
    }
}

/// Elsewhere, Ctrl-C waits for the end of the run.
#[cfg(not(unix))]
pub fn count_interrupts() {}
