//! Any bytes either are refused, or are tensors within the memory limit that can be written and
//! read again.

#![no_main]

#[allow(dead_code)]
#[path = "../../cli/files/mod.rs"]
mod files;

use std::io::Cursor;

use files::{Budget, Format};
use itertools::Itertools;

const MEMORY: usize = 1 << 16;

libfuzzer_sys::fuzz_target!(|bytes: &[u8]| {
    for format in [Format::Npz, Format::Safetensors] {
        let read = |bytes: &[u8]| format.read(Cursor::new(bytes), Budget::new(MEMORY as u64));
        let Ok(tensors) = read(bytes) else { continue };
        assert!(tensors.iter().map(|(_, tensor)| tensor.bytes().len()).sum::<usize>() <= MEMORY);
        let named = tensors.iter().map(|(name, tensor)| (name.as_str(), tensor)).collect_vec();
        let mut written = Vec::new();
        if format.write(&mut written, &named).is_ok() {
            let again = read(&written).unwrap();
            assert!(again.len() == tensors.len() && again.iter().all(|x| tensors.contains(x)));
        }
    }
});
