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
mod timings;
mod train;
pub mod tuning;

use graphc_ir::{Result, ensure};

pub use advisor::{Advisor, Decision, Forced};
pub use autotune::Autotune;
pub use cost_model::CostModel;
pub use evaluate::{Evaluation, NEAR_ENOUGH, Regret, evaluate};
pub use learned::{Learned, Tree};
pub use question::{Answer, Heuristic, Question, Topic};
pub use timings::{Machine, Sample, Timings, TimingsWriter};
pub use train::{Training, train};

/// Refuses a file whose version is newer than `newest`. A spreadsheet may have made it a float.
fn check_version(subject: &str, version: f64, newest: u32) -> Result<()> {
    ensure!(version >= 1.0 && version.fract() == 0.0, Input, "{version} is not a version");
    ensure!(
        version <= f64::from(newest),
        Input,
        "{subject} version {version}, and this graphc reads up to {newest}; upgrade it"
    );
    Ok(())
}
