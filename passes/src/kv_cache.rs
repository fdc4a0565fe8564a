//! `kv-cache`: finds the tensors of a state that only attention reads, and only appends to.
//!
//! Those become [`Op::Append`], which keeps them in pages that the microkernel reads as they are.

use std::collections::BTreeMap;
use std::collections::btree_map::Entry;

use graphc_ir::{Builder, DType, Dim, Function, Graph, Op, Replacements, Result, Value};
use graphc_plan::Side;
use itertools::Itertools;

use crate::{Context, KvCache};

/// A tensor of the state that is a KV cache.
#[derive(Clone, Copy)]
struct Cache {
    input: Value,
    output: usize,
    /// What a run adds to it, if anything.
    rows: Option<Value>,
}

pub(crate) fn run(graph: &Graph, context: &mut Context) -> Result<Graph> {
    // One that a file has written may be anything, and means no more than its definition.
    let is_written = graph.values().any(|value| graph[value].op == Op::Append);
    let caches = if is_written { BTreeMap::new() } else { find(graph, context) };
    if caches.is_empty() {
        return Ok(graph.clone());
    }
    context.has_pages = true;
    let (is_narrow, mut appends) = (context.settings.kv_cache == KvCache::F16, BTreeMap::new());
    let rebuilt = graph.rebuild(|b, value, replaced| {
        let node = &graph[value];
        let is_cached = |x: &Value| caches.contains_key(&uncast(graph, *x));
        if !matches!(node.op, Op::Attention(_)) || !is_cached(&node.operands[1]) {
            return b.copy(graph, value, replaced);
        }
        let mut operands = replaced.of(&node.operands);
        for position in [1, 2] {
            let cache = caches[&uncast(graph, node.operands[position])];
            let append = match appends.entry(cache.output) {
                Entry::Occupied(made) => *made.get(),
                Entry::Vacant(first) => *first.insert(append(b, cache, is_narrow, replaced)?),
            };
            operands[position] = b.cast(append, DType::F32)?;
        }
        b.add(node.op.clone(), &operands)
    })?;
    let mut outputs = rebuilt.outputs().to_vec();
    appends.into_iter().for_each(|(position, append)| outputs[position].1 = append);
    Builder::resume(rebuilt).finish(outputs)
}

fn append(
    b: &mut Builder,
    cache: Cache,
    is_narrow: bool,
    replaced: &Replacements,
) -> Result<Value> {
    let past = replaced[cache.input];
    let held = if is_narrow || b.dtype(past) == DType::F16 { DType::F16 } else { DType::F32 };
    let rows = match cache.rows {
        Some(rows) => b.cast(replaced[rows], held)?,
        None => {
            let (mut shape, zero) = (b.shape(past), b.scalar(held, 0.0)?);
            shape[2] = Dim::ZERO;
            b.broadcast(zero, &shape)?
        }
    };
    b.add(Op::Append, &[past, rows])
}

/// The caches, by the value that each has after the run.
fn find(graph: &Graph, context: &mut Context) -> BTreeMap<Value, Cache> {
    let (mut caches, state) = (BTreeMap::new(), state_of(graph, context));
    for (input, output) in state {
        let (input, (name, present)) = (graph.inputs()[input].1, &graph.outputs()[output]);
        match Cache::of(graph, input, output) {
            Ok(cache) => _ = caches.insert(*present, cache),
            Err(why) => context.refuse(&graph[*present], format!("pages for {name:?}"), why),
        }
    }
    // An attention has pages for both its keys and its values, or for neither.
    loop {
        let has_partner = |attention: &Value| {
            let [keys, values] = [1, 2].map(|at| uncast(graph, graph[*attention].operands[at]));
            graph[keys].ty.dtype == graph[values].ty.dtype
                && [keys, values].iter().all(|x| caches.contains_key(x))
        };
        let is_alone = |present: &Value| !attentions(graph, *present).iter().all(has_partner);
        let alone = caches.keys().copied().filter(is_alone).collect_vec();
        if alone.is_empty() {
            return caches;
        }
        caches.retain(|present, _| !alone.contains(present));
    }
}

