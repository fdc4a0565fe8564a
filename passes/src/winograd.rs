//! `winograd`: computes 3×3 convs by Winograd's F(4×4, 3×3), with a quarter of the products.
//!
//! Each 6×6 patch of the input is transformed, multiplied element by element (which over the
//! channels is 36 matmuls) and transformed back to 4×4 results. The transforms are plain
//! elementwise ops on slices, so lowering fuses them and no kernel is special to this.

use std::collections::BTreeMap;

use graphc_ir::Function::{Add, MulAdd, Sub};
use graphc_ir::machine::Caches;
use graphc_ir::{Builder, DType, Dim, Graph, Op, Result, Span, Tensor, Value};

use crate::{Context, Precision, matching};

/// The side of a patch of results, and of the patch of input that it needs.
const RESULTS: usize = 4;
const INPUTS: usize = 6;

/// The weights' transform along one axis, for the points 0, 1, −1, 2, −2 and ∞.
const WEIGHT_TRANSFORM: [[f64; 3]; INPUTS] = [
    [1.0 / 4.0, 0.0, 0.0],
    [-1.0 / 6.0, -1.0 / 6.0, -1.0 / 6.0],
    [-1.0 / 6.0, 1.0 / 6.0, -1.0 / 6.0],
    [1.0 / 24.0, 1.0 / 12.0, 1.0 / 6.0],
    [1.0 / 24.0, -1.0 / 12.0, 1.0 / 6.0],
    [0.0, 0.0, 1.0],
];

struct Layer {
    batch: Dim,
    /// Of the result.
    sides: [usize; 2],
    padding: [usize; 2],
    channels: usize,
    outputs: usize,
}

pub(crate) fn run(graph: &Graph, context: &mut Context) -> Result<Graph> {
    let mut layers = BTreeMap::new();
    let is_wanted = context.settings.precision == Precision::Full;
    for value in graph.values().filter(|_| is_wanted) {
        match Layer::of(graph, value) {
            Some(layer) if layer.gains(graph, context.settings.target.caches) => {
                _ = layers.insert(value, layer)
            }
            Some(_) => context.refuse(&graph[value], "Winograd", "it would save too little"),
            None => {}
        }
    }
    matching::replace(graph, &layers, |b, conv, layer, replaced| {
        let operands = replaced.of(&graph[conv].operands);
        layer.build(b, operands[0], operands[1])
    })
}

impl Layer {
    fn of(graph: &Graph, conv: Value) -> Option<Self> {
        let node = &graph[conv];
        let (Op::Conv { window, groups: 1 }, &[x, w]) = (&node.op, &node.operands[..]) else {
            return None;
        };
        let ([batch, height, width, _], [outputs, rows, columns, channels]) =
            (graph.shape(conv), graph.shape(w))
        else {
            return None;
        };
        let suits = [x, w].iter().all(|&operand| graph[operand].ty.dtype == DType::F32)
            && graph[w].is_constant
            && (*rows == 3 && *columns == 3)
            && (window.strides == [1, 1] && window.dilations == [1, 1]);
        suits.then_some(Self {
            batch: batch.clone(),
            sides: [height.as_usize()?, width.as_usize()?],
            padding: [window.padding[0].0, window.padding[1].0],
            channels: channels.as_usize()?,
            outputs: outputs.as_usize()?,
        })
    }

    fn patches(&self) -> [usize; 2] {
        self.sides.map(|side| side.div_ceil(RESULTS))
    }

    /// Whether it clearly beats the direct conv, counting in the time of one product.
    fn gains(&self, graph: &Graph, caches: Caches) -> bool {
        /// Transforming one channel of one patch: in cache, and through main memory.
        const TRANSFORM: [f64; 2] = [900.0, 2500.0];
        /// Fetching one weight from memory.
        const FETCH: f64 = 16.0;
        let count =
            |[a, b]: [usize; 2]| graph.extents().typical(&self.batch) as f64 * (a * b) as f64;
        let (patches, [channels, outputs]) =
            (count(self.patches()), [self.channels, self.outputs].map(|n| n as f64));
        let direct = 9.0 * channels * outputs * count(self.sides).max(FETCH);
        let products = (INPUTS * INPUTS) as f64 * channels * outputs * patches.max(FETCH);
        let transforms = patches * (channels + outputs);
        let spills = (4 * INPUTS * INPUTS) as f64 * transforms > caches.l3 as f64 / 4.0;
        products + TRANSFORM[usize::from(spills)] * transforms < 0.75 * direct
    }

