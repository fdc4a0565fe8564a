//! `merge-projections`: matmuls of one tensor with several weights become one wider matmul.
//!
//! The tensor is then read once, and the threads meet once. Each projection is a slice of the result.

use std::collections::BTreeMap;

use graphc_ir::Function::{self, Add, Cast, Mul, Silu, SiluMul};
use graphc_ir::{Builder, DType, Dim, Graph, Op, Replacements, Result, Span, Value};
use itertools::Itertools;

use crate::Context;
use crate::matching::{applied, either_order, is_per_column, is_per_row, replace};

/// Each slice then starts at a whole vector.
const COLUMN_MULTIPLE: usize = 16;

/// What projections must have in common to be merged.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
struct MergeKey {
    input: Value,
    input_zero: Option<Value>,
    weight_type: DType,
    becomes_float: bool,
    row_scale: Option<Value>,
}

/// `cast(input · weight) · row_scale · scale + bias`, in which each step is optional.
struct Projection {
    weight: Value,
    weight_zero: Option<Value>,
    scale: Option<Value>,
    bias: Option<Value>,
    columns: usize,
    end: Value,
}

pub(crate) fn run(graph: &Graph, context: &mut Context) -> Result<Graph> {
    let mut groups = BTreeMap::<_, Vec<_>>::new();
    for (shared, projection) in graph.computed_values().filter_map(|x| projection(graph, x)) {
        groups.entry(shared).or_default().push(projection);
    }
    let mut matches = BTreeMap::new();
    for (&shared, members) in groups.iter_mut().filter(|(_, members)| members.len() > 1) {
        keep_mergeable(graph, members, context);
        let mut start = 0;
        for member in members.iter().filter(|_| members.len() > 1) {
            matches.insert(member.end, (shared, Span::new(start, member.columns)));
            start += member.columns;
        }
    }
    let mut built = BTreeMap::new();
    replace(graph, &matches, |builder, _, (shared, columns), replaced| {
        if !built.contains_key(shared) {
            built.insert(*shared, build(builder, graph, shared, &groups[shared], replaced)?);
        }
        builder.slice_axis(built[shared], builder.rank(built[shared]) - 1, columns.clone())
    })
}

fn projection(graph: &Graph, matmul: Value) -> Option<(MergeKey, Projection)> {
    let node = &graph[matmul];
    let (Op::MatMul, &[input, weight, ref zeros @ ..]) = (&node.op, &node.operands[..]) else {
        return None;
    };
    let [_, columns] = graph.shape(weight) else { return None };
    let (input_zero, weight_zero) = (zeros.first().copied(), zeros.get(1).copied());
    let are_constant =
        graph[weight].is_constant && weight_zero.is_none_or(|x| graph[x].is_constant);
    if !are_constant {
        return None;
    }

    let cast = graph.sole_user(matmul).filter(|&x| graph[x].op == Op::Map(Cast, DType::F32));
    let mut end = cast.unwrap_or(matmul);
    let (mut row_scale, mut scale, mut bias) = (None, None, None);
    if graph[end].ty.dtype == DType::F32 {
        let step = |x: Value, function: Function| {
            let user = graph.sole_user(x).filter(|&user| graph[user].ty == graph[x].ty)?;
            let [_, other] = either_order(graph, user, function).find(|&[own, _]| own == x)?;
            Some((user, other))
        };
        let per_column =
            |&(_, x): &(Value, Value)| graph[x].is_constant && is_per_column(graph.shape(x));
        let per_row = |&(_, x): &(Value, Value)| is_per_row(graph.shape(x));
        // A lone constant scalar is the projection's own scale, and so need not be shared.
        let is_own = |found: &(Value, Value)| {
            per_column(found) && step(found.0, Mul).filter(per_column).is_none()
        };
        if let Some((next, by)) = step(end, Mul).filter(|found| per_row(found) && !is_own(found)) {
            (end, row_scale) = (next, Some(by));
        }
        for (function, operand) in [(Mul, &mut scale), (Add, &mut bias)] {
            if let Some((next, constant)) = step(end, function).filter(per_column) {
                (end, *operand) = (next, Some(constant));
            }
        }
    }
    let (weight_type, becomes_float) = (graph[weight].ty.dtype, cast.is_some());
    Some((
        MergeKey { input, input_zero, weight_type, becomes_float, row_scale },
        Projection { weight, weight_zero, scale, bias, columns: columns.as_usize()?, end },
    ))
}

