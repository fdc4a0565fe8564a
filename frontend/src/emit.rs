//! Steps that many operators share, in any front end.

use std::ops::Range;

use graphc_ir::{
    Constant, DType, Dim, List, Op, Origin, Result, Span, Tensor, Value, bail, ensure, error,
};
use itertools::Itertools;

use crate::Tracer;
use crate::formula::{Formula, compute};

/// An axis, which counts from the end if it is negative.
pub fn axis_in(axis: i64, rank: usize) -> Result<usize> {
    let signed = rank as i64;
    ensure!((-signed..signed).contains(&axis), Invalid, "rank {rank} has no axis {axis}");
    Ok(axis.rem_euclid(signed) as usize)
}

/// Different axes, in the order given.
pub fn axes_in(axes: &[i64], rank: usize) -> Result<Vec<usize>> {
    let found: Vec<_> = axes.iter().map(|&axis| axis_in(axis, rank)).try_collect()?;
    let are_different = found.len() < 2 || found.iter().all_unique();
    ensure!(are_different, Invalid, "the axes {} repeat one", List(axes));
    Ok(found)
}

/// The shape of `x`, which must have `N` axes.
pub fn shape_of<const N: usize>(b: &Tracer, x: Value) -> Result<[Dim; N]> {
    b.shape(x).try_into().map_err(|_| error!(Invalid, "{} must have {N} axes", b.graph()[x].ty))
}

/// The extent of an axis, which counts from the end if it is negative.
pub fn extent_of(b: &Tracer, x: Value, axis: i64) -> Result<Dim> {
    Ok(b.graph().shape(x)[axis_in(axis, b.rank(x))?].clone())
}

/// The value of a dimension that can't stay symbolic.
pub fn pinned(b: &mut Tracer, dim: &Dim) -> Result<usize> {
    usize::try_from(b.extents().pin(dim)?).map_err(|_| error!(Invalid, "{dim} is negative"))
}

/// The number of steps of a loop that is to be unrolled.
pub fn trips(b: &mut Tracer, count: &Dim) -> Result<usize> {
    let (count, most) = (pinned(b, count)?, b.graph().limits().unrolling);
    ensure!(count <= most, Limit, "{count} steps are more than the {most} that are unrolled");
    Ok(count)
}

/// Checks that a table of 8-byte entries is small enough to compute while importing.
pub fn check_table(b: &Tracer, shape: &[usize]) -> Result<()> {
    let bytes = shape.iter().fold(8_usize, |bytes, &extent| bytes.saturating_mul(extent.max(1)));
    ensure!(bytes <= b.graph().limits().folding, Limit, "it needs a table of {}", List(shape));
    Ok(())
}

/// The constant that `x` is, if it is one as it stands.
pub fn as_constant(b: &Tracer, x: Value) -> Option<&Constant> {
    if let Op::Constant(constant) = &b.graph()[x].op { Some(constant) } else { None }
}

/// The integers in `x`, which must be known now.
pub fn known_integers(b: &mut Tracer, x: Value) -> Result<Vec<i64>> {
    match as_constant(b, x).map(Constant::origin) {
        Some(Origin::Memory(tensor)) => tensor.to_integers(),
        _ => b.contents(x)?.to_integers(),
    }
}

/// The floats in `x`, which must be known now.
pub fn known_floats(b: &mut Tracer, x: Value) -> Result<Vec<f64>> {
    b.contents(x)?.to_floats()
}

/// The one element of a list.
pub fn single<T>(list: Vec<T>) -> Result<T> {
    let count = list.len();
    let only = list.into_iter().exactly_one();
    only.map_err(|_| error!(Invalid, "one number is needed, not {count}"))
}

/// The one integer in `x`, which must be known now.
pub fn known_integer(b: &mut Tracer, x: Value) -> Result<i64> {
    single(known_integers(b, x)?)
}

