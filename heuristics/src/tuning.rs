//! Every constant that was tuned by timing, with its reason. None changes a result's bounds.
//!
//! The [cost model](crate::CostModel) and the [estimates of effort](crate::effort) have theirs
//! beside their formulas. What is unrolled inside a kernel belongs to that kernel.

/// Matmuls and convs.
pub mod gemm {
    use graphc_plan::machine::Caches;

    /// The candidates for MC. Each is a multiple of every MR in use, but for 5.
    pub const MC: [usize; 3] = [96, 384, 1536];

    /// The candidates for KC. A shorter block would reload its accumulators too often.
    pub const KC: [usize; 3] = [1024, 512, 256];

    /// KC is a multiple of this, so that each block of f32 activations starts on a cache line.
    pub const KC_MULTIPLE: usize = 16;

    /// The rows of a KV cache's page, about. A page is a work item while decoding, and a branch of a
    /// state copies the last one.
    pub const PAGE_TOKENS: usize = 256;

    /// From this many rows, widening a panel once beats widening it in every microkernel call.
    pub const WIDEN_FROM_ROWS: usize = 24;

    /// A microkernel that decodes its weights does so for free if it is less than this many times
    /// slower. Where shifts share their ports with multiply-adds, it is 1.08 to 1.17.
    pub const FREE_DECODING: f64 = 1.05;

    /// The tiles in a run of pixels that is worth a pass over a conv's weights.
    pub const LEAST_RUN_TILES: usize = 4;

    /// With this many panels for each thread, an uneven share costs less than cutting the rows.
    pub const PLENTY_OF_PANELS: usize = 8;

    /// Reading so many weights in each thread costs as much as moving one activation between cores.
    pub const WEIGHTS_PER_MOVED: usize = 2;

    /// Up to so many rows take as long as reading their weights does.
    pub const MOST_STREAMING_ROWS: usize = 8;

    /// The window in which such rows prefetch weights that come from memory. A wider one is read
    /// faster, but a thread that has only a share of the weights fetches past its end.
    pub fn prefetch_window(weight_bytes: usize, threads: usize) -> usize {
        const WIDEST: usize = 64 << 10;
        match threads {
            1 => WIDEST,
            _ => (weight_bytes / threads / 16).next_power_of_two().clamp(LEAST_LOOKAHEAD, WIDEST),
        }
    }

    /// How far ahead they prefetch weights that are in cache, which only has to cover the latency.
    /// Those go in order, since working out the streams' addresses would take longer than reading.
    pub const LEAST_LOOKAHEAD: usize = 8 << 10;

    /// Smaller groups of quantised weights take as much room as f32, with their headers and padding.
    pub const LEAST_GROUP: usize = 4;

    /// Rows of bytes that are split take all of K at once, so a longer panel would leave L2. Padding
    /// never crosses this.
    pub const LONGEST_SPLIT_ROW: usize = 1 << 14;

    /// With fewer channels, copying and splitting a conv's windows costs more than words would.
    pub const LEAST_IM2COL_CHANNELS: usize = 64;

    /// Likewise with fewer outputs, over which that cost is spread.
    pub const LEAST_IM2COL_OUTPUTS: usize = 256;

    /// Each tap is a step of its own, and a copy of the input.
    pub const MOST_IM2COL_TAPS: usize = 9;

    /// With a smaller K left, the pool of `split-taps` costs more than the multiplications saved.
    pub const LEAST_SPLIT_K: usize = 16;

    /// `split-taps` gives each tap of a filter a call of its own, so more take too long to compile.
    pub const MOST_FILTER_TAPS: usize = 512;

    /// Whether a model's weights come from memory in every run, so that narrowing them pays.
    pub fn streams_weights(f32_bytes: usize, caches: Caches) -> bool {
        f32_bytes > caches.l3 / 2
    }

    /// Whether one layer's weights stay in L2 beside its activations.
    pub fn keeps_weights(bytes: usize, caches: Caches) -> bool {
        bytes <= caches.l2 / 2
    }

    /// The microkernel calls down a block of queries. Taller blocks reuse keys and values that
    /// don't fit L2, and shorter ones keep their scores in L1.
    pub fn attention_tiles(head_bytes: usize, caches: Caches) -> usize {
        if head_bytes <= caches.l2 * 3 / 4 { 2 } else { 8 }
    }
}

/// Winograd's method. Costs are in the time of one multiply-add.
pub mod winograd {
    /// Transforming one channel of one patch: in cache, and through main memory.
    pub const TRANSFORM: [f64; 2] = [900.0, 2500.0];

    /// Fetching one weight from memory.
    pub const FETCH: f64 = 16.0;

    /// Integer multiply-adds are faster, and their transforms are not.
    pub const INTEGER_TRANSFORM: f64 = 1.5;

    /// The share of the last cache that transformed patches can count on.
    pub const CACHE_SHARE: f64 = 0.25;

    /// It must come to less than this share of a direct conv, since it takes more memory.
    pub const MOST_COST: f64 = 0.75;
}

/// Programs of elementwise and row ops.
pub mod rows {
    /// The elements of a block that passes from call to call, so that it stays in L1.
    pub const STRIP: usize = 1024;

    /// The elements of a block that one call handles: enough to hide the call, few enough to share.
    pub const SLAB: usize = 16 << 10;

    /// The side of a block in which some operand is transposed: whole cache lines both ways.
    pub const TRANSPOSED_SIDE: usize = 64;

    /// An axis shorter than this wastes most of a call.
    pub const SHORT: usize = 8;

    /// Row kernels overlap the latencies of up to this many rows.
    pub const OVERLAPPED_ROWS: usize = 16;

