//! Any text either is refused, or is a heuristic that answers, and can be written and read again.

#![no_main]

use std::sync::LazyLock;

use graphc_fuzz::mutate;
use graphc_heuristics::{Learned, Timings, evaluate};

static TIMINGS: LazyLock<Timings> = LazyLock::new(|| {
    Timings::parse(include_str!("../../heuristics/tests/samples/timings-1.csv")).unwrap()
});

libfuzzer_sys::fuzz_target!(|text: &str| {
    let Ok(learned) = Learned::parse(text) else { return };
    evaluate(&TIMINGS, &learned);
    assert_eq!(Learned::parse(&learned.to_json()).unwrap(), learned);
});

libfuzzer_sys::fuzz_mutator!(|data: &mut [u8], size: usize, most: usize, seed: u32| {
    mutate::with(mutate::text, (data, size, most, seed))
});
