//! Any bytes either are refused, or are tensors within the memory limit.

#![no_main]

const MEMORY: usize = 1 << 20;

libfuzzer_sys::fuzz_target!(|bytes: &[u8]| {
    for suffix in [".npz", ".safetensors"] {
        let file = tempfile::Builder::new().suffix(suffix).tempfile().unwrap();
        std::fs::write(&file, bytes).unwrap();
        for (_, tensor) in graphc::cli::read_tensors(file.path(), MEMORY as u64).unwrap_or_default()
        {
            assert!(tensor.shape().iter().product::<usize>() * tensor.dtype().size() <= MEMORY);
        }
    }
});
