//! Scaled dot-product attention, and the standard operator for it.

use graphc_frontend::Tracer;
use graphc_frontend::emit::{
    along, extent_of, iota, merge_axes, pad_axis, pinned, shape_of, share, split_axis, swap_last,
    widen,
};
use graphc_frontend::formula::{Formula, compute, of};
use graphc_ir::Function::Tanh;
use graphc_ir::{Attention, DType, Dim, Op, Reduction, Result, Span, Value, bail};

use super::normalization::softmax;
use crate::call::Call;
use crate::operator::{Operator, many};

pub const OPERATORS: &[Operator] = &[many(
    "Attention",
    7,
    "is_causal kv_num_heads left_window_size q_num_heads qk_matmul_output_mode right_window_size \
     scale softcap softmax_precision",
    attention,
)];

/// `[B, S, H·D]` as `[B, H, S, D]`. What has four axes is taken to be in that form already.
pub fn split_heads(
    b: &mut Tracer,
    x: Value,
    heads: impl FnOnce() -> Result<usize>,
) -> Result<Value> {
    if b.rank(x) == 4 {
        return Ok(x);
    }
    let x = split_axis(b, x, 2, heads()?)?;
    b.transpose(x, &[0, 2, 1, 3])
}

/// Undoes [`split_heads`].
pub fn merge_heads(b: &mut Tracer, x: Value) -> Result<Value> {
    let x = b.transpose(x, &[0, 2, 1, 3])?;
    merge_axes(b, x, 2..4)
}

/// `x [B, G, ..]` with each head repeated in place, to make `heads` of them.
pub fn repeat_heads(b: &mut Tracer, x: Value, heads: &Dim) -> Result<Value> {
    let times = share(b, heads, extent_of(b, x, 1)?)?;
    b.repeat(x, 1, times)
}

/// The node's `scale`, which is by default the inverse root of the head size.
pub fn score_scale(b: &mut Tracer, call: &Call, head_size: &Dim) -> Result<f64> {
    Ok(match call.get_or("scale", 0.0)? {
        0.0 => (pinned(b, head_size)? as f64).sqrt().recip(),
        scale => scale,
    })
}

/// Keys or values `[B, H, S, D]` after those of the past, if there is one.
pub fn after_past(b: &mut Tracer, past: Option<Value>, new: Value) -> Result<Value> {
    let Some(past) = past else { return Ok(new) };
    // Some files leave the width of a head unnamed by any other input, so a new state makes it 0.
    let is_blank = match &b.shape(past)[..] {
        [_, _, length, width] => [width, length].iter().all(|x| b.extents().equal(x, &Dim::ZERO)),
        _ => false,
    };
    if is_blank { Ok(new) } else { b.concat(&[past, new], 2) }
}

/// One attention, as the operators' options shape it.
pub struct Attend {
    /// Queries `[B, H, S, D]`, keys `[B, G, T, D]` and values `[B, G, T, E]`, widened.
    operands: [Value; 3],
    /// The type of the result.
    dtype: DType,
    scale: f64,
    /// If positive, scores are squeezed to within this.
    softcap: f64,
    /// Added to the scores.
    bias: Option<Value>,
    /// Whether each score is left in by [`allow`](Self::allow).
    pub allowed: Option<Value>,
    /// For each head, a score that takes its share of the softmax and has no value.
    pub sink: Option<Value>,
}

/// What attention computes on its way.
pub struct Steps {
    pub scores: Value,
    pub capped: Value,
    pub biased: Value,
    pub weights: Value,
}

