//! Recurrent layers. The inputs of all steps are projected at once, and the rest is a loop.

use graphc_frontend::emit::{
    along, cut, cut_evenly, extent_of, filled, gather, pick, reverse, shape_of, stack, swap_last,
    widen,
};
use graphc_frontend::formula::{Formula, compute, of};
use graphc_frontend::{Tracer, Trip};
use graphc_ir::{DType, Result, Value, ensure};
use itertools::Itertools;

use super::activation::activation;
use super::fused_quantization::dynamic_matmul;
use super::indexing::checked_lengths;
use super::linear_attention::linear_attention;
use crate::call::Call;
use crate::operator::{Operator, many};

macro_rules! attributes {
    ($own:literal) => {
        concat!(
            "activation_alpha activation_beta activations clip direction hidden_size layout ",
            $own
        )
    };
}

pub const OPERATORS: &[Operator] = &[
    many("RNN", 6, attributes!(""), |b, call| layer(b, call, Cell::Plain)),
    many("GRU", 6, attributes!("linear_before_reset"), |b, call| layer(b, call, Cell::Gru)),
    many("LSTM", 8, attributes!("input_forget"), |b, call| layer(b, call, Cell::Lstm)),
    many("DynamicQuantizeLSTM", 12, attributes!("input_forget"), |b, call| {
        layer(b, call, Cell::Lstm)
    })
    .microsoft(),
    many(
        "LinearAttention",
        6,
        "chunk_size kv_num_heads q_num_heads scale update_rule v_num_heads",
        linear_attention,
    ),
];

#[derive(Clone, Copy, PartialEq)]
enum Cell {
    Plain,
    Gru,
    Lstm,
}

/// An activation, with the parameters that the node's lists give it.
struct Activation<'a> {
    name: &'a str,
    alpha: Option<f32>,
    beta: Option<f32>,
}

impl Activation<'_> {
    fn of(&self, b: &mut Tracer, input: Formula) -> Result<Value> {
        let parameter = |name: &str, default| {
            Ok(if name == "alpha" { self.alpha } else { self.beta }.map_or(default, f64::from))
        };
        let formula = activation(self.name, compute(b, input)?, parameter)?;
        compute(b, formula)
    }
}

/// The activations of every direction in turn. Each takes only the parameters that it has.
fn activations<'a>(
    call: &Call<'a>,
    defaults: &[&'a str],
    directions: usize,
) -> Result<Vec<Activation<'a>>> {
    let names = match call.get::<&[String]>("activations")? {
        Some(names) => names.iter().map(String::as_str).collect(),
        None => defaults.repeat(directions),
    };
    ensure!(names.len() >= defaults.len() * directions, Invalid, "it names too few activations");
    let mut alphas = call.get_or::<&[f32]>("activation_alpha", &[])?.iter().copied();
    let mut betas = call.get_or::<&[f32]>("activation_beta", &[])?.iter().copied();
    let any_value = call.input(0)?;
    let with_parameters = |name| {
        let (mut alpha, mut beta) = (None, None);
        activation(name, any_value, |parameter, default| {
            match parameter {
                "alpha" => alpha = alphas.next(),
                _ => beta = betas.next(),
            }
            Ok(default)
        })?;
        Ok(Activation { name, alpha, beta })
    };
    names.into_iter().map(with_parameters).collect()
}

/// One direction's weights, as `[K, gates·hidden]`.
#[derive(Clone, Copy)]
struct GateWeights {
    matrix: Value,
    /// The scale and zero point of 8-bit weights.
    quantization: Option<[Value; 2]>,
}

impl GateWeights {
    /// Those for the input, and those for the recurrence.
    fn of(b: &mut Tracer, call: &Call, direction: usize) -> Result<[Self; 2]> {
        let mut read = |position: usize, scale_position: usize| {
            let own = pick(b, call.input(position)?, 0, direction)?;
            if b.dtype(own).is_float() {
                let own = widen(b, own)?;
                return Ok(Self { matrix: swap_last(b, own)?, quantization: None });
            }
            let mut parameter = |position| pick(b, call.input(position)?, 0, direction);
            let quantization = Some([parameter(scale_position)?, parameter(scale_position + 1)?]);
            Result::Ok(Self { matrix: own, quantization })
        };
        Ok([read(1, 8)?, read(2, 10)?])
    }

