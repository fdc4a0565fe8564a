//! `im2col`: makes a matmul of an int8 conv, on a CPU whose fast byte instruction saturates.
//!
//! That instruction takes rows that are [split](graphc_plan::machine::RowFormat::Split), so each
//! window must be copied into a row of its own.

use std::collections::BTreeMap;

use graphc_heuristics::tuning::gemm::{
    LEAST_IM2COL_CHANNELS, LEAST_IM2COL_OUTPUTS, MOST_IM2COL_TAPS,
};
use graphc_ir::{Dim, Graph, Op, Result, Span, Value, Window};
use itertools::Itertools;

use crate::legalise::without_padding;
use crate::{Context, GemmSelector, matching};

pub(crate) fn run(graph: &Graph, context: &mut Context) -> Result<Graph> {
    let (formats, mut convs) = (GemmSelector::new(graph, context.settings), BTreeMap::new());
    for conv in graph.computed_values() {
        if let Some((window, kernel, k)) = suited(graph, conv)
            && formats.would_split(conv, k)?
        {
            convs.insert(conv, (window, kernel, k));
        }
    }
    matching::replace(graph, &convs, |b, conv, (window, kernel, k), replaced| {
        let (mut operands, shape) = (replaced.of(&graph[conv].operands), graph.shape(conv));
        let fill = match operands.get(2) {
            Some(&zero) => zero,
            None => b.scalar(b.dtype(operands[0]), 0.0)?,
        };
        let (x, _) = without_padding(b, operands[0], window, fill)?;
        let mut pixels = Vec::new();
        for tap in kernel.iter().map(|&taps| 0..taps).multi_cartesian_product() {
            let mut spans = b.shape(x).iter().map(Span::whole).collect_vec();
            for (axis, position) in tap.into_iter().enumerate() {
                let first = Span::new(position * window.dilations[axis], &shape[axis + 1]);
                spans[axis + 1] = Span { step: window.strides[axis] as i64, ..first };
            }
            pixels.push(b.slice(x, spans)?);
        }
        operands[0] = b.concat(&pixels, shape.len() - 1)?;
        let w = b.reshape(operands[1], &[shape[shape.len() - 1].clone(), (*k).into()])?;
        operands[1] = b.transpose(w, &[1, 0])?;
        if let Some(w_zero) = operands.get_mut(3) {
            *w_zero = b.reshape(*w_zero, &[Dim::ONE, b.graph()[*w_zero].ty.elements()])?;
        }
        b.add(Op::MatMul, &operands)
    })
}

/// The window, the kernel and the K of a conv of bytes that is large enough to pay for the copies.
fn suited(graph: &Graph, conv: Value) -> Option<(&Window, Vec<usize>, usize)> {
    let node = &graph[conv];
    let (Op::Conv { window, groups: 1 }, &[x, w, ref zeros @ ..]) = (&node.op, &node.operands[..])
    else {
        return None;
    };
    let shape = graph.shape(w).iter().map(Dim::as_usize).collect::<Option<Vec<_>>>()?;
    let &[outputs, ref kernel @ .., channels] = &shape[..] else { return None };
    let taps = kernel.iter().product::<usize>();
    let suits = [x, w].iter().all(|&operand| matching::is_byte(graph[operand].ty.dtype))
        && zeros.first().is_none_or(|&zero| graph[zero].ty.dtype == graph[x].ty.dtype)
        && channels >= LEAST_IM2COL_CHANNELS
        && outputs >= LEAST_IM2COL_OUTPUTS
        && (1..=MOST_IM2COL_TAPS).contains(&taps);
    suits.then(|| (window, kernel.to_vec(), taps * channels))
}
