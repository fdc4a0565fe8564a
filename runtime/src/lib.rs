//! What runs a compiled plan: the executor, memory, threads and packed weights.

mod code;
mod control;
mod executable;
mod float_mode;
mod layout;
mod memory;
mod pack;
mod pool;
mod snapshot;
mod store;
mod workspace;

pub use code::{Code, NestFn, StepCode, kernel_entry};
pub use executable::{Executable, Observer, Policy, check_memory};
pub use memory::Memory;
pub use pack::pack;
pub use pool::{Pool, available_threads};
pub use snapshot::Snapshot;
pub use store::{Stored, WeightStore};
pub use workspace::Workspace;
