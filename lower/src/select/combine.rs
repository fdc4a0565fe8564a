//! Peepholes: where one kernel does the work of several nodes, gives it all of them.

use graphc_ir::{DType, Function, Graph, Op, Value};
use graphc_passes::matching::{applied, is_per_column, number, other_operand};
use graphc_plan::machine::Argument::{self, Bias, Residual, Sum, Weight, X, Y};
use graphc_plan::machine::{Clamp, Routine, Scalars, WindowKind};

use super::instructions::{Instruction, result_argument};

fn f32_map(function: Function) -> Routine {
    Routine::Map { function, subject: DType::F32, result: DType::F32 }
}

/// A clamp once a `Max` or `Min` follows it, if the lower bound still comes first.
fn tightened(clamp: Clamp, function: Function, bound: f32) -> Option<Clamp> {
    let open = Clamp::default();
    match function {
        _ if bound.is_nan() || clamp.high != open.high => None,
        Function::Max if clamp.low == open.low => Some(Clamp { low: bound.into(), ..clamp }),
        Function::Min => Some(Clamp { high: bound.into(), ..clamp }),
        _ => None,
    }
}

/// The instructions so far, for some of `members`.
pub(super) struct Combiner<'a> {
    pub graph: &'a Graph,
    pub members: &'a [Value],
    pub list: Vec<Instruction>,
}