    fn applied_to(self, b: &mut Tracer, x: Value) -> Result<Value> {
        match self.quantization {
            Some([scale, zero]) => dynamic_matmul(b, [x, self.matrix, scale], Some(zero)),
            None => b.matmul(x, self.matrix),
        }
    }
}

/// One direction of a layer.
struct Direction<'a> {
    call: &'a Call<'a>,
    activations: &'a [Activation<'a>],
    /// A GRU that resets first has its last gate's apart.
    recurrence: Vec<GateWeights>,
    /// What a GRU that resets afterwards adds to its recurrence.
    recurrent_bias: Option<Value>,
    peepholes: Option<[Value; 3]>,
}

impl Direction<'_> {
    fn gate(&self, b: &mut Tracer, index: usize, input: Formula) -> Result<Value> {
        let input = match self.call.get::<f64>("clip")? {
            Some(bound) => input.clamp(-bound, bound),
            None => input,
        };
        self.activations[index].of(b, input)
    }

    /// The next state, from the projected input `[B, gates·hidden]`.
    fn step(
        &self,
        b: &mut Tracer,
        cell: Cell,
        input: Value,
        state: &[Value],
    ) -> Result<Vec<Value>> {
        let recurrent = self.recurrence[0].applied_to(b, state[0])?;
        match cell {
            Cell::Plain => Ok(vec![self.gate(b, 0, of(recurrent) + input)?]),
            Cell::Gru => Ok(vec![self.gru(b, [input, recurrent, state[0]])?]),
            Cell::Lstm => self.lstm(b, of(recurrent) + input, state[1]),
        }
    }

    fn gru(&self, b: &mut Tracer, [input, recurrent, hidden]: [Value; 3]) -> Result<Value> {
        let width = extent_of(b, hidden, 1)?;
        let widths = [&width * 2, width];
        let input = cut(b, input, 1, &widths)?;
        let recurrent = compute(b, of(recurrent).plus(self.recurrent_bias))?;
        let resets_first = self.recurrence.len() == 2;
        let recurrent = if resets_first { vec![recurrent] } else { cut(b, recurrent, 1, &widths)? };
        let gates = self.gate(b, 0, of(recurrent[0]) + input[0])?;
        let [update, reset] = cut_evenly(b, gates, 1)?;
        let remembered = if resets_first {
            let kept = compute(b, of(reset) * hidden)?;
            of(self.recurrence[1].applied_to(b, kept)?)
        } else {
            of(reset) * recurrent[1]
        };
        let candidate = self.gate(b, 1, remembered + input[1])?;
        compute(b, (of(1.0) - update) * candidate + of(update) * hidden)
    }

    fn lstm(&self, b: &mut Tracer, gates: Formula, memory: Value) -> Result<Vec<Value>> {
        let gates = compute(b, gates)?;
        let [input, output, forget, candidate] = cut_evenly(b, gates, 1)?;
        let peep = |gate: usize, memory: Value| self.peepholes.map(|all| of(all[gate]) * memory);
        let input = self.gate(b, 0, of(input).plus(peep(0, memory)))?;
        let forget = match self.call.flag("input_forget")? {
            true => of(1.0) - input,
            false => of(self.gate(b, 0, of(forget).plus(peep(2, memory)))?),
        };
        let candidate = self.gate(b, 1, of(candidate))?;
        let memory = compute(b, forget * memory + of(input) * candidate)?;
        let output = self.gate(b, 0, of(output).plus(peep(1, memory)))?;
        let shown = self.activations[2].of(b, of(memory))?;
        Ok(vec![compute(b, of(output) * shown)?, memory])
    }
}

/// One direction's part of an input that has the directions along `axis`, widened.
fn own_part(
    b: &mut Tracer,
    input: Option<Value>,
    axis: usize,
    direction: usize,
) -> Result<Option<Value>> {
    let Some(all) = input else { return Ok(None) };
    let part = pick(b, all, axis, direction)?;
    widen(b, part).map(Some)
}