impl Attend {
    /// Attention with the node's `scale` and `softcap`, and nothing masked.
    pub fn new(b: &mut Tracer, call: &Call, [q, k, v]: [Value; 3]) -> Result<Self> {
        let ([batch, heads, queries, head_size], [_, groups, keys, _]) =
            (shape_of(b, q)?, shape_of(b, k)?);
        let (heads, groups) = (pinned(b, &heads)?, pinned(b, &groups)?);
        let scale = score_scale(b, call, &head_size)?;
        let width = extent_of(b, v, -1)?;
        let mut operands = [q, k, v];
        let forms =
            [(heads, &queries, &head_size), (groups, &keys, &head_size), (groups, &keys, &width)];
        for (x, (heads, rows, columns)) in operands.iter_mut().zip(forms) {
            let wide = widen(b, *x)?;
            *x =
                b.broadcast(wide, &[batch.clone(), heads.into(), rows.clone(), columns.clone()])?;
        }
        let softcap = call.get_or("softcap", 0.0)?;
        Ok(Self {
            operands,
            dtype: b.dtype(q),
            scale,
            softcap,
            bias: None,
            allowed: None,
            sink: None,
        })
    }

    /// `[B, H, S, T]`.
    pub fn score_shape(&self, b: &Tracer) -> [Dim; 4] {
        let [q, k, _] = self.operands.map(|x| b.graph().shape(x));
        [&q[0], &q[1], &q[2], &k[2]].map(Dim::clone)
    }

    /// The position of each key, along the scores' last axis.
    pub fn keys(&self, b: &mut Tracer) -> Result<Value> {
        iota(b, &self.score_shape(b)[3], 3, 4)
    }

    /// The position of each query among the keys, given that of the first.
    pub fn queries(&self, b: &mut Tracer, first: impl Into<Formula>) -> Result<Value> {
        let positions = of(iota(b, &self.score_shape(b)[2], 2, 4)?) + first;
        compute(b, positions)
    }

    /// Adds a term to the scores.
    pub fn add_bias(&mut self, b: &mut Tracer, term: impl Into<Formula>) -> Result<()> {
        let sum = of(term).cast(b.dtype(self.operands[0])).plus(self.bias);
        let sum = compute(b, sum)?;
        let sum = b.with_rank(sum, 4)?;
        self.bias = Some(b.aligned_to(sum, &self.score_shape(b))?);
        Ok(())
    }

    /// Rules out the scores for which a condition fails.
    pub fn allow(&mut self, b: &mut Tracer, condition: Formula) -> Result<()> {
        let holds = compute(b, condition)?;
        self.allowed = Some(compute(b, self.allowed.map_or(of(holds), |x| of(x) & holds))?);
        self.add_bias(b, of(holds).select(0.0, f64::NEG_INFINITY))
    }

    /// `[B, H, S, E]`.
    pub fn result(&self, b: &mut Tracer) -> Result<Value> {
        let [q, _, v] = self.operands;
        let result = if b.dtype(q) == DType::F32 && self.softcap <= 0.0 && self.sink.is_none() {
            let operands: Vec<_> = self.operands.into_iter().chain(self.bias).collect();
            b.add(Op::Attention(Attention::new(self.scale as f32)), &operands)?
        } else {
            let weights = self.steps(b)?.weights;
            let v = repeat_heads(b, v, &self.score_shape(b)[1])?;
            b.matmul(weights, v)?
        };
        b.cast(result, self.dtype)
    }

    /// The scores, with every step spelled out.
    pub fn steps(&self, b: &mut Tracer) -> Result<Steps> {
        let ([q, k, _], [batch, heads, queries, keys]) = (self.operands, self.score_shape(b));
        let k = repeat_heads(b, k, &heads)?;
        let k = swap_last(b, k)?;
        let scores = of(b.matmul(q, k)?).scaled(self.scale);
        let scores = compute(b, scores)?;
        let mut capped = scores;
        if self.softcap > 0.0 {
            capped = compute(b, (of(scores) / self.softcap).then(Tanh) * self.softcap)?;
        }
        let biased = compute(b, of(capped).plus(self.bias))?;
        let mut logits = biased;
        if let Some(sink) = self.sink {
            let sink = b.cast(sink, b.dtype(q))?;
            let sink = along(b, sink, 1, 4)?;
            let sink = b.broadcast(sink, &[batch, heads, queries, Dim::ONE])?;
            logits = b.concat(&[biased, sink], 3)?;
        }
        let weights = softmax(b, logits, 3)?;
        let weights = b.slice_axis(weights, 3, Span::whole(&keys))?;
        Ok(Steps { scores, capped, biased, weights })
    }

