//! Which keys an attention reads. Its real mask operand tells, in each run.

use graphc_ir::Function::{Add, Less, LessEqual, Max, Not, Sub};
use graphc_ir::{Attention, Builder, Causal, DType, Graph, Op, Reduction, Result, Value};

use super::analysis::Analyser;
use super::kept::Fetch;
use super::origins::depends_on_input;
use super::score_bound::ScoreBound;
use crate::matching::{either_order, is_non_negative, number};

/// Under a bounded mask, a key is live if its mask is above this, which leaves room for a bias.
const LIVE: f64 = -200.0;
/// `exp` of minus this is 0 in f32.
const UNDERFLOW: f64 = 110.0;
/// A constant of this magnitude in a mask is there to rule keys out.
const LEAST_FILL: f64 = 1e3;

/// The mask of a self-attention.
#[derive(Clone, PartialEq)]
pub(super) struct Keys {
    mask: Value,
    /// A term of the mask that no input decides.
    bias: Option<Value>,
    /// Whether a query is only known to see its own key.
    is_causal: bool,
    /// For a mask such as −10,000, which rules a key out only if the scores can't make up for it.
    bound: Option<ScoreBound>,
}

/// What masks say of each row, in shapes that broadcast to `[B, T]`.
pub(super) struct Verdict {
    /// Whether some query may read it as a key.
    pub is_read: Value,
    /// Whether it may have no live key as a query, and then reads them all.
    pub is_blind: Value,
}

impl Keys {
    /// Those of `attention`, or why it reads them all.
    pub fn of(analyser: &mut Analyser, attention: Value) -> Result<Self, &'static str> {
        let (graph, node) = (analyser.graph, &analyser.graph[attention]);
        let (Op::Attention(attributes), &[q, k, _, mask]) = (&node.op, &node.operands[..]) else {
            return Err("has no mask, and so reads every key");
        };
        let length = &graph.shape(q)[2];
        if graph.shape(k)[2] != *length {
            return Err("has other keys than queries");
        } else if graph.shape(mask)[3] != *length || !depends_on_input(graph, mask) {
            return Err("has a mask that no input rules keys out of");
        } else if !analyser.is_cheap(mask) {
            return Err("has a mask that is not known before the rows are");
        }
        let sees_itself = |Causal { offset, window, .. }: &Causal| {
            is_non_negative(graph, offset)
                && window.is_none_or(|window| is_non_negative(graph, &(-offset + window - 1)))
                && graph.shape(mask)[2] == 1
        };
        if !attributes.causal.as_ref().is_none_or(sees_itself) {
            return Err("may hide a query's own key");
        }
        let bound = has_moderate_fill(graph, mask).then(|| ScoreBound::of(analyser, attention));
        let bound =
            bound.map(|bound| bound.ok_or("has a finite mask, and scores of no known bound"));
        let mut terms = either_order(graph, mask, Add);
        let terms =
            terms.find(|&[x, bias]| graph[x].ty.rank() == 4 && !depends_on_input(graph, bias));
        Ok(Self {
            mask: terms.map_or(mask, |[mask, _]| mask),
            bias: terms.map(|[_, bias]| bias),
            is_causal: attributes.causal.is_some(),
            bound: bound.transpose()?,
        })
    }

    /// Whether the two differ in their bounds at most.
    pub fn is_like(&self, other: &Self) -> bool {
        let traits = |keys: &Self| (keys.mask, keys.bias, keys.is_causal, keys.bound.is_some());
        traits(self) == traits(other)
    }

    /// The verdict of some that are all [alike](Self::is_like). `fetch` gives a value of `graph`.
    pub fn verdict(all: &[&Self], graph: &Graph, b: &mut Builder, fetch: Fetch) -> Result<Verdict> {
        let mut widest = None;
        for bound in all.iter().filter_map(|keys| keys.bound.as_ref()) {
            let own = bound.build(graph, b, fetch)?;
            widest = Some(widest.map_or(Ok(own), |other| b.map(Max, &[other, own]))?);
        }
        let (live, dead) = match widest {
            Some(spread) => {
                let least = b.scalar(DType::F32, LIVE - UNDERFLOW)?;
                (LIVE, b.map(Sub, &[least, spread])?)
            }
            None => (Attention::LIVE.into(), b.scalar(DType::F32, Attention::MASKED.into())?),
        };

        let Self { mask, bias, is_causal, .. } = *all[0];
        let mask = fetch(b, mask)?;
        let mut highest = b.reduce(Reduction::Max, mask, &[1, 2])?;
        let best = if is_causal { mask } else { b.reduce(Reduction::Max, mask, &[3])? };
        let mut lowest = b.reduce(Reduction::Min, best, &[1])?;
        if let Some(bias) = bias {
            let bias = fetch(b, bias)?;
            for (x, reduction) in [(&mut highest, Reduction::Max), (&mut lowest, Reduction::Min)] {
                let end = b.reduce(reduction, bias, &Vec::from_iter(0..b.rank(bias)))?;
                *x = b.map(Add, &[*x, end])?;
            }
        }
        // Both are negations, so that NaN counts.
        let live = b.scalar(DType::F32, live)?;
        let tests = [b.map(LessEqual, &[highest, dead])?, b.map(Less, &[live, lowest])?];
        let [is_read, is_blind] = tests.map(|test| {
            let (test, shape) = (b.map(Not, &[test])?, b.shape(test));
            b.reshape(test, &[shape[0].clone(), &shape[2] * &shape[3]])
        });
        Ok(Verdict { is_read: is_read?, is_blind: is_blind? })
    }
}

/// Whether a mask seems to rule keys out by a number above [`Attention::MASKED`]. This only chooses
/// between two tests, each of which is right for any mask.
fn has_moderate_fill(graph: &Graph, mask: Value) -> bool {
    let floats = graph.ancestors([mask], |x| !graph[x].ty.dtype.is_float());
    let floats = floats.into_iter().filter(|&x| graph[x].ty.dtype.is_float());
    let greatest = floats.filter_map(|x| number(graph, x)).map(f64::abs).fold(0.0, f64::max);
    (LEAST_FILL..-f64::from(Attention::MASKED)).contains(&greatest)
}
