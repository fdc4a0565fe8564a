//! A persistent thread pool for steps that take microseconds.
//!
//! Each thread has a *lane* of chunks, which covers the same part of the work in every step, so
//! data tends to stay in one core's cache. A thread that runs dry takes chunks from other lanes.
//! The caller waits for chunks and never for threads, so a sleeping or descheduled worker delays
//! nobody.

use std::ops::Range;
use std::sync::atomic::Ordering::{AcqRel, Acquire, Relaxed, Release, SeqCst};
use std::sync::atomic::{AtomicBool, AtomicPtr, AtomicUsize};
use std::sync::{Arc, Mutex};
use std::thread::{self, JoinHandle};
use std::time::{Duration, Instant};

use graphc_heuristics::tuning::threads::{POLLS, SPIN};

use crate::float_mode::FloatMode;

/// The threads that this process may use, given its affinity mask and cgroup quota.
pub fn available_threads() -> usize {
    thread::available_parallelism().map_or(1, usize::from)
}

struct ParallelFor<'a> {
    work: &'a (dyn Fn(usize, Range<usize>) + Sync),
    items: usize,
    chunks_per_lane: usize,
    /// The caller's, so that a result does not depend on which thread computes it.
    float_mode: FloatMode,
}

#[derive(Default)]
#[repr(align(128))]
struct Lane {
    /// The chunks that nobody has claimed. Claiming one keeps `job` alive until it is finished.
    unclaimed: AtomicUsize,
    job: AtomicPtr<()>,
    is_asleep: AtomicBool,
}

#[derive(Default)]
#[repr(align(128))]
struct Finished(AtomicUsize);

struct PoolInner {
    lanes: Box<[Lane]>,
    finished: Finished,
    is_closed: AtomicBool,
}

impl PoolInner {
    /// Runs chunks as `thread`, those of its own lane first, until none is left to claim.
    fn drain(&self, thread: usize) -> usize {
        let (lanes, mut count) = (self.lanes.len(), 0);
        for index in (thread..lanes).chain(0..thread) {
            let lane = &self.lanes[index];
            while let Ok(left) = lane.unclaimed.fetch_update(AcqRel, Relaxed, |n| n.checked_sub(1))
            {
                // SAFETY: the job was stored before this chunk was offered, and `Pool::run` keeps
                // it alive until the chunk is counted as finished, which happens after this call.
                let job = unsafe { &*lane.job.load(Relaxed).cast::<ParallelFor>() };
                let chunk = (index + 1) * job.chunks_per_lane - left;
                let chunks = (lanes * job.chunks_per_lane) as u128;
                let bound =
                    |chunk: usize| (job.items as u128 * chunk as u128).div_ceil(chunks) as usize;
                let items = bound(chunk)..bound(chunk + 1);
                if !items.is_empty() {
                    job.float_mode.adopt();
                    (job.work)(thread, items);
                }
                count += 1;
            }
        }
        count
    }

    fn serve(&self, thread: usize) {
        let lane = &self.lanes[thread];
        let has_work = || lane.unclaimed.load(SeqCst) > 0;
        while !self.is_closed.load(Acquire) {
            if poll(has_work, SPIN) {
                self.finished.0.fetch_add(self.drain(thread), Release);
            } else {
                lane.is_asleep.store(true, SeqCst);
                if !has_work() {
                    thread::park();
                }
                lane.is_asleep.store(false, Relaxed);
            }
        }
    }
}

/// Waits up to about `patience` for `is_ready`.
fn poll(is_ready: impl Fn() -> bool, patience: Duration) -> bool {
    let mut start = None;
    loop {
        for _ in 0..POLLS {
            if is_ready() {
                return true;
            }
            std::hint::spin_loop();
        }
        if start.get_or_insert_with(Instant::now).elapsed() > patience {
            return false;
        }
        thread::yield_now();
    }
}

/// Worker threads that help one caller at a time.
pub struct Pool {
    shared: Arc<PoolInner>,
    workers: Vec<JoinHandle<()>>,
    turn: Mutex<()>,
    process: u32,
}