    /// `x [B, H, S, ..]` with zeros for the queries whose every key has a bias of `floor` or less.
    pub fn zero_blind_rows(&self, b: &mut Tracer, x: Value, floor: f64) -> Result<Value> {
        let Some(bias) = self.bias else { return Ok(x) };
        let row_max = b.reduce(Reduction::Max, bias, &[3])?;
        compute(b, of(row_max).at_most(floor).select(0.0, x))
    }
}

/// Applies the standard operator's masks. Returns whether a query might be left with no key.
fn mask(b: &mut Tracer, call: &Call, attend: &mut Attend) -> Result<bool> {
    let [_, _, query_count, key_count] = attend.score_shape(b);
    if let Some(mask) = call.optional(3) {
        let is_boolean = b.dtype(mask) == DType::Bool;
        let mask = if is_boolean { of(mask).select(0.0, f64::NEG_INFINITY) } else { of(mask) };
        let mask = compute(b, mask)?;
        let mask = b.with_rank(mask, 4)?;
        let own = extent_of(b, mask, 3)?;
        let lacking =
            if b.extents().equal(&own, &key_count) { Dim::ZERO } else { &key_count - own };
        let mask = pad_axis(b, mask, 3, (Dim::ZERO, lacking), f64::NEG_INFINITY)?;
        attend.add_bias(b, mask)?;
    }
    let (keys, mut conditions) = (attend.keys(b)?, Vec::new());
    let mut first = of(call.optional(4).map_or(Ok(Dim::ZERO), |past| extent_of(b, past, 2))?);
    if let Some(lengths) = call.optional(6) {
        let lengths = along(b, lengths, 0, 4)?;
        conditions.push(of(keys).below(lengths));
        first = of(lengths) - query_count;
    }
    let queries = attend.queries(b, first)?;
    if call.flag("is_causal")? {
        conditions.push(of(keys).at_most(queries));
    }
    let (left, right) =
        (call.get_or("left_window_size", -1_i64)?, call.get_or("right_window_size", -1_i64)?);
    conditions.extend((left >= 0).then(|| (of(queries) - keys).at_most(left)));
    conditions.extend((right >= 0).then(|| (of(keys) - queries).at_most(right)));
    if let Some(all) = conditions.into_iter().reduce(|all, one| all & one) {
        attend.allow(b, all)?;
    }
    Ok(call.optional(3).or(call.optional(6)).is_some() || left >= 0)
}

fn attention(b: &mut Tracer, call: &Call) -> Result<Vec<Value>> {
    let [query, key, value] = call.inputs()?;
    let q = split_heads(b, query, || call.require("q_num_heads"))?;
    let k = split_heads(b, key, || call.require("kv_num_heads"))?;
    let v = split_heads(b, value, || call.require("kv_num_heads"))?;
    let (k, v) = (after_past(b, call.optional(4), k)?, after_past(b, call.optional(5), v)?);

    let mut attend = Attend::new(b, call, [q, k, v])?;
    let may_be_blind = mask(b, call, &mut attend)?;
    let mut y = attend.result(b)?;
    if may_be_blind {
        y = attend.zero_blind_rows(b, y, f64::NEG_INFINITY)?;
    }
    let mut outputs = vec![if b.rank(query) == 3 { merge_heads(b, y)? } else { y }, k, v];
    if call.wants(3) {
        let steps = attend.steps(b)?;
        let scores = match call.get_or("qk_matmul_output_mode", 0_i64)? {
            0 => steps.scores,
            1 => steps.capped,
            2 => steps.biased,
            3 => attend.zero_blind_rows(b, steps.weights, f64::NEG_INFINITY)?,
            other => bail!(Invalid, "qk_matmul_output_mode is {other}, and not 0 to 3"),
        };
        outputs.push(b.cast(scores, b.dtype(query))?);
    }
    Ok(outputs)
}
