//! Repeated timings.

use std::time::{Duration, Instant};

use graphc::Result;

const MOST_KEPT: usize = 1 << 16;

/// The times that one thing took. Of very many, an evenly spaced selection is kept.
#[derive(Default)]
pub(super) struct Samples {
    pub count: u64,
    /// One sample in `1 << halvings` is kept.
    halvings: u32,
    seconds: Vec<f32>,
}

impl Samples {
    /// Calls `run` at least once, and until `duration` is over.
    pub fn collect(duration: Duration, mut run: impl FnMut() -> Result<()>) -> Result<Self> {
        let (start, mut samples) = (Instant::now(), Self::default());
        let mut before = start;
        while samples.count == 0 || before - start < duration {
            run()?;
            let after = Instant::now();
            samples.push(after - before);
            before = after;
        }
        Ok(samples)
    }

    pub fn push(&mut self, time: Duration) {
        if self.seconds.len() == MOST_KEPT {
            self.seconds = self.seconds.iter().copied().step_by(2).collect();
            self.halvings += 1;
        }
        if self.count.trailing_zeros() >= self.halvings {
            self.seconds.push(time.as_secs_f32());
        }
        self.count += 1;
    }

    /// The seconds within which this share of the samples lie.
    pub fn quantile(&self, share: f64) -> f64 {
        let mut seconds = self.seconds.clone();
        let Some(last) = seconds.len().checked_sub(1) else { return 0.0 };
        let position = (last as f64 * share).round() as usize;
        f64::from(*seconds.select_nth_unstable_by(position, f32::total_cmp).1)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn thinning_keeps_the_count_and_the_quantiles() {
        let mut samples = Samples::default();
        (0..300_000).for_each(|second| samples.push(Duration::from_secs(second)));
        assert_eq!(samples.count, 300_000);
        assert!(samples.seconds.len() <= MOST_KEPT);
        assert_eq!(samples.quantile(0.0), 0.0);
        assert!((samples.quantile(0.5) - 150_000.0).abs() <= 8.0);
    }
}
