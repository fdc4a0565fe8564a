//! What runs a compiled plan: the executor, memory, threads and packed weights.

mod code;
mod executable;
mod float_mode;
mod memory;
mod pool;
mod snapshot;
mod store;
mod weights;
mod workspace;

pub use code::{Code, NestFn, StepCode, kernel_entry};
pub use executable::{Executable, Observer};
pub use memory::Memory;
pub use pool::{Pool, available_threads};
pub use snapshot::Snapshot;
pub use store::{Stored, WeightStore};
pub use weights::Evaluator;
pub use workspace::Workspace;
