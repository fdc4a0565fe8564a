//! Microkernels, and the packing that feeds them. A panel's layout is judged by what a microkernel
//! makes of it.

use graphc_ir::DType::{self, BF16, F16, F32, I8, I16, I32, U8};
use graphc_ir::QuantizedMatMul;
use graphc_kernels::abi::{Block, GemmArgs};
use graphc_plan::machine::{
    Encoding, EpilogueOp, Groups, Kernel, Microkernel, Packing, Routine, RowFormat, ScaleType,
    ZeroType,
};
use itertools::{Itertools, iproduct};

use crate::Tested;
use crate::matrix::{Matrix, block, maybe};
use crate::packed_rows::{self, meaning, packed};
use crate::value::{Float, Int, Sample, is_close};

fn runnable(wanted: impl Fn(Routine) -> bool) -> Vec<Tested> {
    let kernels = graphc_kernels::table().filter(|kernel| wanted(kernel.routine));
    kernels
        .filter_map(|kernel| Some(Tested { kernel, entry: graphc_kernels::entry(kernel)? }))
        .collect()
}

fn microkernels_of(packing: Packing) -> Vec<Tested> {
    runnable(
        |routine| matches!(routine, Routine::Gemm(microkernel) if microkernel.packing == packing),
    )
}

fn packs_of(wanted: Packing) -> Vec<Tested> {
    runnable(|routine| matches!(routine, Routine::Pack { packing, .. } if packing == wanted))
}

fn description(subject: Tested) -> Microkernel {
    let Kernel { routine: Routine::Gemm(microkernel), .. } = subject.kernel else { unreachable!() };
    microkernel
}

/// The counts of columns around each vector's edge.
fn widths(packing: Packing) -> impl Iterator<Item = usize> + Clone {
    let edges = (packing.lanes..=packing.nr).step_by(packing.lanes);
    edges.flat_map(move |edge| [edge + 1 - packing.lanes, edge - 1, edge])
}

/// A packed panel, and the weights that it stands for.
struct Panel {
    packing: Packing,
    groups: Groups,
    bytes: Matrix,
    weights: Matrix,
    column_sums: Option<Matrix>,
}

impl Panel {
    fn memory_for(packing: Packing, (k, columns): (usize, usize), groups: Groups) -> Matrix {
        let bytes = packing.column_bytes(k, groups) * columns.next_multiple_of(packing.lanes);
        Matrix::dense(U8, (1, bytes))
    }

    fn new(pack: Tested, shape: (usize, usize), group: usize) -> Self {
        let Routine::Pack { packing, from } = pack.kernel.routine else { unreachable!() };
        let (k, columns) = (shape.0 as isize, shape.1 as isize);
        let strides = [(columns + 1, 1), (1, k + 1), (-2 * columns, 2)][fastrand::usize(..3)];
        let (encoding, is_scaled) = (packing.encoding, packing.encoding.is_scaled());
        let offset = if is_scaled { encoding.sign_offset(from) } else { 0 };
        // Extreme codes throughout would show a sum that saturates.
        let extreme = maybe(|| maybe(fastrand::bool)).flatten();
        let level = |_, _| match encoding {
            _ if is_scaled => {
                let most = (1 << encoding.bits()) - 1;
                let code = extreme
                    .map_or_else(|| fastrand::i32(0..=most), |is_high| most * i32::from(is_high));
                Int((code - offset).into())
            }
            Encoding::I7 => Int(Sample::ordinary(from).int().clamp(-64, 64)),
            Encoding::U8 if let Some(is_high) = extreme => Int(if is_high { 127 } else { -128 }),
            _ => Sample::ordinary(from),
        };
        let b = Matrix::strided(from, shape, strides).with(level);
        let per_group = (shape.0 / group, shape.1);
        let strides = [(columns, 1), (1, k), (0, 0)][fastrand::usize(..3)];
        let (scale_type, stored) =
            [(ScaleType::F32, F32), (ScaleType::F16, F16), (ScaleType::BF16, BF16)]
                [fastrand::usize(..3)];
        let scales = is_scaled.then(|| {
            Matrix::strided(F32, per_group, strides).with(|_, _| Sample::ordinary(stored))
        });
        let kinds = if from == U8 && !has_whole_blocks(group) { 3 } else { 2 };
        let zero_type = [ZeroType::Uniform, ZeroType::U8, ZeroType::F32][fastrand::usize(..kinds)];
        let (least, uniform) = (if from == I8 { -128 } else { 0 }, fastrand::i32(0..256));
        let zeros = is_scaled.then(|| {
            Matrix::input(F32, per_group).with_floats(|_, _| match zero_type {
                ZeroType::Uniform => (least + uniform).into(),
                ZeroType::U8 => (least + fastrand::i32(0..256)).into(),
                ZeroType::F32 => f64::from(fastrand::i32(0..64)) / 4.0,
            })
        });
        let zero_base = offset + least + if zero_type == ZeroType::Uniform { uniform } else { 0 };
        let groups = Groups { size: group as u32, scales: scale_type, zeros: zero_type, zero_base };
        let has_sums = encoding == Encoding::U8 || (encoding.is_integer() && fastrand::bool());
        let sums = has_sums.then(|| Matrix::new(I32, (1, shape.1)));
        let bytes = Self::memory_for(packing, shape, groups);
        let given = if zero_type == ZeroType::Uniform { Block::ABSENT } else { block(&zeros) };
        let inputs = [b.block, block(&scales), given];
        pack.call(shape, &inputs, &[bytes.block, block(&sums)], &groups.words());

        for (sums, column) in iproduct!(&sums, 0..shape.1) {
            assert_eq!(
                sums.get(0, column),
                Int((0..shape.0).map(|row| b.get(row, column).int()).sum())
            );
        }
        let stored = match packing.encoding {
            Encoding::BF16 => BF16,
            Encoding::F16 => F16,
            Encoding::I8 | Encoding::I7 | Encoding::U8 => I8,
            Encoding::I16 => I16,
            _ => F32,
        };
        let weights = Matrix::dense(F32, shape).with(|row, column| {
            let of_group = |it: &Option<Matrix>, absent| {
                it.as_ref().map_or(absent, |it| it.float(row / group, column))
            };
            Float((b.float(row, column) - of_group(&zeros, 0.0)) * of_group(&scales, 1.0))
                .to(stored)
        });
        Self { packing, groups, bytes, weights, column_sums: sums }
    }

