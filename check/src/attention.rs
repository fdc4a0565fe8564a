//! What attention may do differently because it skips masked keys.

use graphc_ir::{Attention, Result, Tensor};
use itertools::izip;

use crate::estimate::{ANYTHING, Estimate, spread};

const MASKED: f64 = Attention::MASKED as f64;
const LIVE: f64 = Attention::LIVE as f64;

/// Widens `result`, which the softmax `weights` gave, wherever skipping keys would change it.
pub(crate) fn allow_skipping(
    mut result: Estimate,
    weights: &Tensor,
    [keys, values, mask]: [&Estimate; 3],
) -> Result<Estimate> {
    // A NaN that comes from a masked key may be missing, as may the 0 that would have replaced it.
    if !(keys.is_finite()? && values.is_finite()?) {
        result = result.unbounded_where(|y| y.is_nan() || y == 0.0)?;
    }
    // A finite mask leaves its key some weight if the live keys' scores are as low, or -inf.
    let rests_on_masked_key = |weights: &[f64], masks: &[f64]| {
        masks.iter().any(|&mask| mask > LIVE)
            && izip!(weights, masks).any(|(&weight, &mask)| mask <= MASKED && weight > 0.0)
    };
    let [count, width] = [weights, &result.value].map(|x| x.shape()[3].max(1));
    let (masks, weights) = (spread(&mask.value, weights.shape())?, weights.to_floats()?);
    let mut bounds = result.bound_tensor()?.to_floats()?;
    for (bounds, weights, masks) in
        izip!(bounds.chunks_mut(width), weights.chunks(count), masks.chunks(count))
    {
        if rests_on_masked_key(weights, masks) {
            bounds.fill(ANYTHING);
        }
    }
    Estimate::new(result.value, bounds)
}
