//! What generated code runs on: memory, threads and packed weights.

mod float_mode;
mod memory;
mod pool;
mod store;

pub use memory::Memory;
pub use pool::{Pool, available_threads};
pub use store::{Stored, WeightStore};
