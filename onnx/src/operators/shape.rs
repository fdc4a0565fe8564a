//! Operators that read a shape, or put the same elements in another.

use graphc_frontend::Tracer;
use graphc_frontend::emit::{axes_in, axis_in, shape_of, share};
use graphc_ir::{DType, Dim, List, Result, Shape, Value, bail, ensure, error};
use itertools::{Itertools, izip};

use crate::arguments::{listed, listed_dims};
use crate::call::Call;
use crate::operator::{ANY, Operator, one};

pub const OPERATORS: &[Operator] = &[
    one("Shape", 1, "start end", shape),
    one("Size", 1, "", size),
    one("Reshape", 2, "allowzero shape", reshape),
    one("Flatten", 1, "axis", flatten),
    one("Squeeze", 2, "axes", squeeze),
    one("Unsqueeze", 2, "axes", unsqueeze),
    one("Transpose", 1, "perm", transpose),
    one("Expand", 2, "", expand),
    one("Tile", 2, "", tile),
    one("Concat", ANY, "axis", concat),
    one("DepthToSpace", 1, "blocksize mode", depth_to_space),
    one("SpaceToDepth", 1, "blocksize mode", space_to_depth),
];

fn shape(b: &mut Tracer, call: &Call) -> Result<Value> {
    let shape = b.shape(call.input(0)?);
    let rank = shape.len() as i64;
    let place = |at: i64| if at < 0 { at + rank } else { at }.clamp(0, rank) as usize;
    let (start, end) = (place(call.get_or("start", 0)?), place(call.get_or("end", rank)?));
    b.vector(&shape[start..end.max(start)])
}

fn size(b: &mut Tracer, call: &Call) -> Result<Value> {
    b.extent(&b.graph()[call.input(0)?].ty.elements(), DType::I64)
}

fn reshape(b: &mut Tracer, call: &Call) -> Result<Value> {
    let x = call.input(0)?;
    let Some(mut shape) = listed_dims(b, call, "shape", 1)? else {
        bail!(Invalid, "it is given no shape")
    };
    let most = b.graph().limits().rank;
    ensure!(shape.len() <= most, Limit, "the result has more than {most} axes");
    let (own, zero_copies) = (b.shape(x), !call.flag("allowzero")?);
    let mut inferred = None;
    for (axis, dim) in shape.iter_mut().enumerate() {
        // An extent that is the input's own comes out the same whether or not it is 0.
        if own.get(axis) == Some(dim) {
            continue;
        }
        if b.extents().equal(dim, &Dim::from(-1)) {
            ensure!(inferred.replace(axis).is_none(), Invalid, "more than one extent is -1");
            *dim = Dim::ONE;
        } else if zero_copies && b.extents().equal(dim, &Dim::ZERO) {
            let missing = || error!(Invalid, "{} has no axis {axis} to copy", List(&own));
            *dim = own.get(axis).ok_or_else(missing)?.clone();
        }
    }
    if let Some(axis) = inferred {
        shape[axis] = share(b, &own.iter().product(), shape.iter().product::<Dim>())?;
    }
    b.reshape(x, &shape)
}

fn flatten(b: &mut Tracer, call: &Call) -> Result<Value> {
    let x = call.input(0)?;
    let (shape, axis) = (b.shape(x), call.get_or("axis", 1)?);
    let axis = if axis == shape.len() as i64 { shape.len() } else { axis_in(axis, shape.len())? };
    b.reshape(x, &[shape[..axis].iter().product(), shape[axis..].iter().product()])
}

fn squeeze(b: &mut Tracer, call: &Call) -> Result<Value> {
    let x = call.input(0)?;
    let shape = b.shape(x);
    let axes = listed(b, call, "axes", 1)?.filter(|axes| !axes.is_empty());
    let axes = axes.map(|axes| axes_in(&axes, shape.len())).transpose()?;
    let mut kept = Vec::new();
    for (axis, dim) in shape.into_iter().enumerate() {
        let is_named = axes.as_ref().map(|axes| axes.contains(&axis));
        if is_named == Some(false) || !b.extents().equal(&dim, &Dim::ONE) {
            ensure!(is_named != Some(true), Invalid, "axis {axis} has extent {dim}, not 1");
            kept.push(dim);
        }
    }
    b.reshape(x, &kept)
}

fn unsqueeze(b: &mut Tracer, call: &Call) -> Result<Value> {
    let x = call.input(0)?;
    let Some(axes) = listed(b, call, "axes", 1)? else { bail!(Invalid, "it is given no axes") };
    let mut shape = b.shape(x);
    for axis in axes_in(&axes, shape.len() + axes.len())?.into_iter().sorted() {
        shape.insert(axis, Dim::ONE);
    }
    b.reshape(x, &shape)
}

fn transpose(b: &mut Tracer, call: &Call) -> Result<Value> {
    let x = call.input(0)?;
    let permutation = match call.get("perm")? {
        Some(axes) => axes_in(axes, b.rank(x))?,
        None => (0..b.rank(x)).rev().collect(),
    };
    b.transpose(x, &permutation)
}