/// `x` with some adjacent axes replaced by others that hold as many elements.
pub fn regroup(b: &mut Tracer, x: Value, axes: Range<usize>, dims: &[Dim]) -> Result<Value> {
    let mut shape = b.shape(x);
    if shape.get(axes.clone()).is_none() {
        bail!(Invalid, "{} has too few axes", b.graph()[x].ty);
    }
    shape.splice(axes, dims.iter().cloned());
    b.reshape(x, &shape)
}

/// `x` with some adjacent axes made one.
pub fn merge_axes(b: &mut Tracer, x: Value, axes: Range<usize>) -> Result<Value> {
    let merged = b.graph().shape(x).get(axes.clone()).unwrap_or_default().iter().product();
    regroup(b, x, axes, &[merged])
}

/// The elements of `x` as a vector.
pub fn flattened(b: &mut Tracer, x: Value) -> Result<Value> {
    merge_axes(b, x, 0..b.rank(x))
}

/// `whole / parts`, which must leave no remainder.
pub fn share(b: &mut Tracer, whole: &Dim, parts: impl Into<Dim>) -> Result<Dim> {
    let parts = parts.into();
    let each = b.extents().divide(whole, &parts)?;
    let is_exact = b.extents().equal(&(&each * &parts), whole);
    ensure!(is_exact, Invalid, "the extent {whole} is no multiple of {parts}");
    Ok(each)
}

/// `x` with an axis made two, of which the first has extent `parts`.
pub fn split_axis(b: &mut Tracer, x: Value, axis: usize, parts: impl Into<Dim>) -> Result<Value> {
    let parts = parts.into();
    let each = share(b, &extent_of(b, x, axis as i64)?, &parts)?;
    regroup(b, x, axis..axis + 1, &[parts, each])
}

/// `x` with a new axis of extent 1.
pub fn insert_axis(b: &mut Tracer, x: Value, axis: usize) -> Result<Value> {
    regroup(b, x, axis..axis, &[Dim::ONE])
}

/// `x` without an axis of extent 1.
pub fn remove_axis(b: &mut Tracer, x: Value, axis: usize) -> Result<Value> {
    regroup(b, x, axis..axis + 1, &[])
}

/// `x` with its last two axes swapped.
pub fn swap_last(b: &mut Tracer, x: Value) -> Result<Value> {
    b.move_axis(x, axis_in(-2, b.rank(x))?, b.rank(x) - 1)
}

/// The elements of `x`, laid along one axis of a tensor of this rank.
pub fn along(b: &mut Tracer, x: Value, axis: usize, rank: usize) -> Result<Value> {
    let mut shape = vec![Dim::ONE; rank];
    shape[axis_in(axis as i64, rank)?] = b.graph()[x].ty.elements();
    b.reshape(x, &shape)
}

/// `0, 1, 2, ..` along one axis of a tensor of this rank.
pub fn iota(b: &mut Tracer, extent: impl Into<Dim>, axis: usize, rank: usize) -> Result<Value> {
    b.iota(&extent.into(), axis, rank)
}

/// A constant vector of i64.
pub fn integer_table(b: &mut Tracer, integers: &[i64]) -> Result<Value> {
    b.constant(Tensor::from_slice(&[integers.len()], integers)?)
}

/// A tensor whose elements are all `number`.
pub fn filled(b: &mut Tracer, dtype: DType, number: f64, shape: &[Dim]) -> Result<Value> {
    let element = b.scalar(dtype, number)?;
    b.broadcast(element, shape)
}

/// Element `index` along an axis, which is dropped.
pub fn pick(b: &mut Tracer, x: Value, axis: usize, index: impl Into<Dim>) -> Result<Value> {
    let slab = b.slice_axis(x, axis, Span::new(index, 1))?;
    remove_axis(b, slab, axis)
}

