//! Any text either is refused, or is a heuristic that can be written and read again.

#![no_main]

use graphc_heuristics::Learned;

libfuzzer_sys::fuzz_target!(|text: &str| {
    if let Ok(learned) = Learned::parse(text) {
        Learned::parse(&learned.to_json()).unwrap();
    }
});
