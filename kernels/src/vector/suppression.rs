//! Non-maximum suppression.

use graphc_plan::machine::Routine;

use crate::abi::BlockArgs;
use crate::reference::Primitive;
use crate::scratch::Scratch;
use crate::simd::Simd;

/// The lower bounds of a box along both axes, its upper bounds, and its area.
type Bounds = [f32; 5];

#[inline(always)]
fn bounds([a, b, c, d]: [f32; 4], is_centered: bool) -> Bounds {
    let [top, left, bottom, right] = match is_centered {
        true => [a - c / 2.0, b - d / 2.0, a + c / 2.0, b + d / 2.0],
        false => [a.lesser(c), b.lesser(d), a.greater(c), b.greater(d)],
    };
    [top, left, bottom, right, (bottom - top) * (right - left)]
}

/// Whether a box overlaps any of the first `count` that are `kept` by more than `threshold`.
#[inline(always)]
fn overlaps<S: Simd>(
    s: S,
    own: Bounds,
    kept: &[&mut [f32]; 5],
    count: usize,
    threshold: f32,
) -> bool {
    assert!(kept.iter().all(|array| count <= array.len()));
    for_vectors!(S, (first, lanes) in 0..count => {
        let mut others = [s.zero(); 5];
        // SAFETY: each array has `count` elements.
        unrolled!(for at in 0..5 => others[at] = unsafe { s.load(kept[at].as_ptr().add(first), lanes) });
        let mut sides = [s.zero(); 2];
        unrolled!(for axis in 0..2 => {
            let low = s.at_least(others[axis], s.splat(own[axis]));
            let high = s.at_most(others[axis + 2], s.splat(own[axis + 2]));
            sides[axis] = s.at_least(s.sub(high, low), s.zero());
        });
        let common = s.mul(sides[0], sides[1]);
        let union = s.sub(s.add(others[4], s.splat(own[4])), common);
        if s.bits(s.less(s.splat(threshold), s.div(common, union))) & s.bits(s.first(lanes)) != 0 {
            return true;
        }
    });
    false
}

/// Writes a key for each score that is a number and is not at most `least`, and returns those.
/// The best box has the least key, whose low half is its position.
#[inline(always)]
fn candidates<'a, S: Simd>(s: S, scores: &[f32], least: f32, keys: &'a mut [u64]) -> &'a mut [u64] {
    let mut count = 0;
    for_vectors!(S, (first, lanes) in 0..scores.len() => {
        // SAFETY: these are among the scores.
        let x = unsafe { s.load(scores.as_ptr().add(first), lanes) };
        let fails = s.bits(s.less_equal(x, s.splat(least))) | s.bits(s.is_nan(x));
        let mut passes = s.bits(s.first(lanes)) & !fails;
        while passes != 0 {
            keys[count] = (first + passes.trailing_zeros() as usize) as u64;
            (count, passes) = (count + 1, passes & (passes - 1));
        }
    });
    keys[..count].iter_mut().for_each(|key| *key |= !scores[*key as usize].rank() << 32);
    &mut keys[..count]
}

/// Splits off the least `count` keys, in order.
#[inline(never)]
fn split_least(keys: &mut [u64], count: usize) -> (&mut [u64], &mut [u64]) {
    if count < keys.len() {
        keys.select_nth_unstable(count);
    }
    let (least, rest) = keys.split_at_mut(count.min(keys.len()));
    least.sort_unstable();
    (least, rest)
}

/// `NonMaxSuppression`.
#[inline(always)]
pub unsafe fn suppress<S: Simd>(s: S, arguments: &BlockArgs) {
    let ([scores, boxes, thresholds, extents], n) = (arguments.inputs, arguments.columns);
    // SAFETY: by the contract, the extents start with the result's.
    let (width, is_centered) = (unsafe { *extents.row::<usize>(0) }, arguments.parameters[0] != 0);
    let most = width - 1;
    // SAFETY: by the contract, and any bits are numbers.
    let (keys, mut kept) = unsafe {
        let mut scratch = Scratch::of(Routine::NonMaxSuppression, arguments);
        (scratch.take::<u64>(n), [(); 5].map(|()| scratch.take::<f32>(n.min(most))))
    };
    for row in 0..arguments.rows {
        // SAFETY: by the contract, the row has room for a count and `most` positions.
        let y = unsafe { std::slice::from_raw_parts_mut(arguments.outputs[0].row(row), width) };
        y.fill(0_i32);
        if n.min(most) == 0 {
            continue;
        }
        // SAFETY: by the contract, the row has `n` scores and boxes, and two thresholds.
        let (scores, boxes, [overlap, least]) = unsafe {
            let boxes = std::slice::from_raw_parts(boxes.row::<[f32; 4]>(row), n);
            (
                std::slice::from_raw_parts(scores.row(row), n),
                boxes,
                *thresholds.row::<[f32; 2]>(row),
            )
        };
        // The search often ends after a few candidates, so they are sorted in growing batches.
        let (mut waiting, mut batch, mut count) = (candidates(s, scores, least, keys), 2 * most, 0);
        while count < most && !waiting.is_empty() {
            let best;
            (best, waiting) = split_least(waiting, batch);
            batch = batch.saturating_mul(4);
            for position in best.iter().map(|&key| key as i32) {
                let own = bounds(boxes[position as usize], is_centered);
                if !overlaps(s, own, &kept, count, overlap) {
                    kept.iter_mut().zip(own).for_each(|(array, bound)| array[count] = bound);
                    count += 1;
                    (y[0], y[count]) = (count as i32, position);
                    if count == most {
                        break;
                    }
                }
            }
        }
    }
}
