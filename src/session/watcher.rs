//! Looking on as a call runs.

use graphc_ir::{Result, Sizes};
use graphc_runtime::Snapshot;

use super::Compiled;
use crate::TensorView;

/// Is shown each segment and step of a call: to time it, to check it or to report on it.
pub trait Watcher {
    /// A segment is about to run on these inputs.
    fn segment(&mut self, compiled: &Compiled, inputs: &[TensorView], sizes: &Sizes) -> Result<()>;

    /// Data has broken a guess, and the call begins again with other segments.
    fn restart(&mut self) {}

    /// A step of that segment has ended.
    fn step(&mut self, _compiled: &Compiled, _index: usize, _snapshot: &Snapshot) -> Result<()> {
        Ok(())
    }
}
