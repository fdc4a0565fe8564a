//! Linear attention: a recurrence whose state is a matrix for each head.

use graphc_frontend::emit::{extent_of, gather, insert_axis, pinned, remove_axis, shape_of};
use graphc_frontend::formula::{compute, of};
use graphc_frontend::{Tracer, Trip};
use graphc_ir::Function::Exp;
use graphc_ir::{DType, Result, Value};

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
    let state = b.broadcast(state, &[batch, heads.into(), head_size, width])?;
    let count = b.extent(&steps, DType::I64)?;
    let all = b.run_loop(count, &[state], |b, step, carried| {
        let vector =
            |b: &mut Tracer, x, axis| gather(b, x, 2, step).and_then(|x| insert_axis(b, x, axis));
        let (row, column) =
            (|b: &mut Tracer, x| vector(b, x, 2), |b: &mut Tracer, x| vector(b, x, 3));
        let mut state = carried[0];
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
        let (asked, read) = (row(b, q)?, repeat_heads(b, state, &readers)?);
        let answer = b.matmul(asked, read)?;
        let collected =
            [remove_axis(b, answer, 2)?].into_iter().chain(call.wants(2).then_some(state));
        Ok(Trip { carried: vec![state], collected: collected.collect(), ..Trip::default() })
    })?;
    let y = b.move_axis(all[1], 0, 2)?;
    let y = of(merge_heads(b, y)?).scaled(scale).cast(b.dtype(query));
    let mut results = vec![compute(b, y)?, b.cast(all[0], state_type)?];
    if let Some(&states) = all.get(2) {
        let states = b.move_axis(states, 0, 1)?;
        results.push(b.cast(states, state_type)?);
    }
    Ok(results)
}
