//! Memory, threads and packed weights.