impl Pool {
    /// A pool of `threads`, counting the caller. If the system refuses some, the rest do their work.
    pub fn new(threads: usize) -> Self {
        let shared = Arc::new(PoolInner {
            lanes: (0..threads.max(1)).map(|_| Lane::default()).collect(),
            finished: Finished::default(),
            is_closed: AtomicBool::new(false),
        });
        let spawn = |index: usize| {
            let shared = shared.clone();
            thread::Builder::new()
                .name(format!("graphc-{index}"))
                .spawn(move || shared.serve(index))
                .ok()
        };
        let workers = (1..threads).map_while(spawn).collect();
        Self { shared, workers, turn: Mutex::new(()), process: std::process::id() }
    }

    /// The number of threads, counting the caller.
    pub fn threads(&self) -> usize {
        self.shared.lanes.len()
    }

    /// Calls `work(thread, range)` on ranges that cover `0..items` once, and waits for them all.
    ///
    /// No two calls at a time get the same `thread`. While the pool serves another caller, this
    /// one works alone. The process aborts if `work` panics.
    pub fn run(
        &self,
        items: usize,
        chunks_per_lane: usize,
        work: &(dyn Fn(usize, Range<usize>) + Sync),
    ) {
        /// Unwinding would free the job under the other threads.
        extern "C" fn without_unwinding(
            work: &&(dyn Fn(usize, Range<usize>) + Sync),
            thread: usize,
            items: &Range<usize>,
        ) {
            work(thread, items.clone());
        }
        let Ok(_turn) = self.turn.try_lock() else { return work(0, 0..items) };
        let work = &|thread, items| without_unwinding(&work, thread, &items);
        let job = ParallelFor {
            work,
            items,
            chunks_per_lane: chunks_per_lane.max(1),
            float_mode: FloatMode::current(),
        };

        let shared = &*self.shared;
        shared.finished.0.store(0, Relaxed);
        for (index, lane) in shared.lanes.iter().enumerate().rev() {
            lane.job.store((&raw const job).cast_mut().cast(), Relaxed);
            lane.unclaimed.store(job.chunks_per_lane, SeqCst);
            if lane.is_asleep.load(SeqCst) && lane.is_asleep.swap(false, SeqCst) {
                self.workers[index - 1].thread().unpark();
            }
        }
        let others = shared.lanes.len() * job.chunks_per_lane - shared.drain(0);
        poll(|| shared.finished.0.load(Acquire) == others, Duration::MAX);
    }
}

impl Drop for Pool {
    fn drop(&mut self) {
        // A forked child has the handles but not the threads.
        if std::process::id() != self.process {
            return std::mem::forget(std::mem::take(&mut self.workers));
        }
        self.shared.is_closed.store(true, Release);
        self.workers.iter().for_each(|worker| worker.thread().unpark());
        self.workers.drain(..).for_each(|worker| _ = worker.join());
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn every_unit_runs_once_whoever_calls() {
        let pool = Pool::new(3);
        let call = || {
            for items in 0..200 {
                let runs: Vec<_> = (0..items).map(|_| AtomicUsize::new(0)).collect();
                pool.run(items, items % 4, &|thread, range| {
                    assert!(thread < 3);
                    runs[range].iter().for_each(|count| _ = count.fetch_add(1, Relaxed));
                });
                assert!(runs.iter().all(|count| count.load(Relaxed) == 1));
            }
        };
        thread::scope(|scope| (0..3).for_each(|_| _ = scope.spawn(call)));
    }

    #[test]
    fn idle_workers_fall_asleep_and_wake_for_work() {
        let pool = Pool::new(2);
        while !pool.shared.lanes[1].is_asleep.load(SeqCst) {
            thread::yield_now();
        }
        // Only two threads at once can pass it.
        let barrier = std::sync::Barrier::new(2);
        pool.run(2, 1, &|_, _| _ = barrier.wait());
    }
}
