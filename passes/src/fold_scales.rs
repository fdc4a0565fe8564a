//! `fold-scales`: turns the constant arithmetic after a matmul or conv into one scale and one bias,
//! which an epilogue can apply.
//!
//! Arithmetic with a constant per output channel, such as a batch norm, becomes one scale and then
//! one bias. Zeros that are padded on before a conv become its own padding.

use std::collections::BTreeMap;

use graphc_ir::Function::{self, Add, Div, Mul, Sub};
use graphc_ir::{Builder, DType, Dim, Graph, Op, Result, Tensor, Value};
use itertools::Itertools;

use crate::Context;
use crate::matching::{is_per_column, is_predicated, number, replace, small_constant};

enum Folded {
    /// The chain that ends here.
    Chain { gemm: Value, affine: Affine },
    /// This conv, on other operands.
    Conv { op: Op, operands: Vec<Value> },
}

pub(crate) fn run(graph: &Graph, context: &mut Context) -> Result<Graph> {
    let mut matches = BTreeMap::new();
    for gemm in graph.computed_values() {
        let node = &graph[gemm];
        matches.extend(with_own_padding(graph, gemm).map(|conv| (gemm, conv)));
        if !node.op.is_gemm() || node.ty.dtype != DType::F32 {
            continue;
        }
        let (mut end, mut affine, mut functions) = (gemm, Affine::identity(), Vec::new());
        while let Some((next, function, constant)) = step_after(graph, end) {
            let Some(longer) = affine.followed_by(function, &constant) else {
                let why = "a constant is not finite, or a scale is 0";
                context.refuse(&graph[next], "folding into the scale and bias", why);
                break;
            };
            (end, affine) = (next, longer);
            functions.push(function);
        }
        // A lone division is left, since its reciprocal would save no step and would round.
        if !matches!(functions[..], [] | [Mul] | [Add] | [Div] | [Mul, Add]) {
            matches.insert(end, Folded::Chain { gemm, affine });
        }
    }
    replace(graph, &matches, |builder, _, folded, replaced| match folded {
        Folded::Chain { gemm, affine } => affine.build(builder, replaced[*gemm]),
        Folded::Conv { op, operands } => builder.add(op.clone(), &replaced.of(operands)),
    })
}

/// The only user of `x`, if it applies a function to `x` and a small constant per channel.
fn step_after(graph: &Graph, x: Value) -> Option<(Value, Function, Vec<f64>)> {
    let user = graph.sole_user(x).filter(|&user| graph[user].ty == graph[x].ty)?;
    let (function, constant) = match (&graph[user].op, &graph[user].operands[..]) {
        (&Op::Map(function @ (Add | Sub | Mul | Div), _), &[a, b]) if a == x => (function, b),
        (&Op::Map(function @ (Add | Mul), _), &[a, _]) => (function, a),
        _ => return None,
    };
    let elements =
        is_per_column(graph.shape(constant)).then(|| small_constant(graph, constant))??;
    Some((user, function, elements.to_floats().ok().filter(|all| !all.is_empty())?))
}

/// `x · scale + bias`. Each list has one element, or one for each channel.
struct Affine {
    scale: Option<Vec<f64>>,
    bias: Option<Vec<f64>>,
}

impl Affine {
    fn identity() -> Self {
        Self { scale: None, bias: None }
    }

    /// Nothing if the result would send an infinity or NaN elsewhere than the steps do.
    fn followed_by(&self, function: Function, constant: &[f64]) -> Option<Self> {
        let apply = |own: &[f64]| {
            let pairs = own.iter().cycle().zip(constant.iter().cycle());
            let results = pairs.take(own.len().max(constant.len())).map(|(a, b)| match function {
                Add => a + b,
                Sub => a - b,
                Mul => a * b,
                _ => a / b,
            });
            results.collect_vec()
        };
        let (scale, bias) = (self.scale.as_deref(), self.bias.as_deref());
        let (scale, bias) = match function {
            Add | Sub => (self.scale.clone(), Some(apply(bias.unwrap_or(&[0.0])))),
            _ => (Some(apply(scale.unwrap_or(&[1.0]))), bias.map(apply)),
        };
        let is_tame = scale.iter().flatten().all(|&x| (x as f32).is_normal())
            && bias.iter().flatten().all(|&x| (x as f32).is_finite());
        is_tame.then_some(Self { scale, bias })
    }

    fn build(&self, builder: &mut Builder, mut x: Value) -> Result<Value> {
        for (function, elements) in [(Mul, &self.scale), (Add, &self.bias)] {
            let Some(elements) = elements else { continue };
            let mut shape = Vec::new();
            if elements.len() > 1 {
                shape.resize(builder.rank(x) - 1, 1);
                shape.push(elements.len());
            }
            let constant = Tensor::from_floats(DType::F32, &shape, elements.iter().copied())?;
            let constant = builder.constant(constant)?;
            x = builder.add(Op::Map(function, DType::F32), &[x, constant])?;
        }
        Ok(x)
    }
}

/// The conv `value` with the pad that it reads as padding of its own.
fn with_own_padding(graph: &Graph, value: Value) -> Option<Folded> {
    let node = &graph[value];
    let Op::Conv { window, groups } = &node.op else { return None };
    let pad = &graph[node.operands[0]];
    let (Op::Pad(widths), &[x, fill]) = (&pad.op, &pad.operands[..]) else { return None };
    let [batch, spatial @ .., channels] = &widths[..] else { return None };
    let zero_point = node.operands.get(2).map_or(Some(0.0), |&zero| number(graph, zero));
    let is_neutral = node.operands.get(2) == Some(&fill)
        || (zero_point.is_some() && zero_point == number(graph, fill));
    // A patch's conv shares the pad with its base, so padding of its own would be a second copy.
    let is_shared = is_predicated(graph, value) && graph.sole_user(node.operands[0]).is_none();
    if is_shared || !is_neutral || [batch, channels] != [&(Dim::ZERO, Dim::ZERO); 2] {
        return None;
    }
    let mut window = window.clone();
    for (own, (before, after)) in window.padding.iter_mut().zip(spatial) {
        *own = (&own.0 + before, &own.1 + after);
    }
    let operands = [&[x], &node.operands[1..]].concat();
    Some(Folded::Conv { op: Op::Conv { window, groups: *groups }, operands })
}