/// `x` cut along an axis into pieces of these sizes.
pub fn cut(b: &mut Tracer, x: Value, axis: usize, sizes: &[Dim]) -> Result<Vec<Value>> {
    let (total, extent) = (sizes.iter().sum(), extent_of(b, x, axis as i64)?);
    let is_whole = b.extents().equal(&total, &extent);
    ensure!(is_whole, Invalid, "{} do not add up to the extent {extent}", List(sizes));
    let mut start = Dim::ZERO;
    let mut piece = |size: &Dim| {
        let span = Span::new(&start, size);
        start = &start + size;
        b.slice_axis(x, axis, span)
    };
    sizes.iter().map(&mut piece).collect()
}

/// `x` cut along an axis into `N` equal pieces.
pub fn cut_evenly<const N: usize>(b: &mut Tracer, x: Value, axis: usize) -> Result<[Value; N]> {
    let size = share(b, &extent_of(b, x, axis as i64)?, N)?;
    let pieces = cut(b, x, axis, &vec![size; N])?;
    Ok(std::array::from_fn(|index| pieces[index]))
}

/// Tensors of one shape, joined along a new axis.
pub fn stack(b: &mut Tracer, parts: &[Value], axis: usize) -> Result<Value> {
    let parts: Vec<_> = parts.iter().map(|&part| insert_axis(b, part, axis)).try_collect()?;
    b.concat(&parts, axis)
}

/// The first `steps` of `all` along a new axis. One is there even if no step is, for its type.
pub fn stack_steps(b: &mut Tracer, all: &[Value], axis: usize, steps: usize) -> Result<Value> {
    let stacked = stack(b, all, axis)?;
    b.slice_axis(stacked, axis, Span::new(0, steps))
}

/// `x` backwards along an axis.
pub fn reverse(b: &mut Tracer, x: Value, axis: usize) -> Result<Value> {
    let count = extent_of(b, x, axis as i64)?;
    b.slice_axis(x, axis, Span { start: &count - 1, count, step: -1 })
}

/// `x` with this many of `fill` before and after one axis.
pub fn pad_axis(
    b: &mut Tracer,
    x: Value,
    axis: usize,
    widths: (Dim, Dim),
    fill: f64,
) -> Result<Value> {
    let mut all = vec![(Dim::ZERO, Dim::ZERO); b.rank(x)];
    all[axis_in(axis as i64, b.rank(x))?] = widths;
    let fill = b.scalar(b.dtype(x), fill)?;
    b.pad(x, all, fill)
}

/// The elements of `x` at `indices` along an axis. The indices may be of any integer type.
pub fn gather(b: &mut Tracer, x: Value, axis: usize, indices: Value) -> Result<Value> {
    let indices = as_indices(b, indices)?;
    b.add(Op::Gather { axis }, &[x, indices])
}

/// Integers as i64.
pub fn as_indices(b: &mut Tracer, indices: Value) -> Result<Value> {
    let dtype = b.dtype(indices);
    ensure!(dtype.is_integer(), Invalid, "indices must be integers, not {dtype}");
    b.cast(indices, DType::I64)
}

/// `x` as f32 if it is a 16-bit float, so that a chain of steps is rounded only once.
pub fn widen(b: &mut Tracer, x: Value) -> Result<Value> {
    if b.dtype(x).is_float() { b.cast(x, b.dtype(x).accumulator()) } else { Ok(x) }
}

/// `x` [widened](widen) if it is a float, and otherwise as f64.
pub fn as_real(b: &mut Tracer, x: Value) -> Result<Value> {
    if b.dtype(x).is_float() { widen(b, x) } else { b.cast(x, DType::F64) }
}

/// `x` as a type that can be ordered, which `bool` can't.
pub fn as_ordered(b: &mut Tracer, x: Value) -> Result<Value> {
    if b.dtype(x) == DType::Bool { b.cast(x, DType::U8) } else { Ok(x) }
}

/// Builds a formula of `x`, [widened](widen), and gives the result the type of `x`.
pub fn map_widened(
    b: &mut Tracer,
    x: Value,
    formula: impl FnOnce(Value) -> Formula,
) -> Result<Value> {
    let wide = widen(b, x)?;
    compute(b, formula(wide).cast(b.dtype(x)))
}
