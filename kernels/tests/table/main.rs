//! Runs every row of the table that this CPU can, against plain f64 and i128 arithmetic, with
//! every buffer against a guard page.

#![cfg(unix)]

mod boxes;
mod contents;
mod doubles;
mod fourier;
mod gemm;
mod maps;
mod matrix;
mod moves;
mod norms;
mod packed_rows;
mod rows;
mod value;

use graphc_kernels::abi::{Block, BlockArgs, Entry};
use graphc_plan::machine::{Kernel, Routine};

/// Widths around the edges of vectors, and of the loops that take four at a time.
const WIDTHS: [usize; 20] =
    [0, 1, 2, 3, 4, 5, 7, 8, 9, 15, 16, 17, 26, 31, 32, 33, 63, 64, 65, 150];

/// A kernel under test.
#[derive(Clone, Copy)]
struct Tested {
    kernel: Kernel,
    entry: Entry,
}

impl Tested {
    /// Calls a kernel on blocks. Those that are not listed are absent.
    fn call(self, shape: (usize, usize), inputs: &[Block], outputs: &[Block], parameters: &[i32]) {
        let four =
            |list: &[Block]| std::array::from_fn(|at| *list.get(at).unwrap_or(&Block::ABSENT));
        let arguments = BlockArgs {
            rows: shape.0,
            columns: shape.1,
            inputs: four(inputs),
            outputs: four(outputs),
            parameters: std::array::from_fn(|at| *parameters.get(at).unwrap_or(&-1)),
        };
        // SAFETY: each test passes the blocks that its routine asks for.
        unsafe { (self.entry)((&raw const arguments).cast()) }
    }
}

/// A float as a parameter.
fn bits(x: f32) -> i32 {
    x.to_bits() as i32
}

/// Declares a test for each kind of routine. The `match` keeps any kind from being left out.
macro_rules! tests {
    ($($name:ident: $routine:pat => $check:path;)*) => {
        $(#[test]
        fn $name() {
            run(stringify!($name), $check);
        })*

        fn test_of(routine: Routine) -> &'static str {
            use Routine::*;
            match routine {
                $($routine => stringify!($name),)*
            }
        }
    };
}

tests! {
    copies: Copy { .. } => moves::copy;
    windows: Window { .. } => moves::window;
    functions: Map { .. } => maps::map;
    clamped_functions: Clamped { .. } => maps::clamped;
    quantized_sums: AddQuantized { .. } => maps::add_quantized;
    lookups: Lookup => maps::look_up;
    reductions: Reduce { .. } | Scan { .. } => rows::reduce;
    reductions_across: ReduceAcross { .. } => rows::reduce_across;
    sorts: Sort { .. } | Top { .. } => rows::sort;
    double_matmuls: DoubleMatMul => doubles::multiply;
    fourier_transforms: Fft { .. } => fourier::fft;
    suppressions: NonMaxSuppression => boxes::suppress;
    roi_alignments: RoiAlign { .. } => boxes::roi_align;
    row_functions: Row(_) => rows::row_function;
    row_quantizations: QuantizeRows => rows::quantize;
    merged_attention: MergeAttention => rows::merge_attention;
    live_keys: LiveKeys => rows::live_keys;
    layer_and_rms_norms: Norm { .. } => norms::norm;
    attention_weights: AttentionWeights => norms::softmax;
    packs: Pack { .. } => gemm::pack;
    row_packs: PackRows(_) => packed_rows::pack;
    widenings: Widen { .. } => gemm::widen;
    microkernels: Gemm(_) => gemm::microkernel;
}

fn run(test: &str, check: fn(Tested)) {
    let mut checked = 0;
    for kernel in graphc_kernels::table().filter(|kernel| test_of(kernel.routine) == test) {
        if let Some(entry) = graphc_kernels::entry(kernel) {
            // A failure, or a fault on a guard page, follows the name of its kernel.
            println!("{kernel}");
            fastrand::seed(1);
            check(Tested { kernel, entry });
            checked += 1;
        }
    }
    assert!(checked > 0);
}
