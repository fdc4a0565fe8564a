//! Times every row of the table that this CPU can run, on operands that fit its L2 cache.
//!
//! A microkernel's throughput counts arithmetic operations, and any other kernel's counts elements.
//! `GRAPHC_SHAPE=ROWSxCOLUMNS` sets another shape, which for a microkernel is M by K.

use std::time::Duration;

use criterion::{Criterion, Throughput};
use graphc_ir::DType;
use graphc_kernels::abi::{Block, BlockArgs, Entry, GemmArgs};
use graphc_plan::machine::{Groups, Isa, Kernel, Microkernel, Routine, RowFormat, ScaleType};
use half::{bf16, f16};

/// Memory that starts on a cache line.
#[derive(Default)]
struct Allocations(Vec<Vec<u8>>);

impl Allocations {
    /// A dense block of small positive values.
    fn block(&mut self, dtype: DType, rows: usize, columns: usize) -> Block {
        let size = dtype.size();
        let mut bytes = vec![0; rows * columns * size + 64];
        let start = bytes.as_ptr().align_offset(64);
        for element in bytes[start..].chunks_exact_mut(size) {
            let value = 0.1 + 0.8 * fastrand::f32();
            let bits = match dtype {
                DType::F64 => f64::from(value).to_bits(),
                DType::F32 => value.to_bits().into(),
                DType::F16 => f16::from_f32(value).to_bits().into(),
                DType::BF16 => bf16::from_f32(value).to_bits().into(),
                DType::Bool => fastrand::u64(..2),
                _ => fastrand::u64(1..8),
            };
            element.copy_from_slice(&bits.to_le_bytes()[..size]);
        }
        let data = bytes.as_mut_ptr().wrapping_add(start);
        self.0.push(bytes);
        Block { data, row_stride: (columns * size) as isize, column_stride: size as isize }
    }

    fn extents(&mut self, extents: &[usize]) -> Block {
        let block = self.block(DType::U64, 1, extents.len());
        // SAFETY: the block has that many elements.
        unsafe { block.data.cast::<usize>().copy_from(extents.as_ptr(), extents.len()) };
        block
    }

    fn scratch(&mut self, routine: Routine, columns: usize) -> Block {
        let [per_column, more] = routine.scratch_bytes();
        self.block(DType::U8, 1, per_column * columns + more)
    }

    fn packed_rows(&mut self, format: RowFormat, rows: usize, columns: usize) -> Block {
        let (mut inputs, mut outputs) = ([Block::ABSENT; 4], [Block::ABSENT; 4]);
        inputs[0] = self.block(format.source(), rows, columns);
        outputs[0] = self.block(DType::I8, rows, format.row_bytes(columns));
        let kernel = Kernel { isa: Isa::Reference, routine: Routine::PackRows(format) };
        let entry = graphc_kernels::entry(kernel).expect("any CPU runs it");
        let arguments = BlockArgs { rows, columns, inputs, outputs, parameters: [0; 6] };
        // SAFETY: the blocks have the sizes that the format gives.
        unsafe { entry(std::ptr::from_ref(&arguments).cast()) };
        outputs[0]
    }

    /// Memory for a panel, which reads as ordinary numbers in every encoding.
    fn panel(&mut self, k: usize, columns: usize) -> Block {
        self.block(DType::BF16, 2 * k + 8, columns)
    }
}

fn shape(usual: (usize, usize)) -> (usize, usize) {
    let Ok(text) = std::env::var("GRAPHC_SHAPE") else { return usual };
    let parsed = text.split_once('x').and_then(|(a, b)| a.parse().ok().zip(b.parse().ok()));
    parsed.expect("GRAPHC_SHAPE is ROWSxCOLUMNS")
}