fn expand(b: &mut Tracer, call: &Call) -> Result<Value> {
    let [x, shape] = call.inputs()?;
    let shape = b.integers(shape)?;
    let shape = b.broadcast_shapes(&b.shape(x), &shape)?;
    b.broadcast(x, &shape)
}

fn tile(b: &mut Tracer, call: &Call) -> Result<Value> {
    let [x, repeats] = call.inputs()?;
    let (shape, repeats) = (b.shape(x), b.integers(repeats)?);
    ensure!(repeats.len() == shape.len(), Invalid, "each axis needs one count");
    let (mut spaced, mut repeated) = (Vec::new(), Vec::new());
    for (dim, times) in shape.iter().zip(&repeats) {
        if *times != 1 {
            spaced.push(Dim::ONE);
            repeated.push(times.clone());
        }
        spaced.push(dim.clone());
        repeated.push(dim.clone());
    }
    let x = b.reshape(x, &spaced)?;
    let x = b.broadcast(x, &repeated)?;
    b.reshape(x, &shape.iter().zip(&repeats).map(|(dim, times)| dim * times).collect_vec())
}

fn concat(b: &mut Tracer, call: &Call) -> Result<Value> {
    let mut parts = call.all_inputs()?;
    // PyTorch lets an empty vector join tensors of any rank, and exports it so.
    if parts.iter().any(|&part| b.rank(part) > 1) {
        parts.retain(|&part| b.graph().shape(part) != [Dim::ZERO]);
    }
    let axis = axis_in(call.require("axis")?, b.rank(parts[0]))?;
    let parts = without_strays(b, parts, axis);
    b.concat(&parts, axis)
}

/// Drops the parts that are empty along `axis` and have other extents, as ONNX Runtime does.
///
/// An empty part that fits stays, so that the code for an empty cache serves it once it has grown.
fn without_strays(b: &mut Tracer, parts: Vec<Value>, axis: usize) -> Vec<Value> {
    let shapes = parts.iter().map(|&part| b.shape(part)).collect_vec();
    let extents = b.extents();
    let hints = |shape: &Shape| shape.iter().map(|dim| extents.hint(dim)).collect_vec();
    let sizes = shapes.iter().map(hints).collect_vec();
    let is_empty = |sizes: &[i64]| sizes.get(axis) == Some(&0);
    let Some(full) = sizes.iter().find(|sizes| !is_empty(sizes)) else { return parts };
    let fits =
        |own: &[i64]| own.iter().zip(full).enumerate().all(|(at, (a, b))| at == axis || a == b);
    let mut is_stray = |shape: &Shape, sizes: &[i64]| {
        is_empty(sizes) && !fits(sizes) && extents.equal(&shape[axis], &Dim::ZERO)
    };
    let all = izip!(parts, &shapes, &sizes);
    all.filter(|(_, shape, sizes)| !is_stray(shape, sizes)).map(|(part, ..)| part).collect()
}

/// The side of a block, and whether the channels vary fastest within the depth.
fn block_layout(call: &Call) -> Result<(Dim, bool)> {
    let side = call.require::<usize>("blocksize")?.into();
    Ok((side, call.choice("mode", &[("DCR", true), ("CRD", false)])?))
}

fn rearrange(
    b: &mut Tracer,
    x: Value,
    split: [&Dim; 6],
    order: [usize; 6],
    joined: [Dim; 4],
) -> Result<Value> {
    let x = b.reshape(x, &split.map(Dim::clone))?;
    let x = b.transpose(x, &order)?;
    b.reshape(x, &joined)
}

fn depth_to_space(b: &mut Tracer, call: &Call) -> Result<Value> {
    let x = call.input(0)?;
    let ([n, depth, h, w], (side, channels_last)) = (shape_of(b, x)?, block_layout(call)?);
    let c = share(b, &depth, &side * &side)?;
    let joined = [n.clone(), c.clone(), &h * &side, &w * &side];
    match channels_last {
        true => rearrange(b, x, [&n, &side, &side, &c, &h, &w], [0, 3, 4, 1, 5, 2], joined),
        false => rearrange(b, x, [&n, &c, &side, &side, &h, &w], [0, 1, 4, 2, 5, 3], joined),
    }
}

fn space_to_depth(b: &mut Tracer, call: &Call) -> Result<Value> {
    let x = call.input(0)?;
    let ([n, c, h, w], (side, channels_last)) = (shape_of(b, x)?, block_layout(call)?);
    let (h, w) = (share(b, &h, &side)?, share(b, &w, &side)?);
    let joined = [n.clone(), &c * &side * &side, h.clone(), w.clone()];
    let order = if channels_last { [0, 3, 5, 1, 2, 4] } else { [0, 1, 3, 5, 2, 4] };
    rearrange(b, x, [&n, &c, &h, &side, &w, &side], order, joined)
}
