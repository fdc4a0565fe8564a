//! Microkernels and their table.
//!
//! A kernel is a row of the [`table`]: a description, which exists on every architecture, and an
//! [`entry`] point, which is handed out only on a CPU that can run it. [`abi`] says how to call it.
//!
//! | module | holds |
//! |---|---|
//! | `simd` | the vector trait, and the tokens that prove a CPU feature |
//! | `vector` | kernels written once over that trait |
//! | `gemm` | what all microkernels share, and weight packing |
//! | `reference`, `x86`, `aarch64` | each one's rows, vectors and inner loops |

#[macro_use]
mod simd;
#[macro_use]
mod table;
#[macro_use]
mod vector;
#[macro_use]
mod gemm;

mod aarch64;
pub mod abi;
mod decoding;
mod host;
mod matrix;
mod memory;
mod peak;
mod reference;
mod scratch;
mod x86;

pub use decoding::decoding_slowdown;
pub use host::{host_caches, host_isas};
pub use peak::peak;
pub use table::{entry, table, target};
