//! What runs a compiled plan: the executor, memory, threads and packed weights.

mod code;
mod control;
mod cores;
mod executable;
mod float_mode;
mod fork;
mod journal;
mod layout;
mod memory;
mod pack;
mod pages;
mod pool;
mod sharing;
mod snapshot;
mod store;
mod workspace;

pub use code::{Code, NestFn, StackedCode, StepCode, kernel_entry};
pub use cores::available_threads;
pub use executable::{Executable, Observer, Policy, Run, check_memory};
pub use journal::Journal;
pub use memory::Memory;
pub use pack::pack;
pub use pages::Pages;
pub use pool::{Pool, with_guests};
pub use sharing::{DiskCache, Sharing};
pub use snapshot::Snapshot;
pub use store::{Stored, WeightStore};
pub use workspace::Workspace;
