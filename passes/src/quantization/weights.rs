//! `quantize`: turns a float model's matmuls by weights into integer ones.

use std::collections::{BTreeMap, HashMap};

use graphc_ir::{Builder, DType, Function, Graph, Op, Result, RowQuantization, Value};

use super::{Refusal, sum_fits};
use crate::matching::{is_non_negative, replace};
use crate::{Context, Quantization};

const LEVELS: i32 = RowQuantization::INT8.high;

/// Under W8A8, gives each such matmul int8 rows of activations and int8 columns of weights.
pub(crate) fn run(graph: &Graph, context: &mut Context) -> Result<Graph> {
    if context.settings.quantization != Some(Quantization::W8A8) {
        return Ok(graph.clone());
    }
    let mut matmuls = BTreeMap::new();
    for value in graph.computed_values() {
        let node = &graph[value];
        if let Op::QuantizedMatMul(_) = node.op {
            context.refuse(node, "quantising a matmul", "the weights are quantised already");
        } else if let (Op::MatMul, DType::F32, &[x, w]) =
            (&node.op, node.ty.dtype, &node.operands[..])
            && graph[w].is_constant
        {
            match refusal(graph, w) {
                Some(why) => context.refuse(node, "quantising a matmul", why),
                None => _ = matmuls.insert(value, [x, w]),
            }
        }
    }
    let (mut rows, mut columns) = (HashMap::new(), HashMap::new());
    replace(graph, &matmuls, |builder, _, &[x, w], new| {
        let [x, row_scale] = shared(&mut rows, x, || quantize_rows(builder, new[x]))?;
        let [w, column_scale] = shared(&mut columns, w, || quantize_columns(builder, new[w]))?;
        let accumulators = builder.add(Op::MatMul, &[x, w])?;
        let accumulators = builder.cast(accumulators, DType::F32)?;
        let scaled = builder.map(Function::Mul, &[accumulators, row_scale])?;
        builder.map(Function::Mul, &[scaled, column_scale])
    })
}

fn refusal(graph: &Graph, weights: Value) -> Option<Refusal> {
    let [k, _] = graph.shape(weights) else { return Some("the weights are batched") };
    if is_quantized_weight(graph, weights) {
        Some("the weights are quantised already")
    } else if !is_non_negative(graph, &(k - 1)) {
        Some("the weights are empty")
    } else if !sum_fits(graph, k, f64::from(LEVELS * LEVELS), 0.0) {
        Some("its accumulators could overflow an i32")
    } else {
        None
    }
}

/// Whether `value` is a `Dequantize`, or a view of one.
fn is_quantized_weight(graph: &Graph, value: Value) -> bool {
    const LONGEST_CHAIN: usize = 9;
    let source = |&x: &Value| graph[x].op.is_view().then(|| graph[x].operands[0]);
    let mut chain = std::iter::successors(Some(value), source).take(LONGEST_CHAIN);
    chain.any(|x| matches!(graph[x].op, Op::Map(Function::Dequantize, _)))
}

fn shared(
    made: &mut HashMap<Value, [Value; 2]>,
    key: Value,
    make: impl FnOnce() -> Result<[Value; 2]>,
) -> Result<[Value; 2]> {
    if let Some(&pair) = made.get(&key) {
        return Ok(pair);
    }
    Ok(*made.entry(key).or_insert(make()?))
}

/// The integers, and their scales.
fn quantize_rows(builder: &mut Builder, x: Value) -> Result<[Value; 2]> {
    let symmetric = RowQuantization::INT8;
    let x = builder.cast(x, DType::F32)?;
    let scale = builder.add(Op::RowScale(symmetric), &[x])?;
    Ok([builder.add(Op::QuantizeRows(symmetric, DType::I8), &[x])?, scale])
}

fn quantize_columns(builder: &mut Builder, w: Value) -> Result<[Value; 2]> {
    let node = &builder.graph()[w];
    let columns = match &node.op {
        Op::Transpose(axes) if *axes == [1, 0] => node.operands[0],
        _ => builder.transpose(w, &[1, 0])?,
    };
    let [integers, scale] = quantize_rows(builder, columns)?;
    let width = builder.shape(w).split_off(1);
    Ok([builder.transpose(integers, &[1, 0])?, builder.reshape(scale, &width)?])
}
