//! Mixtures of experts: each token goes through the few two-layer nets that a router picks for it.

use graphc_frontend::Tracer;
use graphc_frontend::emit::{
    extent_of, filled, flattened, gather, insert_axis, iota, merge_axes, pick, remove_axis,
    reverse, shape_of, share, split_axis, stack, swap_last, trips,
};
use graphc_frontend::formula::{compute, of};
use graphc_ir::Function::{GeluTanh, Min, Sigmoid, Silu};
use graphc_ir::{DType, Dim, Op, Reduction, Result, Value, bail, ensure};
use itertools::Itertools;

use super::block_quantization::{dequantize_blocks, middle, unpack};
use super::indexing::{scatter, take_along};
use super::normalization::softmax;
use crate::call::Call;
use crate::operator::{Operator, one};

pub const OPERATORS: &[Operator] = &[
    one(
        "MoE",
        8,
        "activation_alpha activation_beta activation_type k normalize_routing_weights \
         swiglu_fusion swiglu_limit swiglu_limit_after_activation use_sparse_mixer",
        plain,
    )
    .microsoft()
    .note("Not with a third layer or the sparse mixer."),
    one(
        "QMoE",
        15,
        "accuracy_level activation_alpha activation_beta activation_type block_size \
         expert_weight_bits fc1_expert_weight_bits fc2_expert_weight_bits fc3_expert_weight_bits \
         k normalize_routing_weights quant_type swiglu_fusion swiglu_limit \
         swiglu_limit_after_activation use_sparse_mixer weights_prepacked",
        quantized,
    )
    .microsoft()
    .note(
        "Likewise, and of integers. Without `router_weights`, a token's weights always add up to \
         1, as on ONNX Runtime's CPU provider.",
    ),
];

/// About how many times more a weight costs when it is gathered than when it is packed.
const GATHER_COST: usize = 4;
/// Up to this many tokens, a matmul is bound by reading its weights, and so idle rows are free.
const FEW_TOKENS: usize = 4;

/// One layer of every expert.
struct ExpertLayer {
    /// `[E, outputs, inputs]`, or the bytes that hold them.
    weights: Value,
    bias: Option<Value>,
    quantization: Option<ExpertQuantization>,
}

struct ExpertQuantization {
    bits: usize,
    /// The inputs of a layer.
    k: Dim,
    /// `[E, outputs, blocks]`.
    scales: Value,
    /// Of that shape, or one for all.
    zeros: Value,
}

/// Whose part of a layer is wanted.
#[derive(Clone, Copy)]
enum Experts {
    One(usize),
    /// A vector of indices.
    Each(Value),
}

impl Experts {
    fn part(self, b: &mut Tracer, x: Value) -> Result<Value> {
        match self {
            _ if b.rank(x) == 0 => Ok(x),
            Self::One(expert) => pick(b, x, 0, expert),
            Self::Each(experts) => gather(b, x, 0, experts),
        }
    }
}

impl ExpertLayer {
    /// The f32 matrices of some experts.
    fn matrices(&self, b: &mut Tracer, call: &Call, experts: Experts) -> Result<Value> {
        let Some(ExpertQuantization { bits, k, scales, zeros }) = &self.quantization else {
            let weights = experts.part(b, self.weights)?;
            return b.cast(weights, DType::F32);
        };
        // Either order keeps the weights narrow in memory: as a view of nibbles, or as bytes.
        let codes = if let Experts::One(_) = experts {
            let all = unpack(b, call, self.weights, *bits, k)?;
            experts.part(b, all)?
        } else {
            let packed = experts.part(b, self.weights)?;
            unpack(b, call, packed, *bits, k)?
        };
        let operands = [codes, experts.part(b, *scales)?, experts.part(b, *zeros)?];
        dequantize_blocks(b, operands)
    }

    /// Applies one expert to all rows of `x`, or each to a row of its own.
    fn apply(&self, b: &mut Tracer, call: &Call, x: Value, experts: Experts) -> Result<Value> {
        let matrices = self.matrices(b, call, experts)?;
        let sums = if let Experts::One(_) = experts {
            let matrix = swap_last(b, matrices)?;
            b.matmul(x, matrix)?
        } else {
            // Unlike a matmul, this needs no packed copy of what is gathered.
            let terms = of(insert_axis(b, x, 1)?) * matrices;
            let terms = compute(b, terms)?;
            let sums = b.reduce(Reduction::Sum, terms, &[2])?;
            remove_axis(b, sums, 2)?
        };
        let bias = self.bias.map(|bias| experts.part(b, bias)).transpose()?;
        compute(b, of(sums).plus(bias.map(|bias| of(bias).cast(DType::F32))))
    }
}