fn keep_mergeable(graph: &Graph, members: &mut Vec<Projection>, context: &mut Context) {
    let mut refuse = |member: &Projection, why: &str| {
        context.refuse(&graph[member.end], "merging with the projections beside it", why);
    };
    for member in members.extract_if(.., |member| member.columns % COLUMN_MULTIPLE != 0) {
        refuse(&member, &format!("its columns are no multiple of {COLUMN_MULTIPLE}"));
    }
    let ends = members.iter().map(|member| member.end).sorted().collect_vec();
    let loses_epilogue = |member: &mut Projection| {
        let user = graph.sole_user(member.end).filter(|&x| matches!(graph[x].op, Op::Map(..)));
        user.is_some_and(|user| {
            let pair =
                gated_pair(graph, user).or_else(|| gated_pair(graph, graph.sole_user(user)?));
            !pair.is_some_and(|pair| {
                pair.contains(&member.end) && pair.iter().all(|x| ends.binary_search(x).is_ok())
            })
        })
    };
    for member in members.extract_if(.., loses_epilogue) {
        refuse(&member, "the map after it could no longer be fused");
    }
}

/// `[gate, up]`, if `value` is `silu(gate) · up`.
fn gated_pair(graph: &Graph, value: Value) -> Option<[Value; 2]> {
    applied(graph, value, SiluMul).or_else(|| {
        either_order(graph, value, Mul)
            .find_map(|[gate, up]| applied(graph, gate, Silu).map(|[gate]| [gate, up]))
    })
}

fn build(
    builder: &mut Builder,
    graph: &Graph,
    shared: &MergeKey,
    members: &[Projection],
    replaced: &Replacements,
) -> Result<Value> {
    let weights = members.iter().map(|member| copy_constant(builder, graph, member.weight));
    let weights = weights.collect::<Result<Vec<_>>>()?;
    let mut operands = vec![replaced[shared.input], builder.concat(&weights, 1)?];
    let columns = MergedColumns { graph, members };
    if let Some(zero) = shared.input_zero {
        operands.push(replaced[zero]);
        operands.extend(columns.joined(builder, |member| member.weight_zero, 0.0, 2)?);
    }
    let mut x = builder.add(Op::MatMul, &operands)?;
    if shared.becomes_float {
        x = builder.cast(x, DType::F32)?;
    }
    let rank = builder.rank(x);
    let steps = [
        (Mul, shared.row_scale.map(|scale| replaced[scale])),
        (Mul, columns.joined(builder, |member| member.scale, 1.0, rank)?),
        // Adding −0 changes nothing, not even −0.
        (Add, columns.joined(builder, |member| member.bias, -0.0, rank)?),
    ];
    for (function, operand) in steps {
        if let Some(operand) = operand {
            x = builder.add(Op::Map(function, DType::F32), &[x, operand])?;
        }
    }
    Ok(x)
}

struct MergedColumns<'a> {
    graph: &'a Graph,
    members: &'a [Projection],
}

impl MergedColumns<'_> {
    /// One element for each merged column, if any member has this `part`. The rest get `neutral`.
    fn joined(
        &self,
        builder: &mut Builder,
        part: fn(&Projection) -> Option<Value>,
        neutral: f64,
        rank: usize,
    ) -> Result<Option<Value>> {
        let Some(first) = self.members.iter().find_map(part) else { return Ok(None) };
        if self.graph[first].ty.rank() == 0 && self.members.iter().map(part).all_equal() {
            return copy_constant(builder, self.graph, first).map(Some);
        }
        let mut parts = Vec::new();
        for member in self.members {
            let own = match part(member) {
                Some(own) => copy_constant(builder, self.graph, own)?,
                None => builder.scalar(self.graph[first].ty.dtype, neutral)?,
            };
            let shape = [vec![Dim::ONE; rank - 1], vec![member.columns.into()]].concat();
            parts.push(builder.broadcast(own, &shape)?);
        }
        builder.concat(&parts, rank - 1).map(Some)
    }
}

/// Adds a constant value ahead of its turn, as those of the later members must be.
fn copy_constant(builder: &mut Builder, graph: &Graph, value: Value) -> Result<Value> {
    let mut copies = BTreeMap::new();
    for old in graph.ancestors([value], |_| false) {
        let operands = graph[old].operands.iter().map(|operand| copies[operand]).collect_vec();
        copies.insert(old, builder.add(graph[old].op.clone(), &operands)?);
    }
    Ok(copies[&value])
}
