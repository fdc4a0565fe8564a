//! `winograd`: computes 3×3 convs by Winograd's F(4×4, 3×3), with a quarter of the multiplications.
//!
//! Each 6×6 patch of the input is transformed, multiplied element by element (which over the
//! channels is 36 matmuls) and transformed back to 4×4 results. The transforms are plain
//! elementwise ops on slices, so lowering fuses them and no kernel is special to this.

mod float;
mod integer;
mod transform;

use std::collections::BTreeMap;

use graphc_heuristics::tuning::winograd::{
    CACHE_SHARE, FETCH, INTEGER_TRANSFORM, MOST_COST, TRANSFORM,
};
use graphc_ir::{Builder, DType, Dim, Function, Graph, Op, Result, Span, Value, Window};
use graphc_plan::machine::Caches;

pub(crate) use self::float::compared_values;
use self::transform::{INPUTS, RESULTS};
use crate::{Context, GemmSelector, Precision, Settings, matching};

struct Layer {
    batch: Dim,
    /// Of the result.
    sides: [Dim; 2],
    /// Before the input.
    padding: [Dim; 2],
    channels: usize,
    outputs: usize,
    is_integer: bool,
}

pub(crate) fn run(graph: &Graph, context: &mut Context) -> Result<Graph> {
    let (mut layers, compared) = (BTreeMap::new(), compared_values(graph, context));
    let formats = GemmSelector::new(graph, context.settings);
    for value in graph.computed_values() {
        let Some(layer) = Layer::of(graph, value, context.settings, &formats) else { continue };
        let node = &graph[value];
        if matching::is_predicated(graph, value) {
            context.refuse(node, "Winograd", "only the pixels that are selected are computed");
        } else if !layer.gains(graph, context.settings.target.caches) {
            context.refuse(node, "Winograd", "it would save too little");
        } else if layer.is_integer && !integer::accumulators_fit(graph, node.operands[1])? {
            context.refuse(node, "Winograd", "its accumulators may need more than 26 bits");
        } else if !layer.is_integer && compared.contains(&value) {
            context.refuse(node, "Winograd", "its result is compared");
        } else if !layer.is_integer && float::may_sum_exactly(graph, node.operands[1])? {
            context.refuse(node, "Winograd", "a direct sum may be exact");
        } else {
            layers.insert(value, layer);
        }
    }
    matching::replace(graph, &layers, |b, conv, layer, replaced| {
        let operands = replaced.of(&graph[conv].operands);
        if layer.is_integer {
            let [x, w] = integer::widened(b, &operands)?;
            let padded = layer.padded(b, x)?;
            let accumulators = layer.build(b, padded, w)?;
            let accumulators = layer.cropped(b, accumulators)?;
            return integer::without_gain(b, accumulators);
        }
        let (x, w) = (operands[0], operands[1]);
        let (is_spoilt, padded) = (float::spoilt_pixels(b, layer, x, w)?, layer.padded(b, x)?);
        let fast = layer.build(b, padded, w)?;
        let window = Window::unpadded(vec![1; 2], vec![1; 2]);
        let direct = b.add(Op::Conv { window, groups: 1 }, &[padded, w])?;
        let image = b.map(Function::Select, &[is_spoilt, direct, fast])?;
        layer.cropped(b, image)
    })
}

impl Layer {
    fn of(graph: &Graph, conv: Value, settings: &Settings, formats: &GemmSelector) -> Option<Self> {
        let node = &graph[conv];
        let (Op::Conv { window, groups: 1 }, &[x, w, ..]) = (&node.op, &node.operands[..]) else {
            return None;
        };
        let ([batch, height, width, _], [outputs, rows, columns, channels]) =
            (graph.shape(conv), graph.shape(w))
        else {
            return None;
        };
        let is_float = [x, w].iter().all(|&operand| graph[operand].ty.dtype == DType::F32)
            && settings.precision == Precision::Full;
        let is_integer = integer::suits(graph, &node.operands, formats);
        let suits = (is_float || is_integer)
            && graph[w].is_constant
            && (*rows == 3 && *columns == 3)
            && (window.strides == [1, 1] && window.dilations == [1, 1]);
        suits.then_some(Self {
            batch: batch.clone(),
            sides: [height.clone(), width.clone()],
            padding: [0, 1].map(|axis| window.padding[axis].0.clone()),
            channels: channels.as_usize()?,
            outputs: outputs.as_usize()?,
            is_integer,
        })
    }

