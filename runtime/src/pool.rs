//! A persistent thread pool for steps that take microseconds.
//!
//! Each thread has a *lane* of chunks, which covers the same part of the work in every step, so
//! data tends to stay in one core's cache. A thread that runs dry takes chunks from other lanes.
//! The caller waits for chunks and never for threads, so a sleeping or descheduled worker delays
//! nobody.
//!
//! The sessions of a process share their workers. A *team* of them helps one caller at a time, and
//! is started when a step first needs it, so a forked child gets one of its own. Callers that run
//! at once get further teams, as far as there are cores for those. A caller may also
//! bring a team of *guests*, which are the threads of another library.

use std::cell::RefCell;
use std::ops::Range;
use std::panic::{AssertUnwindSafe, catch_unwind, resume_unwind};
use std::sync::atomic::Ordering::{AcqRel, Acquire, Relaxed, Release, SeqCst};
use std::sync::atomic::{AtomicBool, AtomicPtr, AtomicUsize};
use std::sync::{Arc, Mutex, OnceLock, PoisonError, Weak};
use std::thread::{self, JoinHandle, Thread};
use std::time::{Duration, Instant};

use graphc_heuristics::tuning::threads::{POLLS, SPIN};

use crate::float_mode::FloatMode;
use crate::store::lock;
use crate::{available_threads, fork};

/// The low bits of [`Lane::offer`], which count chunks.
const CHUNK_BITS: u32 = 16;
const CHUNK_MASK: usize = (1 << CHUNK_BITS) - 1;

struct ParallelFor<'a> {
    work: &'a (dyn Fn(usize, Range<usize>) + Sync),
    items: usize,
    lanes: usize,
    chunks_per_lane: usize,
    /// The caller's, so that a result does not depend on which thread computes it.
    float_mode: FloatMode,
}

#[derive(Default)]
#[repr(align(128))]
struct Lane {
    /// The chunks that nobody has claimed, and above them the number of threads that may claim one.
    /// Claiming keeps `job` alive until the chunk is finished.
    offer: AtomicUsize,
    job: AtomicPtr<()>,
    is_asleep: AtomicBool,
    /// Known before it first sleeps.
    worker: OnceLock<Thread>,
}

impl Lane {
    fn wake(&self) {
        if self.is_asleep.load(SeqCst) && self.is_asleep.swap(false, SeqCst) {
            self.worker.get().into_iter().for_each(Thread::unpark);
        }
    }
}

#[derive(Default)]
#[repr(align(128))]
struct Finished(AtomicUsize);

/// What the threads of a team share.
struct Board {
    lanes: Box<[Lane]>,
    finished: Finished,
    is_closed: AtomicBool,
}

impl Board {
    fn new(threads: usize) -> Arc<Self> {
        Arc::new(Self {
            lanes: (0..threads).map(|_| Lane::default()).collect(),
            finished: Finished::default(),
            is_closed: AtomicBool::new(false),
        })
    }

    /// Offers the chunks of `job`, and waits for them. A board has one such caller at a time.
    fn run(&self, job: &ParallelFor) {
        self.finished.0.store(0, Relaxed);
        for lane in self.lanes[..job.lanes].iter().rev() {
            lane.job.store(std::ptr::from_ref(job).cast_mut().cast(), Relaxed);
            lane.offer.store(job.lanes << CHUNK_BITS | job.chunks_per_lane, SeqCst);
            lane.wake();
        }
        let others = job.lanes * job.chunks_per_lane - self.drain(0);
        poll(|| self.finished.0.load(Acquire) == others, Duration::MAX);
    }

    /// Has the workers stop serving.
    fn close(&self) {
        self.is_closed.store(true, SeqCst);
        self.lanes.iter().for_each(Lane::wake);
    }