fn block_arguments(routine: Routine, buffers: &mut Allocations) -> BlockArgs {
    use DType::{F32, I64, U8, U16, U32, U64};
    let (mut rows, mut columns) = shape((32, 256));
    if let Routine::Pack { packing, .. } | Routine::Widen { packing } = routine {
        (rows, columns) = (shape((256, 0)).0.next_multiple_of(32), packing.nr);
    }
    let mut block = |dtype| buffers.block(dtype, rows + 8, columns);
    let shared = |block| Block { row_stride: 0, ..block };
    let [one, epsilon, levels] = [1.0f32, 1e-5, 127.0].map(|x| x.to_bits() as i32);
    let (mut inputs, outputs, parameters) = match routine {
        Routine::Copy { size } => {
            let dtype = [U8, U16, U32, U64][size.ilog2() as usize];
            (vec![block(dtype)], vec![block(dtype)], vec![])
        }
        Routine::Map { function, subject, result } => {
            let operands = function.operand_types(subject).into_iter().map(&mut block).collect();
            (operands, vec![block(result)], vec![])
        }
        Routine::Clamped { .. } => {
            (vec![block(F32), block(F32), block(F32)], vec![block(F32)], vec![0, levels])
        }
        Routine::AddQuantized { dtype } => {
            (vec![block(dtype), block(dtype)], vec![block(dtype)], vec![one, 0, one, 0, levels, 0])
        }
        Routine::Lookup => (vec![block(U8), block(U64)], vec![block(U8)], vec![]),
        Routine::ReduceAcross { .. } => {
            let x = Block { row_stride: 4, column_stride: 4 * rows as isize, ..block(F32) };
            (vec![x], vec![block(I64)], vec![])
        }
        Routine::Top { dtype, .. } => {
            let (x, y) = (block(dtype), block(I64));
            (vec![x, buffers.extents(&[columns.min(5)])], vec![y], vec![])
        }
        Routine::Fft { dtype } => {
            let [x, y] = [(); 2].map(|()| buffers.block(dtype, rows, 2 * columns));
            let outputs = vec![y, buffers.scratch(routine, columns)];
            (vec![x, buffers.extents(&[columns])], outputs, vec![])
        }
        Routine::DoubleMatMul => {
            let (x, y) = (block(DType::F64), block(DType::F64));
            let matrix = shared(buffers.block(DType::F64, columns, columns));
            (vec![x, matrix, buffers.extents(&[columns])], vec![y], vec![])
        }
        Routine::NonMaxSuppression => {
            let (scores, thresholds, y) = (block(F32), block(F32), block(I64));
            let boxes = buffers.block(F32, rows, 4 * columns);
            let inputs = vec![scores, boxes, thresholds, buffers.extents(&[columns])];
            (inputs, vec![y, buffers.scratch(routine, columns)], vec![])
        }
        Routine::RoiAlign { dtype } => {
            let (image, y) = (shared(block(dtype)), block(dtype));
            let boxes = buffers.block(dtype, rows, 4);
            (vec![image, boxes, buffers.extents(&[columns, 1, 2, 4])], vec![y], vec![1, 1, 2])
        }
        Routine::Reduce { dtype, .. }
        | Routine::Scan { dtype, .. }
        | Routine::Sort { dtype, .. } => (vec![block(dtype)], vec![block(I64)], vec![]),
        Routine::Norm { .. } => {
            let inputs = vec![block(F32), Block::ABSENT, shared(block(F32)), shared(block(F32))];
            (inputs, vec![block(F32)], vec![epsilon])
        }
        Routine::MergeAttention => {
            let (y, parts) = (block(F32), buffers.block(F32, rows, 4 * (columns + 2)));
            (vec![parts, buffers.extents(&[columns, 4])], vec![y], vec![])
        }
        Routine::LiveKeys => (vec![block(F32)], vec![block(I64)], vec![]),
        Routine::Row(_) => (vec![block(F32), block(F32), block(F32)], vec![block(F32)], vec![]),
        Routine::QuantizeRows => {
            (vec![block(F32)], vec![block(U8), block(F32)], vec![levels, epsilon, -127, 127, 0, 0])
        }
        Routine::AttentionWeights => {
            let scores = block(F32);
            (vec![scores], vec![scores, block(F32)], vec![one, 0, 0])
        }
        Routine::Window { dtype, .. } => {
            let (x, taps) = (block(dtype), buffers.block(I64, 1, 9));
            // SAFETY: the block has nine elements.
            (0..9).for_each(|tap| unsafe {
                *taps.data.cast::<isize>().offset(tap) = tap * x.row_stride
            });
            let [weights, y] = [F32, U64].map(|dtype| buffers.block(dtype, rows.max(9), columns));
            (vec![x, taps, weights, weights], vec![y], vec![9, 0, levels])
        }
        Routine::Pack { from, .. } => (vec![block(from), block(F32)], vec![block(U64)], vec![32]),
        Routine::PackRows(format) => (vec![block(format.source())], vec![block(U64)], vec![]),
        Routine::Widen { .. } => {
            (vec![buffers.panel(rows, columns)], vec![buffers.panel(rows, columns)], vec![32])
        }
        Routine::Gemm(_) => unreachable!("a microkernel has arguments of its own"),
    };
    inputs.resize(4, Block::ABSENT);
    BlockArgs {
        rows,
        columns,
        inputs: std::array::from_fn(|at| inputs[at]),
        outputs: std::array::from_fn(|at| *outputs.get(at).unwrap_or(&Block::ABSENT)),
        parameters: std::array::from_fn(|at| *parameters.get(at).unwrap_or(&0)),
    }
}

