//! Microkernels and their table.

pub mod abi;
