//! Plans to native code.
//!
//! Cranelift compiles one function for each distinct loop nest of a plan, with its extents and
//! strides as constants. An [`Executable`] owns those functions and calls them in turn.

mod code;
mod emit;
mod executable;
mod nests;
mod tensors;
mod weights;
mod workspace;

pub use code::{Code, Listing, listing};
pub use executable::{Executable, Observer};
pub use tensors::Snapshot;
pub use weights::Evaluator;
pub use workspace::Workspace;
