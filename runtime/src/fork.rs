//! Counting forks, which is cheaper than asking for the process's id at every step.

use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};

static IN_PARENT: AtomicUsize = AtomicUsize::new(0);
static IN_CHILD: AtomicUsize = AtomicUsize::new(0);

/// Starts counting. The counts mean nothing before that.
pub(crate) fn watch() {
    #[cfg(unix)]
    {
        extern "C" fn in_parent() {
            IN_PARENT.fetch_add(1, Relaxed);
        }
        extern "C" fn in_child() {
            IN_CHILD.fetch_add(1, Relaxed);
        }
        static HOOKS: std::sync::Once = std::sync::Once::new();
        // SAFETY: the hooks only count. The C library drops them if this library is unloaded.
        HOOKS.call_once(|| unsafe {
            libc::pthread_atfork(None, Some(in_parent), Some(in_child));
        });
    }
}

/// It changes in a child, which has none of its parent's threads.
pub(crate) fn generation() -> usize {
    IN_CHILD.load(Relaxed)
}

/// It changes on both sides of a fork.
pub(crate) fn count() -> usize {
    IN_PARENT.load(Relaxed) + generation()
}