    fn widened(&self, widen: Tested) -> Self {
        let (packing, shape) = (self.packing.widened(), self.weights.shape);
        let bytes = Self::memory_for(packing, shape, Groups::NONE);
        widen.call(shape, &[self.bytes.block], &[bytes.block], &self.groups.words());
        let weights = Matrix::dense(F32, shape).with(|row, column| self.weights.get(row, column));
        Self { packing, groups: Groups::NONE, bytes, weights, column_sums: None }
    }

    /// The arguments for the whole panel, with no epilogue.
    fn arguments(&self, a: &Matrix, output: &Matrix) -> GemmArgs {
        GemmArgs {
            rows: output.shape.0,
            columns: output.shape.1,
            activations: std::array::from_fn(|row| match row < a.shape.0 {
                true => a.from(row, 0).data.cast_const(),
                false => std::ptr::null(),
            }),
            k: self.weights.shape.0,
            panel: self.bytes.block.data,
            groups: self.groups,
            column_sums: block(&self.column_sums),
            prefetch_bytes: maybe(|| fastrand::usize(..5000)).unwrap_or(0),
            output: output.block,
            output_type: output.dtype,
            ..GemmArgs::EMPTY
        }
    }

    /// The accumulators of `a` times the panel, once they are known to be right.
    fn times(&self, microkernel: Tested, a: &Matrix) -> Matrix {
        let (own, shape) = (description(microkernel), (a.shape.0, self.weights.shape.1));
        let (sums, rows) = (Matrix::new(own.accumulator(), shape), in_format(own, a));
        call(microkernel, &self.arguments(rows.as_ref().unwrap_or(a), &sums));
        let meant =
            |row| (0..a.shape.1).map(|at| meaning(own.row_format(), a, row, at)).collect_vec();
        let meant = (0..a.shape.0).map(meant).collect_vec();
        for (row, column) in sums.positions() {
            let terms = (0..a.shape.1).map(|at| meant[row][at] * self.weights.float(at, column));
            let (expected, size) =
                terms.fold((0.0, 0.0), |all, term| (all.0 + term, all.1 + term.abs()));
            let (expected, tolerance) = match sums.dtype {
                I32 => (Int(expected as i128).to(I32).float(), 0.0),
                _ => (expected, 5e-7 * size),
            };
            let actual = sums.float(row, column);
            assert!(
                is_close(actual, expected, tolerance),
                "{actual}, not {expected}, at {row}, {column} of {:?}",
                sums.shape
            );
        }
        sums
    }
}

fn call(microkernel: Tested, arguments: &GemmArgs) {
    // SAFETY: the arguments describe matrices that are alive.
    unsafe { (microkernel.entry)(std::ptr::from_ref(arguments).cast()) }
}

/// The rows that a microkernel takes for `a`, unless they are `a` itself.
fn in_format(microkernel: Microkernel, a: &Matrix) -> Option<Matrix> {
    let format = microkernel.row_format()?;
    let packs = runnable(|routine| routine == Routine::PackRows(format));
    Some(packed(packs[fastrand::usize(..packs.len())], a))
}