    /// An FFT makes its tables in each call, which takes as long as two rows. So many rows hide that.
    pub const FFT_ROWS: usize = 32;

    /// Long rows make blocks of at most so many points, so that threads can share a few of them.
    pub const FFT_POINTS: usize = 256 << 10;

    /// An f64 matmul packs its second operand in each call. So many rows hide that.
    pub const DOUBLE_MATMUL_ROWS: usize = 96;

    /// Up to this length, a DFT is faster as a matmul, since an FFT can't fill its vectors.
    pub const LONGEST_DFT_BY_MATMUL: usize = 128;

    /// Suppression leaves room for so many boxes of a class, even if there are fewer. That costs
    /// microseconds, and spares a compilation when their number crosses the limit.
    pub const MOST_SPARE_BOXES: usize = 4096;

    /// Selecting the first few of a row beats sorting it if it has so many elements for each.
    pub const LEAST_ROW_PER_SELECTED: usize = 4;

    /// A pixel's channels are read from their planes in so many times what transposing them takes.
    pub const PLANAR_READ: usize = 2;

    /// The most ops in one step, which bounds its code and its scratch memory.
    pub const MOST_FUSED: usize = 48;

    /// Fewer cheap maps of a byte than this run faster in vectors than a lookup does.
    pub const LEAST_LOOKED_UP: usize = 5;

    /// Rows shorter than this are gathered inline, since a call would cost more than the copy.
    pub const LEAST_CALLED_COLUMNS: i64 = 8;

    /// Rows of whole words are gathered inline up to so many bytes. Their cache misses then overlap.
    pub const LONGEST_INLINE_ROW: i64 = 128;

    /// An inline gather copies so many elements in each trip of its loop, which costs as much as one.
    pub const GATHERED_RUN: usize = 4;

    /// A norm runs down its source's columns from this many, which fill the widest vector.
    pub const LEAST_COLUMNS_ACROSS: i64 = 16;

    /// An attention mask of a fixed size up to this is cheaper to store than to recompute.
    pub const LARGEST_STORED_MASK: usize = 1 << 18;
}

/// Sharing work among threads.
pub mod threads {
    use std::time::Duration;

    /// With symbolic dimensions, calls unlike the hinted one use threads from this many cycles.
    pub const FROM_CYCLES: i64 = 8000;

    /// A thread's share of a step is cut into chunks of at least this many cycles, so that others
    /// can take some over without claiming costing more than it saves.
    pub const CHUNK_CYCLES: i64 = 100_000;

    /// More chunks than this balance no better.
    pub const MOST_CHUNKS: i64 = 8;

    /// An idle worker spins this long, which outlasts the gap between two steps or two calls.
    pub const SPIN: Duration = Duration::from_micros(500);

    /// A waiting thread polls this often before it yields to others on its core.
    pub const POLLS: usize = 256;
}

/// Weights that processes share.
pub mod sharing {
    /// A smaller weight is made sooner than a file is opened, and would waste much of a page.
    pub const WEIGHT_FROM: usize = 32 << 10;

    /// A smaller model is not worth a descriptor: each worker's own heap is larger.
    pub const MODEL_FROM: u64 = 4 << 20;

    /// Forks share up to this many times a model's size. 4-bit weights that are widened to f32
    /// grow so much, and weights that depend on shapes must not pile up for ever.
    pub const MOST_GROWTH: u64 = 8;

    /// The default size limit of a disk cache, which holds a few models of a billion weights.
    pub const DISK_BYTES: u64 = 16 << 30;
}

/// Loops, branches and sizes that data gives.
pub mod loops {
    /// No loop is unrolled into more nodes, whatever a heuristic says. They take about a second to
    /// compile.
    pub const MOST_UNROLLED_NODES: i64 = 1 << 14;

    /// The size hint of a count that nothing is known of: enough for code that suits many.
    pub const USUAL_COUNT: i64 = 16;

    /// A branch of more nodes, chosen by a flag among the inputs, is compiled only once it is taken.
    /// The graph break then costs less than the other branch's code, and than copying the results.
    pub const LARGEST_EAGER_BRANCH: usize = 16;
}

/// Memory.
pub mod memory {
    /// Rows that lie a multiple of so many bytes apart fall in few cache sets.
    pub const CROWDED_STRIDE: usize = 1024;

    /// Rows that lie a multiple of so many bytes apart all compete for one set of L1.
    pub const CACHE_WAY: usize = 4096;

    /// From this many bytes, a huge page saves more in faults and TLB misses than it wastes.
    pub const HUGE_FROM: usize = 256 << 10;

    /// A session looks for working memory to give back after this many calls: soon after one long
    /// input, and too rarely for the page faults to count where long and short ones alternate.
    pub const CALLS_PER_TRIM: usize = 16;

    /// Memory is given back if those calls needed less than this share of it. Growth alone leaves
    /// it half used.
    pub const TRIM_RATIO: usize = 4;

    /// Fewer bytes are not worth giving back.
    pub const TRIM_FROM: usize = 4 << 20;

    /// The least capacity of a KV cache, so that the first tokens don't each move it.
    pub const LEAST_CAPACITY: usize = 64;

    /// A weight is made before the others if a step of its recipe takes this many bytes, and at
    /// least one part in [`BULKY_SHARE`] of all weights. Less scratch memory hardly raises the peak.
    pub const BULKY_FROM: usize = 8 << 20;

    /// See [`BULKY_FROM`].
    pub const BULKY_SHARE: u128 = 16;

    /// The bytes from which compiling a weight's recipe beats interpreting it, if it only moves them.
    pub const COMPILE_MOVES_FROM: usize = 1 << 20;

    /// The same for a recipe that computes.
    pub const COMPILE_ARITHMETIC_FROM: usize = 256 << 10;
}