/// The positions of the inputs and outputs that `graph` can update in place. There are none if
/// its outputs are laid out only after the run.
pub fn state_of(graph: &Graph, context: &Context) -> Vec<(usize, usize)> {
    let mut dims = graph.outputs().iter().flat_map(|&(_, value)| graph.shape(value));
    let is_late = dims.any(|dim| graph.extents().is_run_time(dim));
    if is_late || context.is_in_body { Vec::new() } else { context.state.clone() }
}

impl Cache {
    fn of(graph: &Graph, input: Value, output: usize) -> Result<Self, &'static str> {
        let present = graph.outputs()[output].1;
        let (past, node) = (&graph[input].ty, &graph[present]);
        let rows = match (&node.op, &node.operands[..]) {
            _ if present == input => None,
            (Op::Concat { axis: 2 }, &[first, rows]) if first == input => Some(rows),
            // Nothing is joined to an empty cache.
            _ if past.shape.get(2) == Some(&Dim::ZERO) => Some(present),
            _ => return Err("it is not its input with more rows"),
        };
        let is_alike = (past.dtype, past.rank(), node.ty.rank()) == (node.ty.dtype, 4, 4)
            && [0, 1, 3].iter().all(|&axis| past.shape[axis] == node.ty.shape[axis])
            && past.shape[3].as_usize().is_some_and(|width| width > 0);
        let is_output_once = graph.outputs().iter().filter(|own| own.1 == present).count() == 1;
        let is_private = present == input
            || (graph.users(input).all(|user| user == present) && !graph.is_output(input));
        // New rows that start a cache stay in memory for whatever else reads them.
        let is_attended_only = rows == Some(present)
            || readers(graph, present).into_iter().all(|reader| {
                let reads = graph[reader].operands.iter().filter(|&&x| uncast(graph, x) == present);
                attentions(graph, present).contains(&reader) && reads.count() == 1
            });
        if !is_alike || !matches!(past.dtype, DType::F32 | DType::F16 | DType::BF16) {
            Err("it is not floats with four axes and a fixed width")
        } else if side(graph, present).is_none()
            || !is_attended_only
            || !is_output_once
            || !is_private
        {
            Err("it is not read by attention alone")
        } else {
            Ok(Self { input, output, rows })
        }
    }
}

/// `value` before a cast to f32, if it is one.
pub fn uncast(graph: &Graph, value: Value) -> Value {
    let is_cast = graph[value].op == Op::Map(Function::Cast, DType::F32);
    if is_cast && !graph.is_output(value) { graph[value].operands[0] } else { value }
}

/// The nodes that read `cache`, perhaps as f32.
fn readers(graph: &Graph, cache: Value) -> Vec<Value> {
    let through =
        |user| if uncast(graph, user) == user { vec![user] } else { graph.users(user).collect() };
    graph.users(cache).flat_map(through).collect()
}

/// The attentions that read `cache` as their keys or values.
fn attentions(graph: &Graph, cache: Value) -> Vec<Value> {
    let attends = |reader: &Value| {
        let node = &graph[*reader];
        matches!(node.op, Op::Attention(_))
            && node.operands[1..3].iter().any(|&x| uncast(graph, x) == cache)
    };
    readers(graph, cache).into_iter().filter(attends).collect()
}

/// Whether `cache` is the keys or the values, if it is the same to every attention.
pub fn side(graph: &Graph, cache: Value) -> Option<Side> {
    let of = |attention: Value| {
        let operands = &graph[attention].operands;
        match [1, 2].map(|at| uncast(graph, operands[at]) == cache) {
            [true, false] if operands.len() < 5 => Some(Side::Keys),
            [false, true] if operands.len() < 5 => Some(Side::Values),
            _ => None,
        }
    };
    attentions(graph, cache).into_iter().map(of).all_equal_value().ok().flatten()
}