fn activations(microkernel: Microkernel, shape: (usize, usize)) -> Matrix {
    if microkernel.row_format() == Some(RowFormat::Split) {
        return packed_rows::bytes_to_split(shape);
    }
    if let Some(format) = microkernel.row_format() {
        // Equal activations all become the greatest integer.
        let uniform = maybe(|| Sample::ordinary(format.source()));
        let element = |_, _| uniform.unwrap_or_else(|| Sample::ordinary(format.source()));
        return Matrix::new(format.source(), shape).with(element);
    }
    let are_widened =
        (microkernel.activations, microkernel.packing.encoding) == (I16, Encoding::I8);
    let narrow = if are_widened { [U8, I8][fastrand::usize(..2)] } else { microkernel.activations };
    Matrix::new(microkernel.activations, shape).with(|_, _| Sample::ordinary(narrow))
}

/// Whether a group suits int8 activations, which take no float zero points.
fn has_whole_blocks(group: usize) -> bool {
    group.is_multiple_of(QuantizedMatMul::BLOCK)
}

/// A K and a group for it, which are multiples of `step`.
fn k_and_group(step: usize) -> (usize, usize) {
    let group = step * fastrand::usize(1..=(20 / step).max(3));
    (group * fastrand::usize(..4), group)
}

pub fn pack(subject: Tested) {
    let Routine::Pack { packing, .. } = subject.kernel.routine else { unreachable!() };
    for (columns, microkernel, _) in iproduct!(widths(packing), microkernels_of(packing), 0..4) {
        let (k, group) = k_and_group(description(microkernel).k_multiple());
        let panel = Panel::new(subject, (k, columns), group);
        panel.times(microkernel, &activations(description(microkernel), (1, k)));
    }
}

pub fn widen(subject: Tested) {
    let Routine::Widen { packing } = subject.kernel.routine else { unreachable!() };
    let on_floats = |&microkernel: &Tested| description(microkernel).activations == F32;
    let narrow = microkernels_of(packing).into_iter().find(on_floats).unwrap();
    let wide = microkernels_of(packing.widened())[0];
    for (columns, pack) in iproduct!(widths(packing), packs_of(packing)) {
        let (k, group) = k_and_group(packing.interleave);
        let panel = Panel::new(pack, (k, columns), group);
        let a = Matrix::new(F32, (2, k)).ordinary();
        panel.widened(subject).times(wide, &a).assert_part_of(&panel.times(narrow, &a), (0, 0));
    }
}

pub fn microkernel(subject: Tested) {
    let microkernel = description(subject);
    let packs = packs_of(microkernel.packing);
    let stores = microkernel.epilogue.iter().filter_map(|op| match op {
        EpilogueOp::Store(dtype) => Some(*dtype),
        _ => None,
    });
    let stores = stores.collect_vec();
    for (rows, columns) in iproduct!(1..=microkernel.mr, widths(microkernel.packing)) {
        let (k, group) = k_and_group(microkernel.k_multiple());
        let panel = Panel::new(packs[fastrand::usize(..packs.len())], (k, columns), group);
        let a = activations(microkernel, (rows, k));
        let a = if fastrand::u8(..4) == 0 { a.spoiled() } else { a };
        let sums = panel.times(subject, &a);
        let a = in_format(microkernel, &a).unwrap_or(a);
        check_last_row(subject, &panel, &a, &sums);
        if microkernel.row_format().is_none() {
            check_kc_blocks(subject, &panel, &a, &sums);
        }
        for &store in &stores {
            check_epilogue(subject, &panel, &a, &sums, store);
        }
    }
}

/// No bit changes with a row's position.
fn check_last_row(subject: Tested, panel: &Panel, a: &Matrix, sums: &Matrix) {
    let rows = a.shape.0;
    let last = Matrix::new(sums.dtype, (1, sums.shape.1));
    let mut arguments = panel.arguments(a, &last);
    arguments.activations[0] = arguments.activations[rows - 1];
    call(subject, &arguments);
    last.assert_part_of(sums, (rows - 1, 0));
}