    fn build(&self, b: &mut Builder, x: Value, w: Value) -> Result<Value> {
        let [down, across] = self.patches();
        let shape = b.shape(x);
        let mut widths = vec![(Dim::ZERO, Dim::ZERO); 4];
        for (axis, patches) in [(1, down), (2, across)] {
            let before = Dim::from(self.padding[axis - 1]);
            widths[axis] =
                (before.clone(), Dim::from(RESULTS * patches + 2) - before - &shape[axis]);
        }
        let zero = b.scalar(DType::F32, 0.0)?;
        let padded = b.pad(x, widths, zero)?;

        // The leading axes are the position within a patch: first across, then down.
        let mut patches = b.with_rank(padded, 6)?;
        for (stacked, axis, count) in [(1, 3, down), (0, 4, across)] {
            let spans = |start: usize| Span { step: RESULTS as i64, ..Span::new(start, count) };
            let lines = lines(b, patches, axis, spans)?;
            let lines = transform_input(b, lines)?;
            patches = b.concat(&lines, stacked)?;
        }

        let (points, rows) = (Dim::from(INPUTS * INPUTS), &self.batch * (down * across));
        let matrices = b.reshape(patches, &[points, rows, self.channels.into()])?;
        let weights = self.transform_weights(b, w)?;
        let products = b.matmul(matrices, weights)?;
        let mut shape = b.shape(patches);
        shape[5] = self.outputs.into();

        let mut results = b.reshape(products, &shape)?;
        for axis in [0, 1] {
            let lines = lines(b, results, axis, |start| Span::new(start, 1))?;
            let lines = transform_products(b, lines)?;
            results = b.concat(&lines, axis)?;
        }
        let pixels = b.transpose(results, &[2, 3, 1, 4, 0, 5])?;
        let whole = [
            self.batch.clone(),
            (RESULTS * down).into(),
            (RESULTS * across).into(),
            self.outputs.into(),
        ];
        let image = b.reshape(pixels, &whole)?;
        let wanted =
            [self.batch.clone(), self.sides[0].into(), self.sides[1].into(), self.outputs.into()];
        b.slice(image, wanted.iter().map(Span::whole).collect())
    }

    /// `w [O, 3, 3, C]` as 36 matrices `[C, O]`.
    fn transform_weights(&self, b: &mut Builder, w: Value) -> Result<Value> {
        let points = itertools::iproduct!(WEIGHT_TRANSFORM, WEIGHT_TRANSFORM);
        let factors = points
            .flat_map(|(across, down)| itertools::iproduct!(down, across).map(|(a, b)| a * b));
        let transform =
            b.constant(Tensor::from_floats(DType::F32, &[INPUTS * INPUTS, 9], factors)?)?;
        let taps = b.reshape(w, &[self.outputs.into(), 9.into(), self.channels.into()])?;
        let transformed = b.matmul(transform, taps)?;
        b.transpose(transformed, &[1, 2, 0])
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

/// `factor · x + y`.
fn scaled_add(b: &mut Builder, factor: f64, x: Value, y: Value) -> Result<Value> {
    let factor = b.scalar(DType::F32, factor)?;
    b.map(MulAdd, &[x, factor, y])
}

/// Here and below, terms are shared so that all results are connected, and fuse into one step.
fn transform_input(
    b: &mut Builder,
    [d0, d1, d2, d3, d4, d5]: [Value; INPUTS],
) -> Result<[Value; INPUTS]> {
    let (even, odd) = (b.map(Sub, &[d4, d2])?, b.map(Sub, &[d3, d1])?);
    let (plus_two, minus_two) = (scaled_add(b, 2.0, odd, even)?, scaled_add(b, -2.0, odd, even)?);
    let (low, high) = (b.map(Sub, &[d0, d2])?, b.map(Sub, &[d5, d3])?);
    let (first, last) = (scaled_add(b, 4.0, low, even)?, scaled_add(b, -4.0, odd, high)?);
    let (even, odd) = (scaled_add(b, -3.0, d2, even)?, scaled_add(b, -3.0, d1, odd)?);
    Ok([first, b.map(Add, &[even, odd])?, b.map(Sub, &[even, odd])?, plus_two, minus_two, last])
}

fn transform_products(
    b: &mut Builder,
    [m0, m1, m2, m3, m4, m5]: [Value; INPUTS],
) -> Result<[Value; RESULTS]> {
    let (sum_one, sum_two) = (b.map(Add, &[m1, m2])?, b.map(Add, &[m3, m4])?);
    let both = b.map(Add, &[sum_one, sum_two])?;
    let (first, third) = (b.map(Add, &[both, m0])?, scaled_add(b, 4.0, sum_two, sum_one)?);
    let (gap_one, gap_two) = (scaled_add(b, -2.0, m2, sum_one)?, scaled_add(b, -2.0, m4, sum_two)?);
    let (second, most) =
        (scaled_add(b, 2.0, gap_two, gap_one)?, scaled_add(b, 8.0, gap_two, gap_one)?);
    Ok([first, second, third, b.map(Add, &[most, m5])?])
}
