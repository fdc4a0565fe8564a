//! What a session takes from its process. These tests measure the whole process, so they take
//! turns. `GRAPHC_CYCLES` sets the length of the long ones.

#![cfg(target_os = "linux")]

mod common;

use std::alloc::{GlobalAlloc, Layout, System};
use std::cell::Cell;
use std::fs;
use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};
use std::sync::{Mutex, MutexGuard, PoisonError};
use std::time::Duration;

use common::{WIDTH, tokens, transformer};
use graphc::{DType, Model, Options, Session, Tensor};

struct Counting;

#[global_allocator]
static ALLOCATOR: Counting = Counting;
static LIVE_BYTES: AtomicUsize = AtomicUsize::new(0);

thread_local! {
    static ALLOCATIONS: Cell<usize> = const { Cell::new(0) };
}

// SAFETY: it only counts what the system's allocator does.
unsafe impl GlobalAlloc for Counting {
    unsafe fn alloc(&self, layout: Layout) -> *mut u8 {
        ALLOCATIONS.set(ALLOCATIONS.get() + 1);
        LIVE_BYTES.fetch_add(layout.size(), Relaxed);
        // SAFETY: the contract is the same.
        unsafe { System.alloc(layout) }
    }

    unsafe fn dealloc(&self, data: *mut u8, layout: Layout) {
        LIVE_BYTES.fetch_sub(layout.size(), Relaxed);
        // SAFETY: the contract is the same.
        unsafe { System.dealloc(data, layout) }
    }
}

fn take_turn() -> MutexGuard<'static, ()> {
    static TURN: Mutex<()> = Mutex::new(());
    TURN.lock().unwrap_or_else(PoisonError::into_inner)
}

fn allocations(work: impl FnOnce()) -> usize {
    let before = ALLOCATIONS.get();
    work();
    ALLOCATIONS.get() - before
}

#[test]
fn running_into_the_callers_tensors_allocates_nothing_after_the_first_run() {
    let _turn = take_turn();
    for options in [Options::new().threads(1), Options::new().threads(2).open_dim("length")] {
        let session = Session::new(&transformer(false), &options).unwrap();
        let mut calls = [90, 7].map(|length| {
            (tokens(3, length, 0), Tensor::zeros(DType::F32, &[3, length, WIDTH]).unwrap())
        });
        let mut run_each = || {
            for (tokens, y) in &mut calls {
                let outputs = &mut [("y", y.view_mut().unwrap())];
                session.run_into(&[("tokens", tokens.view())], outputs).unwrap();
            }
        };
        assert!(allocations(&mut run_each) > 0);
        assert_eq!(allocations(run_each), 0);
    }
}

#[test]
fn decoding_allocates_only_when_the_state_outgrows_its_capacity() {
    let _turn = take_turn();
    for isa in graphc_kernels::host_isas() {
        let options = Options::new().isa(isa).carry("present.*", "past.*");
        let mut state = Session::new(&transformer(true), &options).unwrap().new_state();
        let (token, mut y) = (tokens(1, 1, 0), Tensor::zeros(DType::F32, &[1, 1, WIDTH]).unwrap());
        let mut decode = || {
            state
                .run_into(&[("tokens", token.view())], &mut [("y", y.view_mut().unwrap())])
                .unwrap();
        };
        (0..4).for_each(|_| decode());
        let allocating: Vec<_> = (4..500).filter(|_| allocations(&mut decode) > 0).collect();
        // The working memory grows in steps too.
        assert!(allocating.len() <= 10, "{isa}: {allocating:?}");
    }
}

/// The live bytes of the heap, and the number and bytes of the mappings that hold code.
fn footprint() -> [usize; 3] {
    let maps = fs::read_to_string("/proc/self/maps").unwrap();
    let bytes = |line: &str| {
        let mut ends = line.split(['-', ' ']).map(|end| usize::from_str_radix(end, 16).unwrap());
        let start = ends.next().unwrap();
        ends.next().unwrap() - start
    };
    let code: Vec<_> = maps.lines().filter(|line| line.contains(" r-x")).map(bytes).collect();
    drop(maps);
    [LIVE_BYTES.load(Relaxed), code.len(), code.iter().sum()]
}

fn resident_bytes() -> usize {
    let status = fs::read_to_string("/proc/self/status").unwrap();
    let line = status.lines().find_map(|line| line.strip_prefix("RssAnon:")).unwrap();
    line.split_whitespace().next().unwrap().parse::<usize>().unwrap() << 10
}

/// Runs `cycle` until memory has had the time to settle, and then many times more.
fn assert_levels_off(warming: usize, mut cycle: impl FnMut(usize)) {
    let cycles = std::env::var("GRAPHC_CYCLES").map_or(100, |text| text.parse().unwrap());
    (0..warming).for_each(&mut cycle);
    let (before, resident) = (footprint(), resident_bytes());
    (warming..warming + cycles).for_each(cycle);
    let (after, growth) = (footprint(), resident_bytes().saturating_sub(resident));
    println!("{cycles} cycles: {before:?} became {after:?}; {growth} more bytes are resident");
    // The test harness goes on allocating a little.
    assert!(after[0] <= before[0] + 4096 && after[1] <= before[1] && after[2] <= before[2]);
    assert!(growth < 16 << 20);
}

