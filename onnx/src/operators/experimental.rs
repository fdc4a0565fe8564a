//! The experimental operators that ONNX dropped after opset 9. Early converters wrote them.

use graphc_frontend::Tracer;
use graphc_frontend::emit::{along, extent_of, map_widened, shape_of};
use graphc_frontend::formula::{compute, of};
use graphc_ir::{Dim, Result, Span, Tensor, Value, bail, ensure};

use super::activation::{by_name, softplus};
use super::slicing::slice;
use crate::call::Call;
use crate::operator::{Operator, one};

pub const OPERATORS: &[Operator] = &[
    one("Affine", 1, "alpha beta", by_name),
    one("ScaledTanh", 1, "alpha beta", by_name),
    one("ParametricSoftplus", 1, "alpha beta", parametric_softplus),
    one("Scale", 1, "scale", |b, call| {
        let scale = call.get_or("scale", 1.0)?;
        map_widened(b, call.input(0)?, |x| of(x) * scale)
    }),
    one("ImageScaler", 1, "bias scale", scale_image),
    one("Crop", 1, "border scale", crop),
    one("DynamicSlice", 4, "", slice),
];

fn parametric_softplus(b: &mut Tracer, call: &Call) -> Result<Value> {
    let (alpha, beta) = (call.require::<f64>("alpha")?, call.require::<f64>("beta")?);
    let scaled = compute(b, of(call.input(0)?) * beta)?;
    map_widened(b, scaled, |x| softplus(x) * alpha)
}

fn scale_image(b: &mut Tracer, call: &Call) -> Result<Value> {
    let (x, given) = (call.input(0)?, call.get_or::<&[f32]>("bias", &[])?);
    let mut bias = None;
    if !given.is_empty() {
        let (channels, count) = (extent_of(b, x, 1)?, given.len());
        let fits = b.extents().equal(&channels, &count.into());
        ensure!(fits, Invalid, "it has {count} biases for {channels} channels");
        let vector = b.constant(Tensor::from_slice(&[count], given)?)?;
        bias = Some(of(along(b, vector, 1, b.rank(x))?).cast(b.dtype(x).accumulator()));
    }
    let scale = call.get_or("scale", 1.0)?;
    map_widened(b, x, |x| (of(x) * scale).plus(bias))
}

fn crop(b: &mut Tracer, call: &Call) -> Result<Value> {
    let x = call.input(0)?;
    let [batch, channels, height, width] = shape_of(b, x)?;
    let [left, top, right, bottom] = call.require::<Vec<usize>>("border")?[..] else {
        bail!(Invalid, "border must have four entries")
    };
    let [rows, columns] = match call.get_or("scale", Vec::new())?[..] {
        [] => [height - top - bottom, width - left - right],
        [rows, columns] => [rows, columns].map(Dim::from),
        _ => bail!(Invalid, "scale must have two entries"),
    };
    let whole = [batch, channels].map(|extent| Span::whole(&extent));
    b.slice(x, [whole, [Span::new(top, rows), Span::new(left, columns)]].concat())
}
