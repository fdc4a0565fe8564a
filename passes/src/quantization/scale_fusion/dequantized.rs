//! Knowing which floats are dequantised integers, wherever they have been moved.

use std::collections::HashMap;

use graphc_ir::Function::{Cast, Dequantize, Mul, Sub};
use graphc_ir::{Builder, DType, Dim, Graph, Node, Op, Reduction, Result, Value, Window};

use crate::matching::{is_byte, is_non_negative, number};
use crate::quantization::as_map;
use crate::quantization::parameters::{Parameters, evaluate};
use crate::quantization::spread::Spread;

/// `(integers − zero) · scale`, in the shape of `integers`.
#[derive(Clone)]
pub(super) struct Dequantized {
    pub integers: Value,
    pub scale: Spread,
    pub zero: Spread,
}

impl Dequantized {
    pub fn new(graph: &Graph, [integers, scale, zero]: [Value; 3]) -> Self {
        let spread = |parameter| Spread::new(graph, parameter, graph.shape(integers));
        Self { integers, scale: spread(scale), zero: spread(zero) }
    }

    /// Whether both have the same constant scales and zero points, in the same places.
    pub fn has_parameters_of(&self, other: &Self, graph: &Graph) -> bool {
        let are_same = |a: &Spread, b: &Spread| {
            let are_alike = a.is_plain() && b.is_plain() && a.compact_shape() == b.compact_shape();
            let elements =
                |x: &Spread| evaluate(graph, x.value).map(|x| (x.dtype(), x.bytes().to_vec()));
            are_alike && elements(a).is_some_and(|own| Some(own) == elements(b))
        };
        are_same(&self.zero, &other.zero) && are_same(&self.scale, &other.scale)
    }

    fn is_per_tensor(&self) -> bool {
        self.scale.is_scalar() && self.zero.is_scalar()
    }
}

/// Builds nodes, and beside each one that moves dequantised floats, its twin on the integers.
/// Whichever of the two finds no user is dropped later.
#[derive(Default)]
pub(super) struct Tracker {
    forms: HashMap<Value, Dequantized>,
    pub parameters: Parameters,
}

impl Tracker {
    pub fn get(&self, value: Value) -> Option<Dequantized> {
        self.forms.get(&value).cloned()
    }

    /// Adds `node` on new operands.
    pub fn add(&mut self, builder: &mut Builder, node: &Node, operands: &[Value]) -> Result<Value> {
        let value = builder.add(node.op.clone(), operands)?;
        let form = match operands.first().and_then(|&first| self.get(first)) {
            Some(form) if !matches!(node.op, Op::Map(..)) => {
                self.moved(builder, node, operands, &form)?
            }
            _ => source(builder, value)?,
        };
        let Some(form) = form else { return Ok(value) };
        self.forms.insert(value, form);
        Ok(value)
    }

    /// The form of `node`, whose first operand has `form`.
    fn moved(
        &mut self,
        builder: &mut Builder,
        node: &Node,
        operands: &[Value],
        form: &Dequantized,
    ) -> Result<Option<Dequantized>> {
        let Some(rest) = self.other_operands(builder, node, operands, form)? else {
            return Ok(None);
        };
        let mut moved = |spread: &Spread| spread.moved(builder, &node.op, &rest, &node.ty.shape);
        let (Some(scale), Some(zero)) = (moved(&form.scale)?, moved(&form.zero)?) else {
            return Ok(None);
        };
        let integers = match &node.op {
            Op::Reshape(shape) => builder.reshape(form.integers, shape)?,
            _ => builder.add(node.op.clone(), &[&[form.integers], &rest[..]].concat())?,
        };
        Ok(Some(Dequantized { integers, scale, zero }))
    }

    /// The twin's operands after the first, if `node` has a twin.
    fn other_operands(
        &mut self,
        builder: &mut Builder,
        node: &Node,
        operands: &[Value],
        form: &Dequantized,
    ) -> Result<Option<Vec<Value>>> {
        let (graph, rest) = (builder.graph(), &operands[1..]);
        Ok(match &node.op {
            // An empty lookup accepts any index, and one of its scales would not.
            Op::Gather { .. } if node.ty.elements() == 0 => None,
            Op::Reshape(_) | Op::Transpose(_) | Op::Slice(_) | Op::Gather { .. } => {
                Some(rest.to_vec())
            }
            Op::Pad(_) => {
                let is_zero_point = number(graph, rest[0]) == Some(0.0)
                    && form.zero.is_scalar()
                    && self.parameters.may_move(graph, form.scale.value);
                is_zero_point.then(|| form.zero.build(builder)).transpose()?.map(|zero| vec![zero])
            }
            Op::Pool { reduction: Reduction::Max, kernel, window } => {
                let keeps_order = form.is_per_tensor()
                    && self.parameters.uniform(graph, form.scale.value).is_some_and(|s| s > 0.0);
                let extents = &graph.shape(operands[0])[1..];
                (keeps_order && always_meets_input(graph, extents, kernel, window)).then(Vec::new)
            }
            Op::Concat { .. } if form.is_per_tensor() => {
                let alike =
                    |part| self.forms.get(part).filter(|x| x.has_parameters_of(form, graph));
                rest.iter().map(|part| Some(alike(part)?.integers)).collect()
            }
            _ => None,
        })
    }
}

/// Whether no window lies wholly in the padding, where the maximum is −∞.
fn always_meets_input(graph: &Graph, extents: &[Dim], kernel: &[usize], window: &Window) -> bool {
    let mut axes = itertools::izip!(extents, kernel, &window.dilations, &window.padding);
    axes.all(|(extent, &taps, &dilation, (before, after))| {
        let is_short = |width: &Dim| is_non_negative(graph, &(Dim::from(taps - 1) - width));
        let both = before + after;
        let has_input = is_short(&both) || is_non_negative(graph, &(extent - 1));
        both == 0 || (dilation == 1 && is_short(before) && is_short(after) && has_input)
    })
}

/// The form of a `Dequantize`, or of one that is spelled with casts.
fn source(builder: &mut Builder, value: Value) -> Result<Option<Dequantized>> {
    let graph = builder.graph();
    let is_whole = |x: Value| graph.shape(x) == graph.shape(value);
    let cast_bytes = |x: Value| match as_map(graph, x)? {
        (Cast, &[bytes]) if is_byte(graph[bytes].ty.dtype) => Some(bytes),
        _ => None,
    };
    let spelled = |floats: Value, scale: Value| {
        let (integers, zero) = match as_map(graph, floats)? {
            (Sub, &[a, b]) => (cast_bytes(a)?, Some(cast_bytes(b)?)),
            _ => (cast_bytes(floats)?, None),
        };
        let are_alike = zero.is_none_or(|zero| graph[zero].ty.dtype == graph[integers].ty.dtype);
        (are_alike && is_whole(integers) && !is_whole(scale)).then_some((integers, scale, zero))
    };
    let found = match as_map(graph, value) {
        Some((Dequantize, &[q, scale, zero])) if is_whole(q) && graph[q].ty.dtype.size() <= 2 => {
            Some((q, scale, Some(zero)))
        }
        Some((Mul, &[a, b])) if graph[value].ty.dtype == DType::F32 => {
            spelled(a, b).or_else(|| spelled(b, a))
        }
        _ => None,
    };
    let Some((integers, scale, zero)) = found else { return Ok(None) };
    let zero = zero.map_or_else(|| builder.scalar(builder.dtype(integers), 0.0), Ok)?;
    Ok(Some(Dequantized::new(builder.graph(), [integers, scale, zero])))
}
