//! Any text either is refused, or is a graph that prints, parses back and runs.

#![no_main]

use graphc_fuzz::{exercise, limits, mutate};
use graphc_ir::text;

libfuzzer_sys::fuzz_target!(|source: &str| {
    let Ok(graph) = text::parse(source, None, limits()) else { return };
    let printed = text::print(&graph);
    assert_eq!(text::print(&text::parse(&printed, None, limits()).unwrap()), printed);
    exercise(&graph.into());
});

libfuzzer_sys::fuzz_mutator!(|data: &mut [u8], size: usize, most: usize, seed: u32| {
    mutate::with(mutate::text, (data, size, most, seed))
});