impl Combiner<'_> {
    /// The instruction whose main result is `value`, if only `user` reads that.
    fn feeding(&self, value: Value, user: Value) -> Option<usize> {
        let is_private = self.graph.sole_user(value) == Some(user)
            && self.graph.shape(value) == self.graph.shape(user);
        self.list.iter().position(|earlier| is_private && earlier.result() == Some(value))
    }

    /// Has an earlier instruction compute `value` too, if one can.
    pub fn extend_earlier(&mut self, value: Value) -> bool {
        let node = &self.graph[value];
        match node.op {
            Op::Map(function, DType::F32) => {
                node.operands.iter().any(|&x| self.add_epilogue(x, function, value).is_some())
            }
            Op::Norm(_) | Op::RowScale(_) | Op::QuantizeRows(..) => {
                self.add_output(value).is_some()
            }
            _ => false,
        }
    }

    /// Folds a norm's weight or bias, a depthwise conv's bias, or a clamp into the call before it.
    fn add_epilogue(&mut self, x: Value, function: Function, user: Value) -> Option<()> {
        use Function::{Add, Max, Mul, MulAdd};
        let (graph, at) = (self.graph, self.feeding(x, user)?);
        let other = other_operand(graph, user, x).filter(|other| !self.members.contains(other))?;
        let is_vector =
            is_per_column(graph.shape(other)) && graph.shape(other).last() == graph.shape(x).last();
        let tighten = |so_far| tightened(so_far, function, number(graph, other)? as f32);
        let Instruction { routine, values, scalars, .. } = &mut self.list[at];
        let takes_bias = is_vector && !values.contains_key(&Bias);
        match (*routine, &mut *scalars, function) {
            (Routine::Norm { .. }, _, Mul) if takes_bias && !values.contains_key(&Weight) => {
                values.insert(Weight, other);
            }
            (Routine::Norm { .. }, _, Add) if takes_bias => _ = values.insert(Bias, other),
            (
                Routine::Window { kind: WindowKind::Weighted, .. },
                Scalars::Window { clamp, .. },
                Add,
            ) if takes_bias && *clamp == Clamp::default() => {
                values.insert(Bias, other);
            }
            (
                Routine::Window { kind: WindowKind::Weighted, .. },
                Scalars::Window { clamp, .. },
                _,
            )
            | (Routine::Clamped { .. }, Scalars::Clamp(clamp), _) => *clamp = tighten(*clamp)?,
            (
                Routine::Map { function: own @ (Add | MulAdd | Max), subject: DType::F32, .. },
                ..,
            ) => {
                *scalars = Scalars::Clamp(tighten(Clamp::default())?);
                *routine = Routine::Clamped { function: own };
            }
            _ => return None,
        }
        values.insert(Y, user);
        Some(())
    }

    /// Has the call that computes another part of the same norm or quantisation compute this one.
    fn add_output(&mut self, value: Value) -> Option<()> {
        let node = &self.graph[value];
        let is_sibling = |(_, &other): (&Argument, &Value)| {
            self.graph[other].operands == node.operands
                && match (&self.graph[other].op, &node.op) {
                    (Op::Norm(a), Op::Norm(b)) => {
                        (a.centered, a.epsilon) == (b.centered, b.epsilon)
                    }
                    (Op::QuantizeRows(a, _), Op::RowScale(b))
                    | (Op::RowScale(b), Op::QuantizeRows(a, _)) => {
                        (a.levels, a.least_peak) == (b.levels, b.least_peak)
                    }
                    _ => false,
                }
        };
        let argument = result_argument(&node.op);
        let lacks_it = |earlier: &&mut Instruction| {
            !earlier.values.contains_key(&argument) && earlier.values.range(Y..).any(is_sibling)
        };
        let earlier = self.list.iter_mut().find(lacks_it)?;
        earlier.values.insert(argument, value);
        if let Op::QuantizeRows(quantization, _) = node.op {
            earlier.scalars = Scalars::RowQuantization(quantization);
        }
        Some(())
    }

    /// Appends an instruction, which takes over an earlier one if its kernel can do both.
    pub fn push(&mut self, mut instruction: Instruction, value: Value) {
        let operands = &self.graph[value].operands;
        let pairs = [
            (Function::Mul, Function::Add, Function::MulAdd),
            (Function::Silu, Function::Mul, Function::SiluMul),
        ];
        for (&x, (first, second, both)) in itertools::iproduct!(operands, pairs) {
            if instruction.routine == f32_map(second)
                && let Some(other) = other_operand(self.graph, value, x)
                && let Some(at) =
                    self.feeding(x, value).filter(|&at| self.list[at].routine == f32_map(first))
            {
                let all: Vec<_> = self.list.remove(at).values_read().chain([other]).collect();
                instruction = Instruction::new(f32_map(both), &all, value);
            }
        }
        if let Routine::Norm { .. } = instruction.routine
            && let Some(at) = self.residual_add(operands[0])
        {
            let terms = self.list.remove(at).values;
            let residual = terms[&Argument::Second];
            instruction.values.extend([(X, terms[&X]), (Residual, residual), (Sum, operands[0])]);
        }
        let instruction = self.take_quantized_sum(value).unwrap_or(instruction);
        self.list.push(instruction);
    }

    /// If `value` quantises the sum of two dequantised blocks, one call in place of all four.
    fn take_quantized_sum(&mut self, value: Value) -> Option<Instruction> {
        let (graph, dtype) = (self.graph, self.graph[value].ty.dtype);
        let quantize @ [sum, _, _] = applied(graph, value, Function::Quantize)?;
        let [left, right] = applied(graph, sum, Function::Add).filter(|[a, b]| a != b)?;
        let [first, second] = [left, right].map(|x| applied(graph, x, Function::Dequantize));
        let (first, second) = (first?, second?);
        let quantization = |[_, scale, zero]: [Value; 3]| {
            let zero = number(graph, zero).filter(|_| graph[zero].ty.dtype == dtype)?;
            Some(((number(graph, scale)? as f32).into(), zero as i32))
        };
        let all = [quantization(first)?, quantization(second)?, quantization(quantize)?];
        let is_own_call = |(x, user)| self.feeding(x, user).is_some();
        if dtype.size() != 1
            || ![(left, sum), (right, sum), (sum, value)].into_iter().all(is_own_call)
        {
            return None;
        }
        self.list.retain(|call| ![left, right, sum].map(Some).contains(&call.result()));
        let sum = Instruction::new(Routine::AddQuantized { dtype }, &[first[0], second[0]], value);
        Some(Instruction { scalars: Scalars::Quantizations(all), ..sum })
    }

    /// The instruction that adds two whole blocks to give `sum`, if nothing has read that yet.
    fn residual_add(&self, sum: Value) -> Option<usize> {
        let gives_it =
            |add: &Instruction| add.routine == f32_map(Function::Add) && add.result() == Some(sum);
        let at = self.list.iter().position(gives_it)?;
        let are_whole = self.list[at]
            .values_read()
            .all(|x| self.graph.shape(x).last() == self.graph.shape(sum).last());
        let is_read = self.list[at..].iter().flat_map(Instruction::values_read).any(|x| x == sum);
        (are_whole && !is_read).then_some(at)
    }
}