#[test]
fn compiling_and_dropping_leaves_nothing_behind() {
    let _turn = take_turn();
    // The weights are large enough to be mapped.
    let source = "gir 1
        dim rows = 2
        input x : f32[rows, 260]
        %w = constant f32[260, 260] splat(0.5)
        %y = matmul(%x, %w)
        output y = %y";
    let model = Model::from_gir(source).unwrap();
    assert_levels_off(3, |cycle| {
        let x = Tensor::zeros(DType::F32, &[1 + cycle % 50, 260]).unwrap();
        let session = Session::new(&model, &Options::new().threads(2)).unwrap();
        session.run(&[("x", x.view())]).unwrap();
    });
}

#[test]
fn memory_levels_off_as_shapes_change() {
    let _turn = take_turn();
    let session = Session::new(&transformer(false), &Options::new().threads(1)).unwrap();
    let mut rng = fastrand::Rng::with_seed(0);
    let first = [(1, 1), (8, 1), (1, 64), (8, 64)];
    assert_levels_off(first.len(), |cycle| {
        let (batch, length) =
            first.get(cycle).copied().unwrap_or((rng.usize(1..=8), rng.usize(1..=64)));
        session.run(&[("tokens", tokens(batch, length, 0).view())]).unwrap();
    });
}

/// How often each worker has been given a CPU, unless one has it or wants it now.
fn switches_of_sleeping_workers() -> Option<Vec<String>> {
    let tasks = fs::read_dir("/proc/self/task").unwrap();
    let statuses =
        tasks.filter_map(|task| fs::read_to_string(task.ok()?.path().join("status")).ok());
    let switches = |status: String| {
        let counts = status.lines().filter(|line| line.contains("ctxt_switches"));
        status.contains("(sleeping)").then(|| counts.collect())
    };
    statuses.filter(|status| status.starts_with("Name:\tgraphc-")).map(switches).collect()
}

#[test]
fn idle_workers_sleep_and_end_with_their_session() {
    let _turn = take_turn();
    let session = Session::new(&transformer(false), &Options::new().threads(4)).unwrap();
    session.run(&[("tokens", tokens(4, 100, 0).view())]).unwrap();
    let eventually = |holds: &dyn Fn() -> bool| (0..1000).any(|_| holds());
    let rests_with = |workers: usize| {
        let before = switches_of_sleeping_workers().filter(|all| all.len() == workers);
        std::thread::sleep(Duration::from_millis(50));
        before.is_some() && before == switches_of_sleeping_workers()
    };
    assert!(eventually(&|| rests_with(3)));
    drop(session);
    assert!(eventually(&|| rests_with(0)));
}

/// The rounding mode and the treatment of subnormals, as arithmetic shows them.
fn floating_point_mode() -> [u32; 4] {
    use std::hint::black_box as opaque;
    let third = opaque(1.0_f32) / opaque(3.0);
    let negative_third = opaque(-1.0_f32) / opaque(3.0);
    let subnormal = opaque(f32::MIN_POSITIVE) / opaque(4.0);
    [third, negative_third, subnormal, opaque(1e-40_f32) * opaque(1e10)].map(f32::to_bits)
}

#[test]
fn the_callers_floating_point_mode_is_left_alone() {
    let _turn = take_turn();
    let before = floating_point_mode();
    for isa in graphc_kernels::host_isas() {
        let options = Options::new().isa(isa).precision(graphc::Precision::Bf16);
        let session = Session::new(&transformer(false), &options).unwrap();
        session.run(&[("tokens", tokens(2, 9, 0).view())]).unwrap();
        assert_eq!(floating_point_mode(), before, "{isa}");
    }
}

#[test]
fn working_memory_goes_back_after_one_long_input() {
    let _turn = take_turn();
    let source = "gir 1
        dim n = 8
        input x : f32[n, 1]
        %up = constant f32[1, 256] random(1, -1.0, 1.0)
        %down = constant f32[256, 1] random(2, -1.0, 1.0)
        %wide = matmul(%x, %up)
        %y = matmul(%wide, %down)
        output y = %y";
    let options = Options::new().threads(1).open_dim("n");
    let session = Session::new(&Model::from_gir(source).unwrap(), &options).unwrap();
    let resident_after = |rows: usize, calls: usize| {
        let x = Tensor::zeros(DType::F32, &[rows, 1]).unwrap();
        (0..calls).for_each(|_| _ = session.run(&[("x", x.view())]).unwrap());
        resident_bytes()
    };
    let (before, long, after) =
        (resident_after(8, 1), resident_after(100_000, 1), resident_after(8, 40));
    assert!(
        long > before + (5 << 20) && after < before + (long - before) / 4,
        "{before} {long} {after}"
    );
}
