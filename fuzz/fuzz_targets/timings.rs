//! Any text either is refused, or is timings from which a readable heuristic can be learned.

#![no_main]

use graphc_fuzz::mutate;
use graphc_heuristics::{Learned, Timings, evaluate, train};

libfuzzer_sys::fuzz_target!(|text: &str| {
    let Ok(timings) = Timings::parse(text) else { return };
    let (learned, _) = train(&timings);
    evaluate(&timings, &learned);
    assert_eq!(Learned::parse(&learned.to_json()).unwrap(), learned);
});

libfuzzer_sys::fuzz_mutator!(|data: &mut [u8], size: usize, most: usize, seed: u32| {
    mutate::with(mutate::text, (data, size, most, seed))
});