fn activate(b: &mut Tracer, call: &Call, x: Value) -> Result<Value> {
    let formula = match call.get_or("activation_type", "relu")? {
        "relu" => of(x).max(0.0),
        "gelu" => of(x).then(GeluTanh),
        "silu" => of(x).then(Silu),
        "identity" => of(x),
        "swiglu" => {
            call.refuse_flag("swiglu_limit_after_activation")?;
            let is_interleaved = call.get_or("swiglu_fusion", 0_i64)? == 1;
            ensure!(is_interleaved, Unsupported, "SwiGLU needs a swiglu_fusion of 1");
            let width = share(b, &extent_of(b, x, 1)?, 2)?;
            let pairs = split_axis(b, x, 1, width)?;
            let limit = call.get_or("swiglu_limit", f64::INFINITY)?;
            let (gate, linear) = (pick(b, pairs, 2, 0)?, pick(b, pairs, 2, 1)?);
            let gate = b.map_with(Min, gate, limit)?;
            let alpha = call.get_or("activation_alpha", 1.0)?;
            let linear = of(linear).clamp(-limit, limit) + call.get_or("activation_beta", 0.0)?;
            of(gate) * of(gate).scaled(alpha).then(Sigmoid) * linear
        }
        other => bail!(Unsupported, "there is no activation {other:?}"),
    };
    compute(b, formula)
}

/// The `k` experts `[T, k]` with the best scores. Of equals, the last wins.
fn route(b: &mut Tracer, call: &Call, scores: Value) -> Result<Value> {
    call.refuse_flag("use_sparse_mixer")?;
    let ([_, experts], count) = (shape_of(b, scores)?, call.get_or("k", 1_usize)?);
    let fits = count > 0 && b.extents().at_most(&count.into(), &experts);
    ensure!(fits, Invalid, "k is {count}, and there are {experts} experts");
    let backwards = reverse(b, scores, 1)?;
    let best =
        b.add(Op::Sort { axis: 1, descending: true, count: Some(count.into()) }, &[backwards])?;
    compute(b, of(experts - 1) - best)
}

/// The rows that each expert is to work on, as token numbers `[E, capacity]`, and the place among
/// them of each choice. An expert with spare capacity also gets token 0.
fn dispatch(b: &mut Tracer, chosen: Value, experts: usize) -> Result<[Value; 2]> {
    let [tokens, _] = shape_of(b, chosen)?;
    let is_chosen = of(insert_axis(b, chosen, 2)?).equals(iota(b, experts, 2, 3)?);
    let is_chosen = compute(b, is_chosen.cast(DType::I64))?;
    let is_chosen = b.reduce(Reduction::Sum, is_chosen, &[1])?;
    let is_chosen = remove_axis(b, is_chosen, 1)?;
    let loads = b.add(Op::Scan { reduction: Reduction::Sum, axis: 0 }, &[is_chosen])?;
    let capacity = if b.extents().at_most(&tokens, &FEW_TOKENS.into()) {
        tokens.clone()
    } else {
        let most = b.reduce(Reduction::Max, loads, &[0, 1])?;
        let most = b.reshape(most, &[])?;
        b.data_extent(most)?
    };
    let ranks = take_along(b, loads, 1, chosen)?;
    let places = compute(b, of(chosen) * &capacity + ranks - 1.0)?;
    let numbers = iota(b, tokens, 0, 2)?;
    let numbers = b.broadcast(numbers, &b.shape(places))?;
    let blank = filled(b, DType::I64, 0.0, &[&capacity * experts])?;
    let rows = scatter(b, [blank, places, numbers], None)?;
    Ok([b.reshape(rows, &[experts.into(), capacity])?, places])
}

/// The node's input through each token's `chosen` experts, summed by their `weights`.
fn mix(
    b: &mut Tracer,
    call: &Call,
    layers: &[ExpertLayer; 2],
    routes: [Value; 2],
) -> Result<Value> {
    let (input, [chosen, weights]) = (call.input(0)?, routes);
    let ([tokens, count], width) = (shape_of(b, chosen)?, extent_of(b, input, -1)?);
    let x = b.reshape(input, &[tokens.clone(), width.clone()])?;
    let x = b.cast(x, DType::F32)?;
    let net = |b: &mut Tracer, rows, experts| {
        let hidden = layers[0].apply(b, call, rows, experts)?;
        let hidden = activate(b, call, hidden)?;
        layers[1].apply(b, call, hidden, experts)
    };
    let experts = trips(b, &extent_of(b, call.input(1)?, 1)?)?;
    let results = if b.extents().at_most(&(&tokens * &count * GATHER_COST), &experts.into()) {
        let (rows, each) = (b.repeat(x, 0, count.clone())?, flattened(b, chosen)?);
        let results = net(b, rows, Experts::Each(each))?;
        b.reshape(results, &[tokens, count, width])?
    } else {
        let [rows, places] = dispatch(b, chosen, experts)?;
        let rows = gather(b, x, 0, rows)?;
        let result = |expert| {
            let rows = pick(b, rows, 0, expert)?;
            net(b, rows, Experts::One(expert))
        };
        let results: Vec<_> = (0..experts).map(result).try_collect()?;
        let results = stack(b, &results, 0)?;
        let results = merge_axes(b, results, 0..2)?;
        gather(b, results, 0, places)?
    };
    let terms = of(insert_axis(b, weights, 2)?) * results;
    let terms = compute(b, terms)?;
    let sums = b.reduce(Reduction::Sum, terms, &[1])?;
    let sums = b.reshape(sums, &b.shape(input))?;
    b.cast(sums, b.dtype(input))
}

