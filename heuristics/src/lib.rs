//! The questions that passes ask, and who answers them.
//!
//! A pass finds what is legal and a [`Heuristic`] chooses among that, so a choice changes speed
//! and never correctness. [`Timings`] of the choices [`train`] the [`Learned`] trees, and
//! [`evaluate`] any heuristic.

#![forbid(unsafe_code)]

mod advisor;
mod autotune;
mod cost_model;
pub mod effort;
mod evaluate;
mod learned;
mod question;
mod text_file;
mod timings;
mod train;
pub mod tuning;

pub use advisor::{Advisor, Decision, Forced};
pub use autotune::Autotune;
pub use cost_model::CostModel;
pub use evaluate::{Evaluation, NEAR_ENOUGH, Regret, evaluate};
pub use learned::{Learned, Tree};
pub use question::{Answer, Heuristic, Question, Topic};
pub use timings::{Machine, Sample, Timings, TimingsWriter};
pub use train::{Training, train};
