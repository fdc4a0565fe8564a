//! Stopping a run from outside.

use std::cell::Cell;

use crate::{Result, ensure};

type Poll = Box<dyn FnMut() -> bool>;

thread_local! {
    static SHOULD_STOP: Cell<Option<Poll>> = const { Cell::new(None) };
}

/// Calls `run`. Any model that it runs on this thread asks `should_stop` between its steps, in
/// loops too, and fails as [`Cancelled`](crate::ErrorKind::Cancelled) once that says so.
///
/// `should_stop` is asked often, so it should be as cheap as reading a flag or a clock.
pub fn cancellable<T>(should_stop: impl FnMut() -> bool + 'static, run: impl FnOnce() -> T) -> T {
    struct Restore(Option<Poll>);
    impl Drop for Restore {
        fn drop(&mut self) {
            SHOULD_STOP.set(self.0.take());
        }
    }
    let _outer = Restore(SHOULD_STOP.replace(Some(Box::new(should_stop))));
    run()
}

/// Fails if the run has been [cancelled](cancellable).
pub fn check_cancelled() -> Result<()> {
    // It is taken out while it is asked, since a signal handler may run a model of its own.
    let Some(mut should_stop) = SHOULD_STOP.take() else { return Ok(()) };
    let stops = should_stop();
    SHOULD_STOP.set(Some(should_stop));
    ensure!(!stops, Cancelled, "the run was cancelled");
    Ok(())
}