/// The `chosen` of each token's weights, scaled to add up to 1 if the node says so.
fn shares(b: &mut Tracer, call: &Call, weights: Value, chosen: Value) -> Result<Value> {
    let weights = take_along(b, weights, 1, chosen)?;
    let weights = b.cast(weights, DType::F32)?;
    if !call.flag("normalize_routing_weights")? {
        return Ok(weights);
    }
    let total = b.reduce(Reduction::Sum, weights, &[1])?;
    compute(b, of(total).equals(0.0).select(0.0, of(weights) / total))
}

/// Both layers' weights as `[E, outputs, row]`. Older files state the last two extents the other
/// way round, for the same bytes.
fn oriented(b: &mut Tracer, call: &Call, weights: [Value; 2], row: &Dim) -> Result<[Value; 2]> {
    let (experts, width) = (extent_of(b, call.input(1)?, 1)?, extent_of(b, call.input(0)?, -1)?);
    let [first, second] = weights.map(|x| b.graph()[x].ty.elements());
    let (outputs, inputs) =
        (share(b, &first, &experts * row)?, share(b, &second, &experts * &width)?);
    Ok([
        b.reshape(weights[0], &[experts.clone(), outputs, row.clone()])?,
        b.reshape(weights[1], &[experts, width, inputs])?,
    ])
}

fn plain(b: &mut Tracer, call: &Call) -> Result<Value> {
    call.refuse_input(6, "fc3_experts_weights")?;
    let [x, scores, first] = call.inputs()?;
    let [first, second] = oriented(b, call, [first, call.input(4)?], &extent_of(b, x, -1)?)?;
    let layer =
        |weights, bias| ExpertLayer { weights, bias: call.optional(bias), quantization: None };
    let scores = b.cast(scores, DType::F32)?;
    let (chosen, odds) = (route(b, call, scores)?, softmax(b, scores, 1)?);
    let weights = shares(b, call, odds, chosen)?;
    mix(b, call, &[layer(first, 3), layer(second, 5)], [chosen, weights])
}

/// The first or second layer of QMoE, given its packed weights.
fn quantized_layer(
    b: &mut Tracer,
    call: &Call,
    index: usize,
    weights: Value,
) -> Result<ExpertLayer> {
    let (bits, [experts, outputs, bytes]) = (bits_of(call, index)?, shape_of(b, weights)?);
    let (k, scales) = (share(b, &(bytes * 8), bits)?, call.input(3 + 3 * index)?);
    let has_blocks = b.rank(scales) == 3;
    let blocks = if has_blocks { extent_of(b, scales, 2)? } else { Dim::ONE };
    if let Some(block) = call.get::<usize>("block_size")?.filter(|&block| has_blocks && block > 0) {
        let fits = b.extents().equal(&(&blocks * block), &k);
        ensure!(fits, Invalid, "{k} weights are not {blocks} blocks of {block}");
    }
    let zeros = match call.optional(11 + index) {
        Some(zeros) => unpack(b, call, zeros, bits, if has_blocks { &blocks } else { &outputs })?,
        None => middle(b, bits)?,
    };
    let scales = b.reshape(scales, &[experts, outputs, blocks])?;
    let quantization = Some(ExpertQuantization { bits, k, scales, zeros });
    Ok(ExpertLayer { weights, bias: call.optional(4 + 3 * index), quantization })
}

fn bits_of(call: &Call, index: usize) -> Result<usize> {
    let name = ["fc1_expert_weight_bits", "fc2_expert_weight_bits"][index];
    call.get_or(name, call.get_or("expert_weight_bits", 4)?)
}

fn quantized(b: &mut Tracer, call: &Call) -> Result<Value> {
    call.refuse_input(8, "fc3_experts_weights")?;
    call.choice("quant_type", &[("int", ())])?;
    let is_raw = call.get_or("weights_prepacked", 0_i64)? <= 0;
    ensure!(is_raw, Unsupported, "its weights are packed for another engine's kernels");
    let [x, scores, first] = call.inputs()?;
    let row = share(b, &(extent_of(b, x, -1)? * bits_of(call, 0)?), 8)?;
    let [first, second] = oriented(b, call, [first, call.input(5)?], &row)?;
    let layers = [quantized_layer(b, call, 0, first)?, quantized_layer(b, call, 1, second)?];
    let scores = b.cast(scores, DType::F32)?;
    let chosen = route(b, call, scores)?;
    let weights = match call.optional(14) {
        Some(weights) => shares(b, call, weights, chosen)?,
        None => take_along(b, scores, 1, chosen).and_then(|best| softmax(b, best, 1))?,
    };
    mix(b, call, &layers, [chosen, weights])
}
