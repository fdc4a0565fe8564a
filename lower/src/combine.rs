//! Where one kernel does the work of several nodes, gives it all of them.

use graphc_ir::{DType, Function, Graph, Op, RowQuantization, Value};
use graphc_passes::matching::{applied, is_per_column, number, other_operand};
use graphc_plan::machine::{Routine, WindowKind};

use crate::instructions::{Instruction, Source, bits, output_slot};

/// The parameters of a clamp that changes nothing.
pub(crate) const UNCLAMPED: [i32; 2] = [bits(f32::NEG_INFINITY), bits(f32::INFINITY)];

fn f32_map(function: Function) -> Routine {
    Routine::Map { function, subject: DType::F32, result: DType::F32 }
}

/// A clamp's parameters once a `Max` or `Min` follows it, if the lower bound still comes first.
fn tightened([low, high]: [i32; 2], function: Function, bound: f32) -> Option<[i32; 2]> {
    match function {
        _ if bound.is_nan() || high != UNCLAMPED[1] => None,
        Function::Max if low == UNCLAMPED[0] => Some([bits(bound), high]),
        Function::Min => Some([low, bits(bound)]),
        _ => None,
    }
}

/// The instructions so far, for some of `members`.
pub(crate) struct Selected<'a> {
    pub graph: &'a Graph,
    pub members: &'a [Value],
    pub list: Vec<Instruction>,
}

impl Selected<'_> {
    /// The instruction whose main result is `value`, if only `user` reads that.
    fn feeding(&self, value: Value, user: Value) -> Option<usize> {
        let is_private = self.graph.sole_user(value) == Some(user)
            && self.graph.shape(value) == self.graph.shape(user);
        self.list.iter().position(|earlier| is_private && earlier.outputs[0] == Some(value))
    }

    /// Has an earlier instruction compute `value` too, if one can.
    pub fn extend_earlier(&mut self, value: Value) -> bool {
        let node = &self.graph[value];
        match node.op {
            Op::Map(function, DType::F32) => {
                node.operands.iter().any(|&x| self.add_stage(x, function, value).is_some())
            }
            Op::Norm(_) | Op::RowScale(_) | Op::QuantizeRows(..) => {
                self.add_output(value).is_some()
            }
            _ => false,
        }
    }

    /// Folds a norm's weight or bias, a depthwise conv's bias, or a clamp into the call before it.
    fn add_stage(&mut self, x: Value, function: Function, user: Value) -> Option<()> {
        use Function::{Add, Max, Mul, MulAdd};
        let (graph, at) = (self.graph, self.feeding(x, user)?);
        let other = other_operand(graph, user, x).filter(|other| !self.members.contains(other))?;
        let is_vector =
            is_per_column(graph.shape(other)) && graph.shape(other).last() == graph.shape(x).last();
        let clamp = |so_far| tightened(so_far, function, number(graph, other)? as f32);
        let Instruction { routine, inputs, parameters, outputs, .. } = &mut self.list[at];
        let is_absent = |slots: &[Source]| slots.iter().all(|&slot| slot == Source::Absent);
        match (*routine, function) {
            (Routine::Norm { .. }, Mul) if is_vector && is_absent(&inputs[2..]) => {
                inputs[2] = Source::Value(other)
            }
            (Routine::Norm { .. }, Add) if is_vector && is_absent(&inputs[3..]) => {
                inputs[3] = Source::Value(other)
            }
            (Routine::Window { kind: WindowKind::Weighted, .. }, Add)
                if is_vector && is_absent(&inputs[3..]) && parameters.ends_with(&UNCLAMPED) =>
            {
                inputs[3] = Source::Value(other);
            }
            (Routine::Window { kind: WindowKind::Weighted, .. } | Routine::Clamped { .. }, _) => {
                let bounds = parameters.last_chunk_mut()?;
                *bounds = clamp(*bounds)?;
            }
            (
                Routine::Map {
                    function: function @ (Add | MulAdd | Max), subject: DType::F32, ..
                },
                _,
            ) => {
                (*parameters, *routine) =
                    (clamp(UNCLAMPED)?.to_vec(), Routine::Clamped { function });
            }
            _ => return None,
        }
        outputs[0] = Some(user);
        Some(())
    }

    /// Has the call that computes another part of the same norm or quantisation compute this one.
    fn add_output(&mut self, value: Value) -> Option<()> {
        let node = &self.graph[value];
        let is_sibling = |&other: &Value| {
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
        let slot = output_slot(&node.op);
        let has_room = |earlier: &&mut Instruction| {
            earlier.outputs.get(slot) == Some(&None)
                && earlier.outputs.iter().flatten().any(is_sibling)
        };
        let earlier = self.list.iter_mut().find(has_room)?;
        earlier.outputs[slot] = Some(value);
        if let Op::QuantizeRows(RowQuantization { low, high, shift, nan, .. }, _) = node.op {
            earlier.parameters[2..].copy_from_slice(&[low, high, shift, nan]);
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
                instruction.inputs =
                    [self.list.remove(at).inputs, vec![Source::Value(other)]].concat();
                instruction.routine = f32_map(both);
            }
        }
        if let Routine::Norm { .. } = instruction.routine
            && let Some(at) = self.residual_add(operands[0])
        {
            instruction.inputs[..2].copy_from_slice(&self.list.remove(at).inputs);
            instruction.outputs[1] = Some(operands[0]);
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
        let mut parameters = Vec::new();
        for [_, scale, zero] in [first, second, quantize] {
            let zero = number(graph, zero).filter(|_| graph[zero].ty.dtype == dtype)?;
            parameters.extend([bits(number(graph, scale)? as f32), zero as i32]);
        }
        let is_own_call = |(x, user)| self.feeding(x, user).is_some();
        if dtype.size() != 1
            || ![(left, sum), (right, sum), (sum, value)].into_iter().all(is_own_call)
        {
            return None;
        }
        self.list.retain(|call| ![left, right, sum].map(Some).contains(&call.outputs[0]));
        let routine = Routine::AddQuantized { dtype };
        Some(Instruction { parameters, ..Instruction::new(routine, &[first[0], second[0]], value) })
    }

    /// The instruction that adds two whole blocks to give `sum`, if nothing has read that yet.
    fn residual_add(&self, sum: Value) -> Option<usize> {
        let at = self
            .list
            .iter()
            .position(|add| add.routine == f32_map(Function::Add) && add.outputs[0] == Some(sum))?;
        let are_whole = self.list[at]
            .values_read()
            .all(|x| self.graph.shape(x).last() == self.graph.shape(sum).last());
        let is_read = self.list[at..].iter().flat_map(Instruction::values_read).any(|x| x == sum);
        (are_whole && !is_read).then_some(at)
    }
}
