//! Gives quantised matmuls the whole groups that their microkernels take.

use std::collections::BTreeMap;

use graphc_heuristics::tuning::gemm::LEAST_GROUP;
use graphc_ir::{Builder, Dim, Graph, Op, QuantizedMatMul, Result, Value, decompose};

use crate::Context;
use crate::matching::{number, replace};

/// Spells out the quantised matmuls whose weights can't be packed, or gain nothing by it.
pub(crate) fn expand_unpackable(graph: &Graph, context: &mut Context) -> Result<Graph> {
    let mut found = BTreeMap::new();
    for value in graph.live_values() {
        let node = &graph[value];
        let (Op::QuantizedMatMul(op), [_, weights @ ..]) = (&node.op, &node.operands[..]) else {
            continue;
        };
        // Each run can pack codes of a fixed shape that all have one known scale and zero point.
        let is_known_scalar = |&x: &Value| graph[x].is_constant && graph[x].ty.rank() == 0;
        let are_uniform = graph[weights[0]].ty.elements().as_usize().is_some()
            && weights[1..].iter().all(is_known_scalar)
            && graph[weights[2]].ty.dtype.is_integer()
            && number(graph, weights[2]).is_some();
        if !are_uniform && !weights.iter().all(|&part| graph[part].is_constant) {
            context.refuse(node, "keeping the weights narrow", "they are not constant");
        } else if op.group < LEAST_GROUP {
            context.refuse(node, "keeping the weights narrow", "too few rows share a scale");
        } else if graph[weights[0]].ty.elements() != 0 {
            continue;
        }
        found.insert(value, node);
    }
    replace(graph, &found, |b, _, node, new| decompose(b, &node.op, &new.of(&node.operands)))
}

/// Adds `op` with each group filled up to a `multiple` of codes, and the last as long as the
/// others. Zeros in the activations cancel what is added.
pub(super) fn with_whole_groups(
    b: &mut Builder,
    op: QuantizedMatMul,
    operands: &[Value],
    multiple: usize,
) -> Result<Value> {
    let k = b.shape(operands[1])[0].as_usize().expect("weights have constant shapes");
    let (groups, given) = (k.div_ceil(op.group), op.group.min(k));
    let group = given.next_multiple_of(multiple);
    let last = b.rank(operands[0]) - 1;
    let mut filled = |x: Value, axis: usize| {
        let x = lengthened(b, x, axis, groups * given)?;
        if group == given {
            return Ok(x);
        }
        let shape = b.shape(x);
        let with = |k: &[Dim]| [&shape[..axis], k, &shape[axis + 1..]].concat();
        let split = b.reshape(x, &with(&[groups.into(), given.into()]))?;
        let split = lengthened(b, split, axis + 1, group)?;
        b.reshape(split, &with(&[(groups * group).into()]))
    };
    let codes = filled(operands[1], 0)?;
    let x = filled(operands[0], last)?;
    let op = Op::QuantizedMatMul(QuantizedMatMul { group, ..op });
    b.add(op, &[x, codes, operands[2], operands[3]])
}

/// `x` with zeros at the end of an axis, which then has this `extent`.
fn lengthened(b: &mut Builder, x: Value, axis: usize, extent: usize) -> Result<Value> {
    let mut widths = vec![(Dim::ZERO, Dim::ZERO); b.rank(x)];
    widths[axis].1 = Dim::from(extent) - &b.shape(x)[axis];
    let zero = b.scalar(b.dtype(x), 0.0)?;
    b.pad(x, widths, zero)
}
