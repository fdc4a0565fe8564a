//! The questions that passes ask, and who answers them.
//!
//! A pass finds what is legal and a [`Heuristic`] chooses among that, so a choice changes speed
//! and never correctness.

#![forbid(unsafe_code)]

mod advisor;
mod cost_model;
mod question;

pub use advisor::{Advisor, Decision, Forced};
pub use cost_model::CostModel;
pub use question::{Answer, Heuristic, Question, Topic};
