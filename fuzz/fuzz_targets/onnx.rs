//! Any bytes either are refused, or are a model that specialises and runs.

#![no_main]

use graphc_fuzz::{exercise, limits, mutate};

libfuzzer_sys::fuzz_target!(|bytes: &[u8]| {
    graphc_onnx::from_bytes(bytes, None, &limits()).iter().for_each(exercise);
});

libfuzzer_sys::fuzz_mutator!(|data: &mut [u8], size: usize, most: usize, seed: u32| {
    mutate::with(mutate::message, (data, size, most, seed))
});
