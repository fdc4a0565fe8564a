//! The sizes, scales and regions that a resize asks for.

use graphc_frontend::Tracer;
use graphc_frontend::emit::{axes_in, cut_evenly, flattened, pick, pinned, stack};
use graphc_frontend::formula::{compute, of};
use graphc_ir::DType::{F32, F64, I64};
use graphc_ir::Function::Floor;
use graphc_ir::{Dim, Reduction, Result, Tensor, Value, bail, ensure};
use itertools::Itertools;

use super::filter::CoordinateTransform;
use super::is_early;
use crate::arguments::non_empty;
use crate::call::Call;

/// What becomes of one axis. Its values are f64 of rank 0.
pub struct AxisResize {
    pub axis: usize,
    pub size: Dim,
    /// Unless it is just the new size over the old.
    pub scale: Option<Value>,
    /// The part of the axis that is kept, from 0 to 1, unless that is all of it.
    pub region: Option<[Value; 2]>,
}

/// A new size, and its scale if that is not just the ratio of sizes.
type Scaled = (Dim, Option<Value>);

pub fn targets(
    b: &mut Tracer,
    call: &Call,
    shape: &[Dim],
    placement: CoordinateTransform,
) -> Result<Vec<AxisResize>> {
    let axes = match call.get("axes")? {
        Some(axes) => axes_in(axes, shape.len())?,
        None => (0..shape.len()).collect(),
    };
    let old = axes.iter().map(|&axis| shape[axis].clone()).collect_vec();
    let sizes = match non_empty(b, call, 3) {
        Some(sizes) => by_sizes(b, call, &old, sizes)?,
        None => by_scales(b, call, &old)?,
    };
    let regions = match placement {
        CoordinateTransform::Crop => regions(b, call.input(1)?, axes.len())?,
        _ => vec![None; axes.len()],
    };
    let target = |(axis, (size, scale), region)| AxisResize { axis, size, scale, region };
    Ok(itertools::izip!(axes, sizes, regions).map(target).collect())
}

fn by_sizes(b: &mut Tracer, call: &Call, old: &[Dim], sizes: Value) -> Result<Vec<Scaled>> {
    let sizes = b.integers(sizes)?;
    ensure!(sizes.len() == old.len(), Invalid, "its lists differ in length");
    let policies = [
        ("stretch", None),
        ("not_larger", Some(Reduction::Min)),
        ("not_smaller", Some(Reduction::Max)),
    ];
    let Some(choice) = call.choice("keep_aspect_ratio_policy", &policies)? else {
        return Ok(sizes.into_iter().map(|size| (size, None)).collect());
    };
    let (old, sizes) = (b.vector(old)?, b.vector(&sizes)?);
    let ratios = compute(b, of(sizes).cast(F64) / of(old).cast(F64))?;
    let scale = b.reduce(choice, ratios, &[0])?;
    let scale = b.reshape(scale, &[])?;
    // A tie rounds up, even where the scale has been rounded down. Nothing else is this near one.
    let sizes = compute(b, (of(old).cast(F64) * scale + (0.5 + 1e-9)).cast(I64))?;
    let is_one = compute(b, of(scale).equals(1.0))?;
    let scale = (!truths(b, is_one)?[0]).then_some(scale);
    Ok(b.integers(sizes)?.into_iter().map(|size| (size, scale)).collect())
}

fn by_scales(b: &mut Tracer, call: &Call, old: &[Dim]) -> Result<Vec<Scaled>> {
    let given = non_empty(b, call, if is_early(call) { 1 } else { 2 });
    let scales = match (given, call.get::<&[f32]>("scales")?) {
        (Some(scales), _) => flattened(b, scales)?,
        (None, Some(scales)) => b.constant(Tensor::from_slice(&[scales.len()], scales)?)?,
        (None, None) => bail!(Invalid, "it has neither scales nor sizes"),
    };
    ensure!(has_length(b, scales, old.len()), Invalid, "each axis needs one scale");
    // A whole scale is its own factor. Any other has 0, or -1 if it is not positive.
    let whole = of(scales).equals(of(scales).then(Floor)).select(scales, 0.0);
    let factors = compute(b, of(scales).above(0.0).select(whole, -1.0).cast(I64))?;
    let (mut scaled, mut sizes) = (Vec::new(), Vec::new());
    for (index, (old, factor)) in old.iter().zip(b.integers(factors)?).enumerate() {
        let is_positive = b.extents().at_most(&Dim::ZERO, &factor);
        ensure!(is_positive, Invalid, "a scale is not a positive number");
        scaled.push(match pinned(b, &factor)? {
            0 => {
                let scale = pick(b, scales, 0, index)?;
                // In f32, as other engines do: 10 times 0.7 is then 7.
                sizes.push(compute(b, (of(scale).cast(F32) * old).cast(I64))?);
                (Dim::ZERO, Some(b.cast(scale, F64)?))
            }
            factor => (old * factor, None),
        });
    }
    if !sizes.is_empty() {
        let sizes = stack(b, &sizes, 0)?;
        let fractional = scaled.iter_mut().filter(|(_, scale)| scale.is_some());
        fractional.zip(b.integers(sizes)?).for_each(|((size, _), found)| *size = found);
    }
    Ok(scaled)
}

fn regions(b: &mut Tracer, bounds: Value, count: usize) -> Result<Vec<Option<[Value; 2]>>> {
    let bounds = flattened(b, bounds)?;
    ensure!(has_length(b, bounds, 2 * count), Invalid, "its lists differ in length");
    let bounds = b.cast(bounds, F64)?;
    let [from, to] = cut_evenly(b, bounds, 0)?;
    let are_whole = compute(b, of(from).equals(0.0) & of(to).equals(1.0))?;
    let are_whole = truths(b, are_whole)?;
    let region = |(index, is_whole): (usize, bool)| {
        Ok((!is_whole).then_some([pick(b, from, 0, index)?, pick(b, to, 0, index)?]))
    };
    are_whole.into_iter().enumerate().map(region).collect()
}

/// The elements of `conditions`. The graph is specialised on them, and not on what they compare.
fn truths(b: &mut Tracer, conditions: Value) -> Result<Vec<bool>> {
    let numbers = b.cast(conditions, I64)?;
    Ok(b.integers(numbers)?.iter().map(|number| b.extents().equal(number, &Dim::ONE)).collect())
}

fn has_length(b: &mut Tracer, vector: Value, length: usize) -> bool {
    let own = b.shape(vector).remove(0);
    b.extents().equal(&own, &length.into())
}
