//! Transposed convolution, as plain convolutions that multiply no inserted zeros.
//!
//! With stride `s`, output `m·s + r` is said to have phase `r`. It meets only the taps whose
//! offset is `r` modulo `s`, so each phase is a convolution of stride 1 by some of the kernel.
//! Adjacent phases whose taps lie alike run as one convolution with more output channels. When
//! the stride divides the kernel, that is all of them.

use graphc_frontend::Tracer;
use graphc_frontend::emit::{
    check_table, extent_of, filled, gather, integer_table, merge_axes, pinned, regroup, split_axis,
};
use graphc_ir::{Dim, Op, Result, Span, Value, Window, ensure};
use itertools::Itertools;

use super::convolution::{finish, fixed_weights};
use super::window::{AutoPad, Sliding, channels_last, per_axis, spatial_shape};
use crate::call::Call;
use crate::operator::{Operator, one};

pub const OPERATORS: &[Operator] = &[one(
    "ConvTranspose",
    3,
    "auto_pad dilations group kernel_shape output_padding output_shape pads strides",
    conv_transpose,
)];

/// Adjacent phases of one axis that are computed together.
struct PhaseRun {
    phases: usize,
    layout: PhaseTaps,
    /// For each phase in turn, its taps from the last to the first.
    taps: Vec<i64>,
}

/// Where the taps of a phase read: tap `t` reads input `m - delay - t·dilation`.
#[derive(Clone, Copy, PartialEq)]
struct PhaseTaps {
    taps: usize,
    delay: usize,
    dilation: usize,
}

fn runs(b: &Tracer, sliding: &Sliding, axis: usize) -> Result<Vec<PhaseRun>> {
    let (stride, dilation) = (sliding.window.strides[axis], sliding.window.dilations[axis]);
    check_table(b, &[4, stride.max(sliding.kernel[axis])])?;
    let mut by_phase = vec![Vec::new(); stride];
    (0..sliding.kernel[axis]).for_each(|tap| by_phase[tap * dilation % stride].push(tap));
    let delay_of = |tap: &usize| tap * dilation / stride;
    let layout_of = |taps: &&Vec<usize>| {
        let delay = taps.first().map_or(0, delay_of);
        let dilation = taps.get(1).map_or(1, |second| delay_of(second) - delay);
        PhaseTaps { taps: taps.len(), delay, dilation }
    };
    let runs = by_phase.iter().chunk_by(layout_of);
    let runs = runs.into_iter().map(|(layout, phases)| {
        let phases = phases.collect_vec();
        let taps = phases.iter().flat_map(|taps| taps.iter().rev()).map(|&tap| tap as i64);
        PhaseRun { phases: phases.len(), layout, taps: taps.collect() }
    });
    Ok(runs.collect())
}

/// One transposed convolution, before its padding is cut off.
struct Phases {
    /// `[N, spatial.., C]`.
    x: Value,
    /// `[groups, C / groups, O / groups, kernel..]`.
    w: Value,
    groups: usize,
    runs: Vec<Vec<PhaseRun>>,
    /// For each axis, how many more outputs each phase has than there are inputs.
    growth: Vec<usize>,
}

impl Phases {
    /// `[N, m₁, r₁, m₂, r₂, .., O]`, for the `chosen` runs of the first axes and all of the rest.
    fn assemble(&self, b: &mut Tracer, chosen: &[&PhaseRun]) -> Result<Value> {
        let Some(runs) = self.runs.get(chosen.len()) else { return self.convolve(b, chosen) };
        let parts = runs.iter().map(|run| self.assemble(b, &[chosen, &[run]].concat()));
        let parts: Vec<_> = parts.try_collect()?;
        b.concat(&parts, 2 * chosen.len() + 2)
    }

    fn convolve(&self, b: &mut Tracer, runs: &[&PhaseRun]) -> Result<Value> {
        let (axes, input) = (runs.len(), b.shape(self.x));
        let per_group = extent_of(b, self.w, 2)?;
        let lengths = (0..axes).map(|axis| &input[axis + 1] + self.growth[axis]).collect_vec();
        let mut shape = vec![input[0].clone()];
        shape.extend(lengths.iter().cloned().interleave(runs.iter().map(|run| run.phases.into())));
        shape.push(&per_group * self.groups);
        if runs.iter().any(|run| run.taps.is_empty()) {
            return filled(b, b.dtype(self.x).accumulator(), 0.0, &shape);
        }

        let padding = runs.iter().zip(&self.growth).map(|(PhaseRun { layout, .. }, growth)| {
            let before = layout.delay + (layout.taps - 1) * layout.dilation;
            (before.into(), growth.saturating_sub(layout.delay).into())
        });
        let window = Window {
            strides: vec![1; axes],
            dilations: runs.iter().map(|run| run.layout.dilation).collect(),
            padding: padding.collect(),
        };
        let w = self.weights(b, runs)?;
        let mut accumulators = b.add(Op::Conv { window, groups: self.groups }, &[self.x, w])?;
        for (axis, length) in lengths.iter().enumerate() {
            accumulators = b.slice_axis(accumulators, axis + 1, Span::whole(length))?;
        }
        let phases = runs.iter().map(|run| run.phases.into());
        let channels = [self.groups.into()].into_iter().chain(phases).chain([per_group]);
        let accumulators = regroup(b, accumulators, axes + 1..axes + 2, &channels.collect_vec())?;
        let spatial = (1..=axes).interleave(axes + 2..2 * axes + 2);
        let order = [0].into_iter().chain(spatial).chain([axes + 1, 2 * axes + 2]);
        let accumulators = b.transpose(accumulators, &order.collect_vec())?;
        b.reshape(accumulators, &shape)
    }