    fn patches(&self) -> [Dim; 2] {
        self.sides.each_ref().map(|side| side.div_ceil(RESULTS as i64))
    }

    /// Whether it clearly beats the direct conv, counting in the time of one multiply-add.
    fn gains(&self, graph: &Graph, caches: Caches) -> bool {
        let count = |[a, b]: &[Dim; 2]| graph.extents().hint(&(&self.batch * a * b)) as f64;
        let (patches, [channels, outputs]) =
            (count(&self.patches()), [self.channels, self.outputs].map(|n| n as f64));
        let direct = 9.0 * channels * outputs * count(&self.sides).max(FETCH);
        let multiply_adds = (INPUTS * INPUTS) as f64 * channels * outputs * patches.max(FETCH);
        let transforms = patches * (channels + outputs);
        let spills = (4 * INPUTS * INPUTS) as f64 * transforms > CACHE_SHARE * caches.l3 as f64;
        let weight = if self.is_integer { INTEGER_TRANSFORM } else { 1.0 };
        multiply_adds + weight * TRANSFORM[usize::from(spills)] * transforms < MOST_COST * direct
    }

    /// The input with the conv's borders, and with zeros up to whole patches.
    fn padded(&self, b: &mut Builder, x: Value) -> Result<Value> {
        let [down, across] = self.patches();
        let shape = b.shape(x);
        let mut widths = vec![(Dim::ZERO, Dim::ZERO); 4];
        for (axis, patches) in [(1, down), (2, across)] {
            let before = &self.padding[axis - 1];
            widths[axis] = (before.clone(), patches * RESULTS + 2 - before - &shape[axis]);
        }
        let zero = b.scalar(b.dtype(x), 0.0)?;
        b.pad(x, widths, zero)
    }

    /// The results of whole patches, less those beyond the conv's own.
    fn cropped(&self, b: &mut Builder, image: Value) -> Result<Value> {
        let mut wanted = b.shape(image);
        wanted[1..3].clone_from_slice(&self.sides);
        b.slice(image, wanted.iter().map(Span::whole).collect())
    }

    /// The results of every patch of the padded input.
    fn build(&self, b: &mut Builder, padded: Value, w: Value) -> Result<Value> {
        let [down, across] = self.patches();
        // The leading axes are the position within a patch: first across, then down.
        let mut patches = b.with_rank(padded, 6)?;
        for (stacked, axis, count) in [(1, 3, &down), (0, 4, &across)] {
            let spans = |start: usize| Span { step: RESULTS as i64, ..Span::new(start, count) };
            let lines = lines(b, patches, axis, spans)?;
            let mut lines = transform::input(b, lines)?;
            // The last step stores what the microkernels take.
            for line in lines.iter_mut().filter(|_| stacked == 0) {
                *line = b.cast(*line, b.dtype(w))?;
            }
            patches = b.concat(&lines, stacked)?;
        }

        let (points, rows) = (Dim::from(INPUTS * INPUTS), &self.batch * &down * &across);
        let matrices = b.reshape(patches, &[points, rows, self.channels.into()])?;
        let weights = transform::weights(b, w)?;
        let products = b.matmul(matrices, weights)?;
        let mut shape = b.shape(patches);
        shape[5] = self.outputs.into();

        let mut results = b.reshape(products, &shape)?;
        for axis in [0, 1] {
            let lines = lines(b, results, axis, |start| Span::new(start, 1))?;
            let lines = transform::products(b, lines)?;
            results = b.concat(&lines, axis)?;
        }
        let pixels = b.transpose(results, &[2, 3, 1, 4, 0, 5])?;
        let whole = [self.batch.clone(), down * RESULTS, across * RESULTS, self.outputs.into()];
        b.reshape(pixels, &whole)
    }
}

/// The six slices of `x` that hold one line of every patch each.
fn lines(
    b: &mut Builder,
    x: Value,
    axis: usize,
    span: impl Fn(usize) -> Span,
) -> Result<[Value; INPUTS]> {
    let mut lines = [x; INPUTS];
    for (start, line) in lines.iter_mut().enumerate() {
        *line = b.slice_axis(x, axis, span(start))?;
    }
    Ok(lines)
}