    /// Runs chunks as `thread`, those of its own lane first, until none is left to claim.
    fn drain(&self, thread: usize) -> usize {
        let (lanes, mut count) = (self.lanes.len(), 0);
        // A worker that lingers from a wider job has no scratch memory in a narrower one.
        let claim =
            |offer| (offer & CHUNK_MASK > 0 && thread < offer >> CHUNK_BITS).then(|| offer - 1);
        for index in (thread..lanes).chain(0..thread) {
            let lane = &self.lanes[index];
            while let Ok(offer) = lane.offer.fetch_update(AcqRel, Relaxed, claim) {
                // SAFETY: the job was stored before this chunk was offered, and `Pool::run` keeps
                // it alive until the chunk is counted as finished, which happens after this call.
                let job = unsafe { &*lane.job.load(Relaxed).cast::<ParallelFor>() };
                let chunk = (index + 1) * job.chunks_per_lane - (offer & CHUNK_MASK);
                let chunks = (job.lanes * job.chunks_per_lane) as u128;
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
        lane.worker.get_or_init(thread::current);
        let is_wanted = || lane.offer.load(SeqCst) & CHUNK_MASK > 0 || self.is_closed.load(SeqCst);
        while !self.is_closed.load(Acquire) {
            if poll(is_wanted, SPIN) {
                self.finished.0.fetch_add(self.drain(thread), Release);
            } else {
                lane.is_asleep.store(true, SeqCst);
                if !is_wanted() {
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
struct Team {
    board: Arc<Board>,
    workers: Vec<JoinHandle<()>>,
    generation: usize,
}

impl Team {
    /// `threads` counts the caller. If the system refuses some, the rest do their work.
    fn start(threads: usize) -> Self {
        let board = Board::new(threads);
        let spawn = |index: usize| {
            let board = board.clone();
            thread::Builder::new()
                .name(format!("graphc-{index}"))
                .spawn(move || board.serve(index))
                .ok()
        };
        let workers = (1..threads).map_while(spawn).collect();
        Self { board, workers, generation: fork::generation() }
    }
}

impl Drop for Team {
    fn drop(&mut self) {
        // A forked child has the handles but not the threads.
        if fork::generation() != self.generation {
            return std::mem::forget(std::mem::take(&mut self.workers));
        }
        self.board.close();
        self.workers.drain(..).for_each(|worker| _ = worker.join());
    }
}

thread_local! {
    /// The board of this thread's guests. A step takes it out while it runs.
    static GUESTS: RefCell<Option<Arc<Board>>> = const { RefCell::new(None) };
}

/// Does `work` on this thread, with guests in place of the workers of any pool of up to `threads`.
///
/// `fork_join` calls its argument once on this thread and on each guest, and waits for them.
pub fn with_guests<T: Send>(
    threads: usize,
    fork_join: impl FnOnce(&(dyn Fn() + Sync)),
    work: impl FnOnce() -> T + Send,
) -> T {
    let (board, caller, arrivals) = (Board::new(threads), thread::current(), AtomicUsize::new(1));
    let (work, outcome) = (Mutex::new(Some(work)), Mutex::new(None));
    fork_join(&|| {
        if thread::current().id() == caller.id() {
            let outer = GUESTS.replace(Some(board.clone()));
            // A panic must not unwind through the other library, or leave its threads waiting.
            *lock(&outcome) = lock(&work).take().map(|work| catch_unwind(AssertUnwindSafe(work)));
            GUESTS.set(outer);
            board.close();
        } else if let thread = arrivals.fetch_add(1, Relaxed)
            && thread < threads
        {
            let own = FloatMode::current();
            board.serve(thread);
            own.adopt();
        }
    });
    let outcome = lock(&outcome).take().expect("`fork_join` calls its argument on this thread");
    outcome.unwrap_or_else(|panic| resume_unwind(panic))
}

/// The places for a process's teams. Whoever has locked one has its team.
struct Teams {
    cores: usize,
    places: Box<[Mutex<Option<Team>>]>,
}

impl Teams {
    fn new(cores: usize) -> Arc<Self> {
        fork::watch();
        Arc::new(Self { cores, places: (0..cores.div_ceil(2)).map(|_| Mutex::default()).collect() })
    }

    /// Those of the process. They end with the last pool, so that a library can be unloaded.
    fn shared() -> Arc<Self> {
        static SHARED: Mutex<Weak<Teams>> = Mutex::new(Weak::new());
        let mut shared = SHARED.lock().unwrap_or_else(PoisonError::into_inner);
        let teams = shared.upgrade().unwrap_or_else(|| Self::new(available_threads()));
        *shared = Arc::downgrade(&teams);
        teams
    }
}

/// A share in the threads of the process.
pub struct Pool {
    threads: usize,
    /// `None` for one thread.
    teams: Option<Arc<Teams>>,
}

impl Pool {
    /// A pool that spreads work over `threads`, counting the caller.
    pub fn new(threads: usize) -> Self {
        Self { threads: threads.max(1), teams: (threads > 1).then(Teams::shared) }
    }

    /// A pool that other tests can't keep busy.
    #[cfg(test)]
    pub(crate) fn apart(threads: usize, cores: usize) -> Self {
        Self { threads, teams: Some(Teams::new(cores)) }
    }

    /// The number of threads, counting the caller.
    pub fn threads(&self) -> usize {
        self.threads
    }

    /// Calls `work(thread, range)` on ranges that cover `0..items` once, and waits for them all.
    ///
    /// No two calls at a time get the same `thread`. While every team serves another caller, this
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
        let Some(teams) = &self.teams else { return work(0, 0..items) };
        let job = ParallelFor {
            work: &|thread, items| without_unwinding(&work, thread, &items),
            items,
            lanes: self.threads,
            chunks_per_lane: chunks_per_lane.clamp(1, CHUNK_MASK),
            float_mode: FloatMode::current(),
        };
        let are_enough = |board: &mut Arc<Board>| board.lanes.len() >= self.threads;
        if let Some(board) = GUESTS.with_borrow_mut(|guests| guests.take_if(are_enough)) {
            board.run(&job);
            return GUESTS.set(Some(board));
        }
        let affordable = &teams.places[..(teams.cores / self.threads).max(1)];
        let free = affordable.iter().find_map(|place| place.try_lock().ok());
        let Some(mut place) = free else { return work(0, 0..items) };
        place.take_if(|team| {
            team.board.lanes.len() < self.threads || team.generation != fork::generation()
        });
        place.get_or_insert_with(|| Team::start(self.threads)).board.run(&job);
    }
}

#[cfg(test)]
mod tests {
    use std::sync::Barrier;

    use super::*;

    /// Only `threads` at once can pass it.
    fn meet(pool: &Pool, barrier: &Barrier) {
        pool.run(pool.threads, 1, &|_, _| _ = barrier.wait());
    }

    #[test]
    fn every_unit_runs_once_on_a_thread_of_its_pool_whoever_calls() {
        let teams = Teams::new(4);
        let call = || {
            for items in 0..400 {
                let pool = Pool { threads: 2 + items % 3, teams: Some(teams.clone()) };
                let runs: Vec<_> = (0..items).map(|_| AtomicUsize::new(0)).collect();
                pool.run(items, items % 4, &|thread, range| {
                    assert!(thread < pool.threads);
                    runs[range].iter().for_each(|count| _ = count.fetch_add(1, Relaxed));
                });
                assert!(runs.iter().all(|count| count.load(Relaxed) == 1));
            }
        };
        thread::scope(|scope| (0..3).for_each(|_| _ = scope.spawn(call)));
    }

    #[test]
    fn idle_workers_fall_asleep_and_wake_for_work() {
        let (pool, barrier) = (Pool::apart(2, 2), Barrier::new(2));
        meet(&pool, &barrier);
        let place = &pool.teams.as_ref().unwrap().places[0];
        while !place.lock().unwrap().as_ref().unwrap().board.lanes[1].is_asleep.load(SeqCst) {
            thread::yield_now();
        }
        meet(&pool, &barrier);
    }

    #[test]
    fn guests_work_in_place_of_a_team_and_then_leave() {
        let (pool, barrier) = (Pool::apart(2, 2), Barrier::new(2));
        let fork_join = |all: &(dyn Fn() + Sync)| {
            thread::scope(|scope| {
                scope.spawn(all);
                all();
            });
        };
        with_guests(2, fork_join, || meet(&pool, &barrier));
        assert!(pool.teams.as_ref().unwrap().places[0].lock().unwrap().is_none());
    }

    #[test]
    fn callers_at_the_same_time_get_a_team_each_if_there_are_cores() {
        let (pool, barrier) = (Pool::apart(2, 4), Barrier::new(4));
        thread::scope(|scope| (0..2).for_each(|_| _ = scope.spawn(|| meet(&pool, &barrier))));
    }
}
