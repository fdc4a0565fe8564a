//! Bounds on what a model may ask for.

use std::sync::LazyLock;

use crate::host_memory;

/// Bounds on what a model may ask for, so that a damaged or hostile file gets a quick error.
///
/// The defaults are well above what real models need.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Limits {
    /// The most axes of a tensor. Default: 32.
    pub rank: usize,
    /// The most nodes of a graph, after functions and loops are expanded. Default: 2,000,000.
    pub nodes: usize,
    /// The deepest nesting of subgraphs and functions. Default: 32.
    pub nesting: usize,
    /// The most trips of an unrolled loop. Default: 16,384.
    pub unrolling: usize,
    /// The most bytes of one tensor that is evaluated to find a shape. Default: 64 MiB.
    pub folding: usize,
    /// The most bytes of one compiled graph's weights, working memory and outputs together.
    /// Default: the machine's memory and swap, or the limit of the process's cgroup if that is less.
    pub memory: u64,
}

impl Default for Limits {
    fn default() -> Self {
        static MEMORY: LazyLock<u64> = LazyLock::new(|| host_memory::bytes().unwrap_or(256 << 30));
        Self {
            rank: 32,
            nodes: 2_000_000,
            nesting: 32,
            unrolling: 1 << 14,
            folding: 64 << 20,
            memory: *MEMORY,
        }
    }
}
