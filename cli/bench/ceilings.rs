//! How fast this machine can compute and read memory, on a session's threads.

use std::collections::BTreeMap;
use std::hint::black_box;
use std::thread;
use std::time::{Duration, Instant};

use graphc::DType;
use graphc_passes::Settings;

pub(super) struct Ceilings {
    /// Operations per second, by the type of a microkernel's activations.
    pub arithmetic: BTreeMap<DType, f64>,
    /// Bytes per second, from beyond the caches.
    pub bandwidth: Option<f64>,
}

impl Ceilings {
    pub fn measure(settings: &Settings, dtypes: impl Iterator<Item = DType>) -> Self {
        let threads = settings.threads.min(graphc_runtime::available_threads());
        let peak =
            |dtype| on_threads(threads, |_| graphc_kernels::peak(settings.target.isa, dtype));
        Self {
            arithmetic: dtypes.filter_map(|dtype| Some((dtype, peak(dtype)?))).collect(),
            bandwidth: bandwidth(threads, settings.target.caches.l3),
        }
    }
}

/// The sum of the rates that `threads` reach at the same time.
fn on_threads(threads: usize, rate: impl Fn(usize) -> Option<f64> + Sync) -> Option<f64> {
    thread::scope(|scope| {
        let rate = &rate;
        let spawn = |index| thread::Builder::new().spawn_scoped(scope, move || rate(index)).ok();
        let workers: Vec<_> = (0..threads).map(spawn).collect();
        workers.into_iter().map(|worker| worker?.join().ok()?).sum()
    })
}

fn bandwidth(threads: usize, cache_bytes: usize) -> Option<f64> {
    const SPELL: Duration = Duration::from_millis(60);
    let bytes = cache_bytes.saturating_mul(8).clamp(64 << 20, 512 << 20);
    // Pages that were never written would all be the same page.
    let memory = graphc_ir::Tensor::build(DType::U8, &[bytes], |bytes| {
        bytes.fill(1);
        Ok(())
    });
    let (memory, half) = (memory.ok()?, bytes / threads / 2);
    on_threads(threads, |index| {
        let (first, second) = memory.bytes()[index * 2 * half..][..2 * half].split_at(half);
        let (start, mut read) = (Instant::now(), 0);
        while start.elapsed() < SPELL {
            // The C library compares with the widest loads that the CPU has.
            black_box(black_box(first) == second);
            read += 2 * half;
        }
        Some(read as f64 / start.elapsed().as_secs_f64())
    })
}
