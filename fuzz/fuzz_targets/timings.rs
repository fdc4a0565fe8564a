//! Any text either is refused, or is timings that a heuristic can be learned from.

#![no_main]

use graphc_heuristics::{Timings, train};

libfuzzer_sys::fuzz_target!(|text: &str| {
    Timings::parse(text).iter().for_each(|timings| _ = train(timings));
});
