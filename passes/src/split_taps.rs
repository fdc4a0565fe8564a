//! `split-taps`: fills the vectors of a conv that has few outputs.
//!
//! Three outputs would use three lanes. So each tap along the width becomes an output channel of
//! its own, and a pool then adds up those that belong to one pixel. A filter, which has one
//! channel in and one out, becomes a multiply-add for each tap, whose vectors run along the width.

use std::collections::BTreeMap;

use graphc_heuristics::tuning::gemm::{LEAST_SPLIT_K, MOST_FILTER_TAPS};
use graphc_ir::Function::{Mul, MulAdd};
use graphc_ir::{Builder, DType, Dim, Graph, Op, Reduction, Result, Span, Value, Window};
use itertools::Itertools;

use crate::{Context, matching};

/// What a conv becomes.
enum Form {
    /// A conv with this many times the outputs, and a pool.
    Pooled {
        taps: usize,
    },
    Filter {
        kernel: Vec<usize>,
    },
}

pub(crate) fn run(graph: &Graph, context: &mut Context) -> Result<Graph> {
    let lanes = context.settings.target.isa.lanes();
    let convs = graph.values().filter_map(|conv| Some((conv, suited(graph, conv, lanes)?)));
    matching::replace(graph, &convs.collect::<BTreeMap<_, _>>(), |b, conv, found, replaced| {
        let operands = replaced.of(&graph[conv].operands);
        let operands = [operands[0], operands[1]];
        let result = match found {
            (window, Form::Pooled { taps }) => split(b, operands, window, *taps)?,
            (window, Form::Filter { kernel }) => {
                filter(b, operands, window, kernel, graph.shape(conv))?
            }
        };
        b.reshape(result, graph.shape(conv))
    })
}

/// The window and the new form, if splitting at least halves the vector multiply-adds.
fn suited(graph: &Graph, conv: Value, lanes: usize) -> Option<(&Window, Form)> {
    let node = &graph[conv];
    let (Op::Conv { window, groups: 1 }, &[_, w]) = (&node.op, &node.operands[..]) else {
        return None;
    };
    let shape = graph.shape(w).iter().map(Dim::as_usize).collect::<Option<Vec<_>>>()?;
    let &[outputs @ (1..), ref other_taps @ .., taps, channels] = &shape[..] else { return None };
    if node.ty.dtype != DType::F32 || !graph[w].is_constant {
        return None;
    }
    let width = graph.extents().size_hint(&node.ty.shape[other_taps.len() + 1]);
    if (outputs, channels) == (1, 1)
        && shape.iter().product::<usize>() <= MOST_FILTER_TAPS
        && width >= lanes
    {
        return Some((window, Form::Filter { kernel: [other_taps, &[taps]].concat() }));
    }
    let suits = window.strides.last() == Some(&1)
        && other_taps.iter().product::<usize>() * channels >= LEAST_SPLIT_K
        && (1..=taps * outputs.div_ceil(lanes) / 2).contains(&(taps * outputs).div_ceil(lanes));
    suits.then_some((window, Form::Pooled { taps }))
}

/// The conv's results as `[lines, pixels, outputs]`.
fn split(b: &mut Builder, [x, w]: [Value; 2], window: &Window, taps: usize) -> Result<Value> {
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

/// The results of a filter, which have the shape `result` but for its one channel.
fn filter(
    b: &mut Builder,
    [x, w]: [Value; 2],
    window: &Window,
    kernel: &[usize],
    result: &[Dim],
) -> Result<Value> {
    let width_axis = kernel.len();
    let (stride, (before, after)) =
        (window.strides[width_axis - 1], &window.padding[width_axis - 1]);
    let x = b.reshape(x, &b.shape(x)[..=width_axis])?;
    let width = &b.shape(x)[width_axis] + before;
    let phase_width = (&width + after).div_ceil(stride as i64);
    let mut widths = [&[(Dim::ZERO, Dim::ZERO)], &window.padding[..]].concat();
    widths[width_axis].1 = &phase_width * stride - width;
    let zero = b.scalar(DType::F32, 0.0)?;
    let x = b.pad(x, widths, zero)?;

    // Each line is sorted by the remainder of the stride, so that a tap reads adjacent elements.
    let shape = b.shape(x);
    let x =
        b.reshape(x, &[&shape[..width_axis], &[phase_width.clone(), stride.into()]].concat())?;
    let x = b.move_axis(x, width_axis + 1, width_axis)?;
    let x = b.reshape(x, &shape)?;

    let w = b.reshape(w, &[kernel.iter().copied().product()])?;
    let mut sum = None;
    for (index, tap) in kernel.iter().map(|&taps| 0..taps).multi_cartesian_product().enumerate() {
        let mut spans = result[..=width_axis].iter().map(Span::whole).collect_vec();
        for (axis, span) in spans[1..].iter_mut().enumerate() {
            let offset = tap[axis] * window.dilations[axis];
            if axis + 1 == width_axis {
                span.start = &phase_width * (offset % stride) + offset / stride;
            } else {
                (span.start, span.step) = (offset.into(), window.strides[axis] as i64);
            }
        }
        let (inputs, weight) = (b.slice(x, spans)?, b.slice_axis(w, 0, Span::new(index, 1))?);
        let weight = b.reshape(weight, &[])?;
        sum = Some(match sum {
            Some(sum) => b.map(MulAdd, &[inputs, weight, sum])?,
            None => b.map(Mul, &[inputs, weight])?,
        });
    }
    Ok(sum.expect("a kernel has a tap"))
}