/// One direction, and the projection `[steps, B, gates·hidden]` of `x` for it.
fn prepare<'a>(
    b: &mut Tracer,
    call: &'a Call,
    (cell, index): (Cell, usize),
    activations: &'a [Activation],
    x: Value,
) -> Result<(Direction<'a>, Value)> {
    let [weights, recurrence] = GateWeights::of(b, call, index)?;
    let resets_after = call.flag("linear_before_reset")?;
    let [hidden, _] = shape_of(b, recurrence.matrix)?;
    let matrices = match cell == Cell::Gru && !resets_after {
        true => cut(b, recurrence.matrix, 1, &[&hidden * 2, hidden])?,
        false => vec![recurrence.matrix],
    };
    let recurrence =
        matrices.into_iter().map(|matrix| GateWeights { matrix, ..recurrence }).collect();
    let (mut projection, mut recurrent_bias) = (of(weights.applied_to(b, x)?), None);
    if let Some(both) = own_part(b, call.optional(3), 0, index)? {
        let [first, second] = cut_evenly(b, both, 0)?;
        recurrent_bias = resets_after.then_some(second);
        projection = projection + of(first).plus((!resets_after).then_some(second));
    }
    let peepholes = own_part(b, call.optional(7), 0, index)?;
    let peepholes = peepholes.map(|all| cut_evenly(b, all, 0)).transpose()?;
    let direction = Direction { call, activations, recurrence, recurrent_bias, peepholes };
    Ok((direction, compute(b, projection)?))
}

fn layer(b: &mut Tracer, call: &Call, cell: Cell) -> Result<Vec<Value>> {
    let (defaults, states): (&[_], _) = match cell {
        Cell::Plain => (&["Tanh"], 1),
        Cell::Gru => (&["Sigmoid", "Tanh"], 1),
        Cell::Lstm => (&["Sigmoid", "Tanh", "Tanh"], 2),
    };
    let ways = [("forward", &[false][..]), ("reverse", &[true]), ("bidirectional", &[false, true])];
    let ways = call.choice("direction", &ways)?;
    let activations = activations(call, defaults, ways.len())?;
    // The axis of the steps in the input, and of the directions in a state.
    let major = usize::from(call.flag("layout")?);
    let x = widen(b, call.input(0)?)?;
    let x = b.move_axis(x, major, 0)?;
    let [steps, batch, _] = shape_of(b, x)?;
    let [_, recurrence] = GateWeights::of(b, call, 0)?;
    let (count, shape) =
        (b.extent(&steps, DType::I64)?, [batch, extent_of(b, recurrence.matrix, 0)?]);
    let zeros = filled(b, b.dtype(x), 0.0, &shape)?;
    let column = |lengths| {
        let lengths = checked_lengths(b, lengths, &steps)?;
        along(b, lengths, 0, 2)
    };
    let lengths = call.optional(4).map(column).transpose()?;

    let mut results = vec![Vec::new(); 1 + states];
    for (index, (&is_reversed, own)) in
        ways.iter().zip(activations.chunks(defaults.len())).enumerate()
    {
        let (direction, projection) = prepare(b, call, (cell, index), own, x)?;
        let initial = |position| {
            let given = own_part(b, call.optional(position), major, index)?;
            b.broadcast(given.unwrap_or(zeros), &shape)
        };
        let initial: Vec<_> = (5..5 + states).map(initial).try_collect()?;
        let mut state = b.run_loop(count, &initial, |b, trip, state| {
            let step = if is_reversed { compute(b, of(&steps - 1) - trip)? } else { trip };
            let input = gather(b, projection, 0, step)?;
            let mut carried = direction.step(b, cell, input, state)?;
            let mut shown = carried[0];
            if let Some(lengths) = lengths {
                let is_live = compute(b, of(lengths).above(of(step).cast(b.dtype(lengths))))?;
                shown = compute(b, of(is_live).select(shown, 0.0))?;
                for (new, &old) in carried.iter_mut().zip(state) {
                    *new = compute(b, of(is_live).select(*new, old))?;
                }
            }
            Ok(Trip { carried, collected: vec![shown], ..Trip::default() })
        })?;
        let shown = state.remove(states);
        let shown = if is_reversed { reverse(b, shown, 0)? } else { shown };
        if let Some(lengths) = lengths {
            // An empty sequence ends in zeros, not in its initial state.
            for last in &mut state {
                *last = compute(b, of(lengths).above(0.0).select(*last, 0.0))?;
            }
        }
        results[0].push(b.move_axis(shown, 0, major)?);
        results[1..].iter_mut().zip(state).for_each(|(list, last)| list.push(last));
    }
    let join = |(output, directions): (usize, &Vec<Value>)| {
        let joined = stack(b, directions, major + usize::from(output == 0))?;
        b.cast(joined, b.dtype(call.input(0)?))
    };
    results.iter().enumerate().map(join).collect()
}