    /// `[groups · phases.. · O / groups, taps.., C / groups]`.
    fn weights(&self, b: &mut Tracer, runs: &[&PhaseRun]) -> Result<Value> {
        let mut w = self.w;
        for (axis, run) in runs.iter().enumerate() {
            let taps = integer_table(b, &run.taps)?;
            let taps = split_axis(b, taps, 0, run.phases)?;
            w = gather(b, w, 3 + 2 * axis, taps)?;
        }
        let (phases, taps) = ((3..b.rank(w)).step_by(2), (4..b.rank(w)).step_by(2));
        let order = [0].into_iter().chain(phases).chain([2]).chain(taps).chain([1]);
        let w = b.transpose(w, &order.collect_vec())?;
        merge_axes(b, w, 0..runs.len() + 2)
    }
}

/// For each spatial axis, where the result starts within the unpadded one, and its length.
fn wanted_spans(
    b: &mut Tracer,
    call: &Call,
    sliding: &Sliding,
    input: &[Dim],
) -> Result<Vec<Span>> {
    let (axes, auto_pad) = (input.len(), AutoPad::of(call)?);
    let extra = per_axis(call, "output_padding", axes, 0)?;
    let stated = call.get::<Vec<usize>>("output_shape")?.filter(|shape| !shape.is_empty());
    ensure!(stated.as_ref().is_none_or(|s| s.len() >= axes), Invalid, "output_shape is too short");
    let mut spans = Vec::new();
    for (axis, extent) in input.iter().enumerate() {
        let full = sliding.covered(axis, extent) + extra[axis];
        let (before, after) = &sliding.window.padding[axis];
        let length = match &stated {
            Some(shape) => shape[shape.len() - axes + axis].into(),
            None if auto_pad.is_same() => extent * sliding.window.strides[axis],
            None => {
                spans.push(Span::new(before, full - before - after));
                continue;
            }
        };
        let excess = b.extents().max(&(full - &length), &Dim::ZERO);
        let excess = pinned(b, &excess)?;
        let start = if auto_pad == AutoPad::SameUpper { excess / 2 } else { excess.div_ceil(2) };
        spans.push(Span::new(start, length));
    }
    Ok(spans)
}

fn conv_transpose(b: &mut Tracer, call: &Call) -> Result<Value> {
    let [x, w] = call.inputs()?;
    let (input, (w, kernel)) = (spatial_shape(b, x)?, fixed_weights(b, call, w)?);
    ensure!(kernel.len() == input.len(), Invalid, "its input and weights differ in rank");
    let sliding = Sliding::stated(call, kernel)?;
    let spans = wanted_spans(b, call, &sliding, &input)?;

    let mut growth = Vec::new();
    for ((span, extent), &stride) in spans.iter().zip(&input).zip(&sliding.window.strides) {
        let lacking = (&span.start + &span.count).div_ceil(stride as i64) - extent;
        let lacking = b.extents().max(&lacking, &Dim::ZERO);
        growth.push(pinned(b, &lacking)?);
    }
    let groups = call.get_or("group", 1)?;
    let x = regroup(b, x, 1..2, &[extent_of(b, w, 0)?])?;
    let runs = (0..input.len()).map(|axis| runs(b, &sliding, axis)).try_collect()?;
    let (x, w) = (channels_last(b, x)?, split_axis(b, w, 0, groups)?);
    let mut accumulators = Phases { x, w, groups, runs, growth }.assemble(b, &[])?;

    for axis in 1..=input.len() {
        accumulators = merge_axes(b, accumulators, axis..axis + 2)?;
    }
    for (axis, span) in (1..).zip(spans) {
        accumulators = b.slice_axis(accumulators, axis, span)?;
    }
    finish(b, [x, accumulators], call.optional(2))
}
