//! `unroll` and `hoist`: moving the nodes of a loop's body into the graph around it.

use std::collections::HashMap;

use graphc_heuristics::tuning::loops::MOST_UNROLLED_NODES;
use graphc_heuristics::{Question, Topic};
use graphc_ir::{Builder, Control, DType, Dim, Flow, Graph, Node, Op, Replacements, Result, Value};

use crate::Context;
use crate::matching::small_constant;

/// `unroll`: replaces a loop of few trips with copies of its body.
pub(crate) fn unroll(graph: &Graph, context: &mut Context) -> Result<Graph> {
    if graph.controls().next().is_none() {
        return Ok(graph.clone());
    }
    let mut unrolled = HashMap::<Value, Vec<Value>>::new();
    graph.rebuild(|b, value, replaced| {
        let node = &graph[value];
        if let Op::Result(position, ty) = &node.op
            && let Some(results) = unrolled.get(&node.operands[0])
        {
            return b.reshape(results[*position], &ty.shape);
        }
        let Some((control, carried, trips)) = counted_loop(graph, value) else {
            return b.copy(graph, value, replaced);
        };
        let body = &control.bodies[0];
        let nodes = (body.computed_values().count() - body.inputs().len().min(1)) as i64;
        let question =
            Question::new(Topic::Unroll, [("trips", trips), ("nodes", nodes)], ["keep", "unroll"]);
        let fits = trips.saturating_mul(nodes.max(1)) <= MOST_UNROLLED_NODES
            && trips as usize <= graph.limits().unrolling;
        if !fits || context.ask(&node.label, question) == 0 {
            return b.copy(graph, value, replaced);
        }

        let (mut inputs, outputs) = (replaced.of(&node.operands), ports(body.outputs()));
        let mut collected = vec![Vec::new(); outputs.len() - carried];
        for trip in 0..trips {
            inputs[0] = b.extent(&trip.into(), DType::I64)?;
            let results = inline(b, control, &inputs, &outputs)?;
            inputs[1..=carried].copy_from_slice(&results[..carried]);
            for (list, &row) in collected.iter_mut().zip(&results[carried..]) {
                list.push(b.with_rank(row, b.rank(row) + 1)?);
            }
        }
        let stacked = collected.iter().map(|rows| b.concat(rows, 0));
        let results = inputs[1..=carried].iter().copied().map(Ok).chain(stacked);
        unrolled.insert(value, results.collect::<Result<_>>()?);
        b.extent(&trips.into(), DType::I64)
    })
}

/// A loop that makes a known number of trips, at least one and all of the same shapes, with the
/// number of its carried values and of those trips.
fn counted_loop(graph: &Graph, value: Value) -> Option<(&Control, usize, i64)> {
    let control = graph.control(value)?;
    let Flow::Loop { carried, is_while: false } = control.flow else { return None };
    let trips = small_constant(graph, graph[value].operands[0])?.to_integers().ok()?[0];
    let extents = control.bodies[0].extents();
    let is_steady = control.binds.is_empty()
        && extents.symbols().keys().all(|symbol| control.sizes.contains_key(symbol))
        && control.results[carried..].iter().all(|ty| ty.shape[0] == trips);
    (trips > 0 && is_steady && guards_hold(graph, control)).then_some((control, carried, trips))
}

/// Whether the body's guards on the sizes that it is given hold at the hints of `graph`.
fn guards_hold(graph: &Graph, control: &Control) -> bool {
    control.outer_guards().all(|guard| guard.holds(graph.extents().symbols()))
}

fn ports(ports: &[(String, Value)]) -> Vec<Value> {
    ports.iter().map(|&(_, value)| value).collect()
}

/// Builds the `wanted` values of a loop's body outside it, on these `inputs`.
fn inline(
    b: &mut Builder,
    control: &Control,
    inputs: &[Value],
    wanted: &[Value],
) -> Result<Vec<Value>> {
    let body = &control.bodies[0];
    control.outer_guards().for_each(|guard| _ = b.extents().assume(guard));
    let mut replaced = Replacements::new(body);
    for value in body.ancestors(wanted.iter().copied(), |_| false) {
        let node = &body[value];
        let new = match node.op.map_dims(|dim| dim.substitute(&control.sizes)) {
            Op::Input(position, ty) => b.reshape(inputs[position], &ty.shape)?,
            op => b.add(op, &replaced.of(&node.operands))?,
        };
        replaced.set(value, new);
    }
    Ok(replaced.of(wanted))
}

/// `hoist`: computes before a loop what is the same in all its trips.
pub(crate) fn hoist(graph: &Graph, _: &mut Context) -> Result<Graph> {
    if graph.controls().next().is_none() {
        return Ok(graph.clone());
    }
    graph.rebuild(|b, value, replaced| {
        let control = graph.control(value).filter(|control| guards_hold(graph, control));
        let hoisted = control.map(invariants).unwrap_or_default();
        let Some(control) = control.filter(|_| !hoisted.is_empty()) else {
            return b.copy(graph, value, replaced);
        };
        let mut operands = replaced.of(&graph[value].operands);
        operands.extend(inline(b, control, &operands, &hoisted)?);
        let control = control.map_bodies(|body| {
            let as_input =
                |inner: &mut Builder, value: Value, replaced: &Replacements| match hoisted
                    .contains(&value)
                {
                    true => inner.input(
                        &format!("hoisted {}", inner.graph().inputs().len()),
                        body[value].ty.clone(),
                    ),
                    false => inner.copy(body, value, replaced),
                };
            body.rebuild(as_input).map(Into::into)
        })?;
        b.add(Op::Control(Box::new(control)), &operands)
    })
}

/// The last values of a loop's body that no trip changes, and that take work. None of them can
/// fail, since the loop may make no trip.
fn invariants(control: &Control) -> Vec<Value> {
    let (Flow::Loop { carried, .. }, body) = (control.flow, &control.bodies[0]) else {
        return Vec::new();
    };
    let is_given = |dim: &Dim| !dim.mentions(&|symbol| !control.sizes.contains_key(symbol));
    let (mut is_invariant, mut takes_work) = (vec![false; body.len()], vec![false; body.len()]);
    for value in body.live_values() {
        let node @ Node { op, operands, is_constant, .. } = &body[value];
        let has_given_dims = node.dims().iter().all(is_given);
        let may_move = match op {
            Op::Input(position, _) => *position > carried,
            op => !op.may_fail(),
        };
        is_invariant[value.index()] =
            may_move && has_given_dims && operands.iter().all(|x| is_invariant[x.index()]);
        // A view is free in the body, and would be copied to get there.
        takes_work[value.index()] = !is_constant && !op.is_view() && !matches!(op, Op::Input(..));
    }
    let mut is_needed = vec![false; body.len()];
    for value in body.live_values().into_iter().rev() {
        let stays = |user: Value| {
            !is_invariant[user.index()] || (is_needed[user.index()] && !takes_work[user.index()])
        };
        is_needed[value.index()] = body.is_output(value) || body.users(value).any(stays);
    }
    let is_hoisted =
        |x: &Value| [&is_invariant, &takes_work, &is_needed].iter().all(|all| all[x.index()]);
    body.values().filter(is_hoisted).collect()
}