fn gemm_arguments(microkernel: Microkernel, buffers: &mut Allocations) -> GemmArgs {
    // The usual panel outgrows L1, so it streams from L2.
    let (rows, k) = shape((
        microkernel.mr,
        (128 << 13) / microkernel.packing.nr / microkernel.packing.encoding.bits(),
    ));
    let (rows, k, columns) =
        (rows.clamp(1, microkernel.mr), k.next_multiple_of(32), microkernel.packing.nr);
    let a = match microkernel.row_format() {
        Some(format) => buffers.packed_rows(format, rows, k),
        None => buffers.block(microkernel.activations, rows, k + 16),
    };
    let per_column = buffers.block(DType::F32, 1, columns);
    GemmArgs {
        rows,
        columns,
        activations: std::array::from_fn(|row| {
            a.data.wrapping_add(row * a.row_stride as usize).cast_const()
        }),
        k,
        panel: buffers.panel(k, columns).data,
        groups: Groups { size: 32, scales: ScaleType::BF16, ..Groups::NONE },
        column_scale: if microkernel.accumulator().is_float() { Block::ABSENT } else { per_column },
        column_sums: per_column,
        bias: per_column,
        output: buffers.block(DType::F32, rows, columns),
        ..GemmArgs::EMPTY
    }
}

fn time<A>(criterion: &mut Criterion, name: &str, entry: Entry, arguments: &A, work: usize) {
    let mut group = criterion.benchmark_group("kernel");
    group.throughput(Throughput::Elements(work as u64)).bench_function(name, |bencher| {
        // SAFETY: the arguments suit the kernel, and their buffers are alive.
        bencher.iter(|| unsafe { entry(std::ptr::from_ref(arguments).cast()) })
    });
}

fn main() {
    let criterion = &mut Criterion::default()
        .sample_size(10)
        .nresamples(2000)
        .warm_up_time(Duration::from_millis(20))
        .measurement_time(Duration::from_millis(80))
        .configure_from_args();
    for kernel in graphc_kernels::table() {
        let Some(entry) = graphc_kernels::entry(kernel) else { continue };
        let (name, buffers) = (kernel.to_string(), &mut Allocations::default());
        if let Routine::Gemm(microkernel) = kernel.routine {
            if let Some(peak) = graphc_kernels::peak(kernel.isa, microkernel.activations) {
                eprintln!("the peak for {name} is {:.0} Gop/s", peak / 1e9);
            }
            let it = gemm_arguments(microkernel, buffers);
            time(criterion, &name, entry, &it, 2 * it.rows * it.columns * it.k);
            continue;
        }
        let mut it = block_arguments(kernel.routine, buffers);
        time(criterion, &name, entry, &it, it.rows * it.columns);
        if let Routine::Copy { .. } | Routine::Pack { .. } = kernel.routine {
            let size = it.inputs[0].column_stride;
            it.inputs[0] =
                Block { row_stride: size, column_stride: size * it.rows as isize, ..it.inputs[0] };
            time(criterion, &format!("{name}.transposed"), entry, &it, it.rows * it.columns);
        }
    }
    criterion.final_summary();
}
