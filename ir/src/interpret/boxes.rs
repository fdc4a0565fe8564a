//! The ops on boxes in an image. They decide by thresholds, so their geometry is rounded at every
//! step, as a kernel's is.

use itertools::{iproduct, izip};

use super::out_of_range;
use crate::{DType, Result, RoiAlign, Tensor, collect_fallibly};

/// The greater, or NaN if either is.
fn greater(a: f64, b: f64) -> f64 {
    if a > b || a.is_nan() { a } else { b }
}

fn intersection_over_union(boxes: [&[f64]; 2], are_centered: bool) -> f32 {
    let interval = |of: &[f64], axis: usize| {
        let (a, b) = (of[axis] as f32, of[axis + 2] as f32);
        match are_centered {
            true => (a - b / 2.0, a + b / 2.0),
            false if a < b => (a, b),
            false => (b, a),
        }
    };
    let intervals = [0, 1].map(|axis| boxes.map(|of| interval(of, axis)));
    let area = |of: usize| intervals.iter().map(|axis| axis[of].1 - axis[of].0).product::<f32>();
    let common = intervals.map(|[a, b]| (a.1.min(b.1) - a.0.max(b.0)).max(0.0));
    let common = common[0] * common[1];
    common / (area(0) + area(1) - common)
}

pub(super) fn non_max_suppression(
    are_centered: bool,
    operands: &[&Tensor],
    shape: &[usize],
) -> Result<Tensor> {
    let (boxes, scores) = (operands[0].to_floats()?, operands[1].to_floats()?);
    let (&[_, classes, width], &[overlap, least]) = (shape, &operands[2].to_floats()?[..]) else {
        unreachable!("the types are checked")
    };
    let n = operands[1].shape()[2];
    Tensor::build(DType::I32, shape, |bytes| {
        for (row, y) in bytemuck::cast_slice_mut::<_, i32>(bytes).chunks_mut(width).enumerate() {
            let scores = &scores[row * n..][..n];
            let the_box = |at: usize| &boxes[(row / classes * n + at) * 4..][..4];
            let mut order = collect_fallibly(0..n)?;
            order.retain(|&at| !(scores[at].is_nan() || scores[at] <= least));
            // Adding 0 makes the two zeros one.
            let score = |at: usize| scores[at] + 0.0;
            order.sort_unstable_by(|&a, &b| score(b).total_cmp(&score(a)).then(a.cmp(&b)));
            let (kept, mut count) = (&mut y[1..], 0);
            for at in order {
                let suppresses = |&other: &i32| {
                    let both = [the_box(other as usize), the_box(at)];
                    f64::from(intersection_over_union(both, are_centered)) > overlap
                };
                if count < kept.len() && !kept[..count].iter().any(suppresses) {
                    (kept[count], count) = (at as i32, count + 1);
                }
            }
            y[0] = count as i32;
        }
        Ok(())
    })
}

/// The samples of a bin along one axis.
struct Samples {
    count: usize,
    /// For those that read the image, the two pixels and their weights.
    taps: Vec<[(usize, f64); 2]>,
}

impl Samples {
    /// Those of each bin of a box that spans `length` from `start`.
    fn of_bins(
        [start, length]: [f64; 2],
        dtype: DType,
        [bins, count, extent]: [usize; 3],
    ) -> impl Iterator<Item = Self> {
        let round = move |x: f64| if dtype == DType::F64 { x } else { f64::from(x as f32) };
        let size = round(length / bins as f64);
        let adaptive = (size.ceil() as usize).min(RoiAlign::MOST_SAMPLES);
        let count = if count == 0 { adaptive } else { count };
        (0..bins).map(move |bin| {
            let start = round(start + round(bin as f64 * size));
            let offset = |sample| round(round(round(sample as f64 + 0.5) * size) / count as f64);
            let positions = (0..count).map(|sample| round(start + offset(sample)));
            let near = positions.filter(|at| extent > 0 && (-1.0..=extent as f64).contains(at));
            let taps = near.map(|at| {
                let at = at.clamp(0.0, (extent - 1) as f64);
                [(at as usize, 1.0 - at.fract()), ((at as usize + 1).min(extent - 1), at.fract())]
            });
            Self { count, taps: taps.collect() }
        })
    }
}

pub(super) fn roi_align(op: RoiAlign, operands: &[&Tensor], shape: &[usize]) -> Result<Tensor> {
    let (&[x, boxes, images], &[batch, height, width, channels]) = (operands, operands[0].shape())
    else {
        unreachable!("the types are checked")
    };
    let (pixels, places, dtype) = (x.to_floats()?, boxes.to_floats()?, boxes.dtype());
    let mut result = collect_fallibly((0..shape.iter().product()).map(|_: usize| 0.0))?;
    let results = result.chunks_mut(shape[1..].iter().product());
    for (bins, place, index) in izip!(results, places.chunks(4), images.to_integers()?) {
        let image = usize::try_from(if index < 0 { index + batch as i64 } else { index }).ok();
        let image =
            image.filter(|&it| it < batch).ok_or_else(|| out_of_range(index, batch as i64))?;
        let along = |span, bins, extent| {
            Vec::from_iter(Samples::of_bins(span, dtype, [bins, op.samples, extent]))
        };
        let rows = along([place[1], place[3]], op.bins[0], height);
        let columns = along([place[0], place[2]], op.bins[1], width);
        for (y, (rows, columns, channel)) in izip!(bins, iproduct!(&rows, &columns, 0..channels)) {
            let taps = iproduct!(rows.taps.iter().flatten(), columns.taps.iter().flatten());
            let terms = taps.map(|(&(row, down), &(column, across))| {
                down * across
                    * pixels[((image * height + row) * width + column) * channels + channel]
            });
            let all = rows.count as f64 * columns.count as f64;
            let are_all_inside = all > 0.0 && all == (rows.taps.len() * columns.taps.len()) as f64;
            *y = match op.max {
                true => terms.fold(if are_all_inside { f64::NEG_INFINITY } else { 0.0 }, greater),
                false => terms.fold(0.0, |sum, term| sum + term) / all.max(1.0),
            };
        }
    }
    Tensor::from_floats(x.dtype(), shape, result)
}