/// No bit changes with K cut into segments or into KC blocks.
fn check_kc_blocks(subject: Tested, panel: &Panel, a: &Matrix, sums: &Matrix) {
    let (k, group) = (a.shape.1, panel.groups.size as usize);
    let (segments, segment_bytes) = (k / group, (group * a.dtype.size()) as isize);
    let backwards = Matrix::new(a.dtype, a.shape)
        .with(|row, at| a.get(row, (segments - 1 - at / group) * group + at % group));
    let offsets = (0..segments as isize).map(|segment| -segment * segment_bytes).collect_vec();
    let segmented = Matrix::new(sums.dtype, sums.shape);
    let mut arguments = panel.arguments(&backwards, &segmented);
    arguments.activations =
        arguments.activations.map(|row| row.wrapping_offset(-offsets.last().unwrap_or(&0)));
    call(subject, &GemmArgs { segments, segment_offsets: offsets.as_ptr(), k: group, ..arguments });
    segmented.assert_part_of(sums, (0, 0));

    let (chained, cut) =
        (Matrix::new(sums.dtype, sums.shape), fastrand::usize(..=segments) * group);
    let arguments = panel.arguments(a, &chained);
    call(subject, &GemmArgs { k: cut, ..arguments });
    let skipped = panel.packing.column_bytes(cut, panel.groups)
        * sums.shape.1.next_multiple_of(panel.packing.lanes);
    let rest = GemmArgs {
        k: k - cut,
        activations: arguments.activations.map(|row| row.wrapping_add(cut * a.dtype.size())),
        panel: arguments.panel.wrapping_add(skipped),
        partial: chained.block,
        ..arguments
    };
    call(subject, &rest);
    chained.assert_part_of(sums, (0, 0));
}

/// Given the accumulators, each op of the epilogue is one exactly rounded operation.
fn check_epilogue(subject: Tested, panel: &Panel, a: &Matrix, sums: &Matrix, store: DType) {
    let (ops, shape) = (description(subject).epilogue, sums.shape);
    let wants = |op| ops.contains(&op) && fastrand::bool();
    let per_row = |dtype| Matrix::strided(dtype, shape, (fastrand::isize(0..3), 0)).ordinary();
    let per_column = |dtype| Matrix::strided(dtype, shape, (0, fastrand::isize(0..2))).ordinary();
    let mut corrections = [EpilogueOp::RowZero, EpilogueOp::ColumnZero]
        .map(|op| wants(op).then(|| (per_row(I32), per_column(I32))));
    if let (Some((_, given)), Some(own)) = (&mut corrections[0], &panel.column_sums) {
        *given = Matrix::strided(I32, shape, (0, 1)).with(|_, column| own.get(0, column));
    }
    let wants = |op| store != I32 && wants(op);
    let row_scale = wants(EpilogueOp::RowScale).then(|| per_row(F32));
    let column_scale = wants(EpilogueOp::ColumnScale).then(|| per_column(F32));
    let bias = wants(EpilogueOp::Bias).then(|| per_column(F32));
    let residual = wants(EpilogueOp::Residual).then(|| Matrix::input(F32, shape).awkward());
    let low = if wants(EpilogueOp::Clamp) { -0.25 } else { f32::NEG_INFINITY };
    let high = if wants(EpilogueOp::Clamp) { 6.0 } else { f32::INFINITY };
    let (scale, zero) = ([0.03, 1.0, 700.0][fastrand::usize(..3)], fastrand::i32(0..128));
    let [(row_zero, column_sums), (row_sums, column_zero)] = corrections.each_ref().map(|pair| {
        pair.as_ref().map_or((Block::ABSENT, Block::ABSENT), |it| (it.0.block, it.1.block))
    });
    let output = Matrix::new(store, shape);
    let arguments = GemmArgs {
        row_zero,
        column_sums: if corrections[0].is_some() { column_sums } else { block(&panel.column_sums) },
        row_sums,
        column_zero,
        row_scale: block(&row_scale),
        column_scale: block(&column_scale),
        bias: block(&bias),
        residual: block(&residual),
        low,
        high,
        output_scale: scale,
        output_zero: zero,
        ..panel.arguments(a, &output)
    };
    call(subject, &arguments);

    for (row, column) in output.positions() {
        let mut sum = sums.get(row, column);
        for (by_row, by_column) in corrections.iter().flatten() {
            sum = Int(sum.int() - by_row.get(row, column).int() * by_column.get(row, column).int())
                .to(I32);
        }
        let or = |it: &Option<Matrix>, absent| {
            it.as_ref().map_or(absent, |it| it.float(row, column) as f32)
        };
        let scaled = sum.float() as f32 * or(&row_scale, 1.0) * or(&column_scale, 1.0);
        let result = Float((scaled + or(&bias, 0.0) + or(&residual, 0.0)).clamp(low, high).into());
        let expected = match store {
            I32 => sum.to(I32),
            U8 | I8 => result.quantized(scale, zero.into(), store),
            _ => result.to(store),
        };
        let actual = output.get(row, column);
        assert!(
            actual.is(expected),
            "{actual:?}, not {expected:?}, at {row}, {column} of {store}{shape:?}"
        );
    }
}
