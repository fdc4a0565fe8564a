//! Linear attention: a recurrence whose state is a matrix for each head. It is unrolled.

use graphc_frontend::Tracer;
use graphc_frontend::emit::{
    extent_of, filled, insert_axis, pick, pinned, shape_of, stack_steps, trips,
};
use graphc_frontend::formula::{compute, of};
use graphc_ir::Function::Exp;
use graphc_ir::{DType, Dim, Result, Span, Value};

use super::attention::{merge_heads, repeat_heads, score_scale, split_heads};
use crate::call::Call;

/// The LinearAttention operator.
pub fn linear_attention(b: &mut Tracer, call: &Call) -> Result<Vec<Value>> {
    let key_heads = call.require("kv_num_heads")?;
    let heads = call.get::<usize>("v_num_heads")?.filter(|&n| n > 0).unwrap_or(key_heads);
    attend_linearly(b, call, key_heads, heads)
}

/// The node's recurrence, whose values and state have `heads` heads.
pub fn attend_linearly(
    b: &mut Tracer,
    call: &Call,
    key_heads: usize,
    heads: usize,
) -> Result<Vec<Value>> {
    let ([query, key, value], query_heads) = (call.inputs()?, call.require("q_num_heads")?);
    let rules = [
        ("gated_delta", [true; 2]),
        ("linear", [false; 2]),
        ("gated", [true, false]),
        ("delta", [false, true]),
    ];
    // A rule ignores the inputs that it has no use for.
    let [decays, corrects] = call.choice("update_rule", &rules)?;
    let split = |b: &mut Tracer, x, own: usize, wanted: usize| {
        shape_of::<3>(b, x)?;
        let x = b.cast(x, DType::F32)?;
        let x = split_heads(b, x, || Ok(own))?;
        repeat_heads(b, x, &wanted.into())
    };
    let q = split(b, query, query_heads, query_heads.max(heads))?;
    let (k, v) = (split(b, key, key_heads, heads)?, split(b, value, heads, heads)?);
    let decay = decays.then(|| split(b, call.input(4)?, heads, heads)).transpose()?;
    let rate = corrects.then(|| {
        let rate = call.input(5)?;
        let own = pinned(b, &extent_of(b, rate, -1)?)?;
        split(b, rate, own, heads)
    });
    let rate = rate.transpose()?;
    let ([batch, readers, steps, head_size], width) = (shape_of(b, q)?, extent_of(b, v, 3)?);
    let scale = score_scale(b, call, &head_size)?;

    let state_type = b.dtype(call.optional(3).unwrap_or(query));
    let state = compute(b, call.optional(3).map_or(of(0.0), of).cast(DType::F32))?;
    let mut state = b.broadcast(state, &[batch.clone(), heads.into(), head_size, width.clone()])?;
    let mut outputs =
        vec![filled(b, DType::F32, 0.0, &[batch, readers.clone(), Dim::ZERO, width])?];
    let (steps, mut states) = (trips(b, &steps)?, Vec::new());
    for step in 0..steps {
        let row = |b: &mut Tracer, x| b.slice_axis(x, 2, Span::new(step, 1));
        let column = |b: &mut Tracer, x| pick(b, x, 2, step).and_then(|x| insert_axis(b, x, 3));
        if let Some(decay) = decay {
            let kept = of(column(b, decay)?).then(Exp);
            state = compute(b, of(state) * kept)?;
        }
        let mut written = of(row(b, v)?);
        if let Some(rate) = rate {
            let key = row(b, k)?;
            written = (written - b.matmul(key, state)?) * row(b, rate)?;
        }
        let update = of(column(b, k)?) * written;
        state = compute(b, of(state) + update)?;
        states.push(state);
        let (asked, read) = (row(b, q)?, repeat_heads(b, state, &readers)?);
        outputs.push(b.matmul(asked, read)?);
    }
    let y = b.concat(&outputs, 2)?;
    let y = of(merge_heads(b, y)?).scaled(scale).cast(b.dtype(query));
    let mut results = vec![compute(b, y)?, b.cast(state, state_type)?];
    if call.wants(2) {
        states.resize(steps.max(1), state);
        let all = stack_steps(b, &states, 1, steps)?;
        results.push(b.cast(all, state_type)?);
    }
    Ok(results)
}
