//! ONNX Runtime's own versions of the layers that carry a state from call to call.

use graphc_frontend::Tracer;
use graphc_frontend::emit::{extent_of, merge_axes, pinned, regroup, share, swap_last};
use graphc_ir::{Result, Value, ensure};

use super::convolution::convolve_causally;
use super::linear_attention::attend_linearly;
use crate::call::Call;
use crate::operator::{Operator, many};

pub const OPERATORS: &[Operator] = &[
    many(
        "CausalConvWithState",
        4,
        "activation channels_last dilation input_channel_offset input_channels ndim \
         state_channels_last state_length state_update_capacity state_window",
        causal_conv,
    )
    .microsoft()
    .note("In one dimension, and without the options that ONNX Runtime has for CUDA alone."),
    many(
        "LinearAttention",
        6,
        "chunk_size kv_num_heads q_num_heads scale state_window update_rule",
        linear_attention,
    )
    .microsoft()
    .note("Not with a window of states."),
];

fn causal_conv(b: &mut Tracer, call: &Call) -> Result<Vec<Value>> {
    let for_cuda = "input_channel_offset input_channels state_length state_update_capacity \
                    state_window";
    for_cuda.split(' ').try_for_each(|name| call.refuse_flag(name))?;
    for (name, usual) in [("ndim", 1_i64), ("state_channels_last", -1)] {
        ensure!(
            call.get_or(name, usual)? == usual,
            Unsupported,
            "attribute {name} must be {usual}"
        );
    }
    let (x, past) = (call.input(0)?, call.optional(3));
    if !call.flag("channels_last")? {
        return convolve_causally(b, call, x, past);
    }
    // The channels may take up several axes.
    let mut channels_first = |x| merge_axes(b, x, 2..b.rank(x)).and_then(|x| swap_last(b, x));
    let (turned, past) = (channels_first(x)?, past.map(channels_first).transpose()?);
    let (outputs, shape) = (convolve_causally(b, call, turned, past)?, b.shape(x));
    let turn_back = |y| swap_last(b, y).and_then(|y| regroup(b, y, 2..3, &shape[2..]));
    outputs.into_iter().map(turn_back).collect()
}

/// Here `kv_num_heads` counts the values' heads. The keys have as many as their width holds.
fn linear_attention(b: &mut Tracer, call: &Call) -> Result<Vec<Value>> {
    call.refuse_flag("state_window")?;
    let [query, key] = call.inputs()?;
    let head_size = share(b, &extent_of(b, query, -1)?, call.require::<usize>("q_num_heads")?)?;
    let key_heads = share(b, &extent_of(b, key, -1)?, head_size)?;
    let key_heads = pinned(b, &key_heads)?;
    attend_linearly(b, call, key_heads, call.require("kv_num_heads")?)
}
