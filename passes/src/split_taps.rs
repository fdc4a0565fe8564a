//! `split-taps`: fills the vectors of a conv that has few outputs.
//!
//! Three outputs would use three lanes. So each tap along the width becomes an output channel of
//! its own, and a pool then adds up those that belong to one pixel.

use std::collections::BTreeMap;

use graphc_heuristics::tuning::gemm::LEAST_SPLIT_K;
use graphc_ir::{Builder, DType, Dim, Graph, Op, Reduction, Result, Value, Window};

use crate::{Context, matching};

pub(crate) fn run(graph: &Graph, context: &mut Context) -> Result<Graph> {
    let lanes = context.settings.target.isa.lanes();
    let convs = graph.values().filter_map(|conv| Some((conv, suited(graph, conv, lanes)?)));
    matching::replace(graph, &convs.collect::<BTreeMap<_, _>>(), |b, conv, found, replaced| {
        let operands = replaced.of(&graph[conv].operands);
        let result = split(b, [operands[0], operands[1]], found)?;
        b.reshape(result, graph.shape(conv))
    })
}

/// The window and the kernel's width, if splitting at least halves the vector multiply-adds.
fn suited(graph: &Graph, conv: Value, lanes: usize) -> Option<(&Window, usize)> {
    let node = &graph[conv];
    let (Op::Conv { window, groups: 1 }, &[_, w]) = (&node.op, &node.operands[..]) else {
        return None;
    };
    let shape = graph.shape(w).iter().map(Dim::as_usize).collect::<Option<Vec<_>>>()?;
    let &[outputs @ (1..), ref other_taps @ .., taps, channels] = &shape[..] else { return None };
    let suits = node.ty.dtype == DType::F32
        && graph[w].is_constant
        && window.strides.last() == Some(&1)
        && other_taps.iter().product::<usize>() * channels >= LEAST_SPLIT_K
        && (1..=taps * outputs.div_ceil(lanes) / 2).contains(&(taps * outputs).div_ceil(lanes));
    suits.then_some((window, taps))
}

/// The conv's results as `[lines, pixels, outputs]`.
fn split(b: &mut Builder, [x, w]: [Value; 2], &(window, taps): &(&Window, usize)) -> Result<Value> {
    let mut shape = b.shape(w);
    let (width_axis, outputs) = (shape.len() - 2, shape[0].clone());
    (shape[0], shape[width_axis]) = (&outputs * taps, Dim::ONE);
    let w = b.move_axis(w, width_axis, 0)?;
    let w = b.reshape(w, &shape)?;
    let terms = b.add(Op::Conv { window: window.clone(), groups: 1 }, &[x, w])?;

    // Term `t` of pixel `p` is at `p · taps + t`, and pixel `p` needs that of `p + t · dilation`.
    let shape = b.shape(terms);
    let lines = [shape[..width_axis].iter().product(), &shape[width_axis] * taps, outputs];
    let terms = b.reshape(terms, &lines)?;
    let dilations = vec![window.dilations[width_axis - 1] * taps + 1];
    let window = Window::unpadded(vec![taps], dilations);
    b.add(Op::Pool { reduction: Reduction::Sum, kernel: vec![taps], window }, &[terms])
}
