//! Chooses the kernel calls for a group's nodes. Where one kernel does several, it gets them.

use graphc_heuristics::{Question, Topic};
use graphc_ir::machine::{NormStrategy, Routine, WindowKind};
use graphc_ir::plan::{Axis, Indexed, Place, View};
use graphc_ir::{
    DType, Dim, Function, Graph, Norm, NormPart, Op, Reduction, Result, RowQuantization, Value,
    Window, bail,
};
use strum::VariantArray;

use super::Lowering;
use super::placement::has_adjacent_columns;
use super::step::Draft;

/// An input of an instruction.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum Source {
    Absent,
    Value(Value),
    /// An operand that was bound in a way of its own.
    Place(Place),
}

/// A call whose values have no places yet.
pub(super) struct Instruction {
    pub routine: Routine,
    pub inputs: Vec<Source>,
    pub outputs: Vec<Option<Value>>,
    pub parameters: Vec<i32>,
    pub indexed: Option<Indexed>,
}

impl Instruction {
    fn new(routine: Routine, inputs: &[Value], output: Value) -> Self {
        let inputs = inputs.iter().copied().map(Source::Value).collect();
        Self { routine, inputs, outputs: vec![Some(output)], parameters: Vec::new(), indexed: None }
    }

    pub fn values_read(&self) -> impl Iterator<Item = Value> {
        self.inputs
            .iter()
            .filter_map(|&input| if let Source::Value(x) = input { Some(x) } else { None })
    }
}

fn bits(x: f32) -> i32 {
    x.to_bits().cast_signed()
}

fn f32_map(function: Function) -> Routine {
    Routine::Map { function, subject: DType::F32, result: DType::F32 }
}

/// The f32 of a constant that has one element.
pub(super) fn scalar(graph: &Graph, value: Value) -> Option<f32> {
    match &graph[value].op {
        Op::Constant(constant) if graph[value].ty.elements() == 1 => {
            Some(constant.load().ok()?.to_floats().ok()?[0] as f32)
        }
        _ => None,
    }
}

/// Whether `value` is the same in every row.
pub(super) fn is_per_column(graph: &Graph, value: Value) -> bool {
    graph.shape(value).iter().rev().skip(1).all(|extent| *extent == 1)
}

/// Of the two operands of `user`, the one that is not `value`.
pub(super) fn other_operand(graph: &Graph, user: Value, value: Value) -> Option<Value> {
    match graph[user].operands[..] {
        [a, b] if a != b && (a == value || b == value) => Some(if a == value { b } else { a }),
        _ => None,
    }
}

/// The axes of a window's positions and of its taps, over `x [N, spatial.., C]`.
pub(super) fn slide(
    x: &View,
    kernel: &[Dim],
    window: &Window,
    result: &[Dim],
) -> (View, Vec<Axis>) {
    let (mut positions, mut taps) = (x.clone(), Vec::new());
    for (axis, extent) in kernel.iter().enumerate() {
        let stride = &x.axes[axis + 1].stride;
        positions.axes[axis + 1] = Axis::new(&result[axis + 1], stride * window.strides[axis]);
        taps.push(Axis::new(extent, stride * window.dilations[axis]));
    }
    (positions, taps)
}

impl Lowering<'_, '_> {
    /// The instructions that compute `members`, in order.
    pub(super) fn select(
        &mut self,
        members: &[Value],
        draft: &mut Draft,
    ) -> Result<Vec<Instruction>> {
        let mut selected = Selected { graph: self.graph, members, list: Vec::new() };
        for &value in members {
            if !selected.extend_earlier(value) {
                let instruction = self.instruction(value, draft)?;
                selected.push(instruction, value);
            }
        }
        Ok(selected.list)
    }

    fn instruction(&mut self, value: Value, draft: &mut Draft) -> Result<Instruction> {
        let node = &self.graph[value];
        let dtype = self.graph[node.operands[0]].ty.dtype;
        let plain = |routine| Instruction::new(routine, &node.operands, value);
        Ok(match node.op {
            Op::Map(function, result) => {
                let subject = self.graph[node.operands[node.operands.len() - 1]].ty.dtype;
                plain(Routine::Map { function, subject, result })
            }
            Op::Reduce { reduction, .. } => plain(Routine::Reduce { reduction, dtype }),
            Op::Scan { reduction, .. } => plain(Routine::Scan { reduction, dtype }),
            Op::Sort { descending, .. } => plain(Routine::Sort { descending, dtype }),
            Op::Softmax => plain(Routine::Softmax),
            Op::Rotary => plain(Routine::Rotary),
            Op::Norm(Norm { centered, epsilon, .. }) => {
                let mut norm = plain(Routine::Norm {
                    centered,
                    strategy: self.norm_strategy(value, centered),
                });
                norm.inputs.resize(4, Source::Absent);
                (norm.outputs, norm.parameters) = (vec![None; 4], vec![bits(epsilon.0)]);
                norm.outputs[output_slot(&node.op)] = Some(value);
                norm
            }
            Op::RowScale(quantization) | Op::QuantizeRows(quantization, _) => {
                let RowQuantization { levels, least_peak, low, high, shift, nan } = quantization;
                let mut outputs = vec![None; 2];
                outputs[output_slot(&node.op)] = Some(value);
                let parameters = vec![bits(levels.0), bits(least_peak.0), low, high, shift, nan];
                Instruction { outputs, parameters, ..plain(Routine::QuantizeRows) }
            }
            Op::Gather { axis } => self.gather(value, axis, draft)?,
            Op::Pool { reduction, ref kernel, ref window } => {
                let kind =
                    if reduction == Reduction::Max { WindowKind::Max } else { WindowKind::Sum };
                let kernel: Vec<_> = kernel.iter().copied().map(Dim::from).collect();
                self.window(value, kind, &kernel, window, draft)?
            }
            Op::Conv { ref window, .. } => {
                let shape = self.graph.shape(node.operands[1]);
                self.window(value, WindowKind::Weighted, &shape[1..shape.len() - 1], window, draft)?
            }
            ref op => bail!(Internal, "{} is no block op", op.name()),
        })
    }

    fn norm_strategy(&mut self, norm: Value, centered: bool) -> NormStrategy {
        let target = &self.context.settings.target;
        let kernel = |strategy| target.find(Routine::Norm { centered, strategy });
        let strategies: Vec<_> =
            NormStrategy::VARIANTS.iter().copied().filter(|&s| kernel(s).is_some()).collect();
        let shape = self.graph.shape(self.graph[norm].operands[0]);
        let (width, rows) = shape.split_last().expect("a norm has an axis");
        let features = [
            ("width", self.plan.extents.typical(width)),
            ("rows", self.plan.extents.typical(&rows.iter().product())),
            ("centered", centered.into()),
            ("lanes", target.isa.lanes() as i64),
            ("l1", target.caches.l1 as i64),
        ];
        strategies[self
            .context
            .ask(&self.graph[norm], Question::new(Topic::NormStrategy, features, &strategies))]
    }

    fn gather(&mut self, value: Value, axis: usize, draft: &mut Draft) -> Result<Instruction> {
        let node = &self.graph[value];
        let (mut table, mut indices) = (self.view(node.operands[0])?, self.view(node.operands[1])?);
        let repeated =
            |axes: &[Axis]| axes.iter().map(|axis| Axis::new(&axis.extent, 0)).collect::<Vec<_>>();
        let (before, after) = (repeated(&table.axes[..axis]), repeated(&table.axes[axis + 1..]));
        let reach = table.axes.splice(axis..=axis, repeated(&indices.axes)).collect();
        indices.axes = [before, indices.axes, after].concat();

        let indexed =
            Indexed { operand: draft.read_reaching(&table, reach), indices: draft.read(&indices) };
        Ok(Instruction {
            inputs: vec![Source::Place(Place::Operand(indexed.operand))],
            indexed: Some(indexed),
            ..Instruction::new(Routine::Copy { size: table.dtype.size() }, &[], value)
        })
    }

    fn window(
        &mut self,
        value: Value,
        kind: WindowKind,
        kernel: &[Dim],
        window: &Window,
        draft: &mut Draft,
    ) -> Result<Instruction> {
        let node = &self.graph[value];
        let x = self.view_that(node.operands[0], has_adjacent_columns)?;
        let (positions, taps) = slide(&x, kernel, window, &node.ty.shape);
        let x = draft.read_reaching(&positions, taps);
        let count = draft.operands[x].taps();
        let mut inputs = vec![
            Source::Place(Place::Operand(x)),
            Source::Place(Place::Taps(x)),
            Source::Absent,
            Source::Absent,
        ];
        if kind == WindowKind::Weighted {
            let mut table = self.taps_by_channels(node.operands[1])?;
            let reach = vec![table.axes.remove(0)];
            inputs[2] = Source::Place(Place::Table(
                draft.read_reaching(&table.broadcast(&node.ty.shape), reach),
            ));
        }
        let Some(count) = count.as_constant().and_then(|count| i32::try_from(count).ok()) else {
            bail!(Limit, "a window of {count} taps is too large")
        };
        Ok(Instruction {
            inputs,
            parameters: vec![count, bits(f32::NEG_INFINITY), bits(f32::INFINITY)],
            ..Instruction::new(Routine::Window { kind, dtype: node.ty.dtype }, &[], value)
        })
    }
}

/// Which output of its kernel a row op is.
fn output_slot(op: &Op) -> usize {
    match op {
        Op::RowScale(_) => 1,
        Op::Norm(Norm { part: NormPart::Mean, .. }) => 2,
        Op::Norm(Norm { part: NormPart::InverseDeviation, .. }) => 3,
        _ => 0,
    }
}

struct Selected<'a> {
    graph: &'a Graph,
    members: &'a [Value],
    list: Vec<Instruction>,
}

impl Selected<'_> {
    /// The instruction whose main result is `value`, if only `user` reads that.
    fn feeding(&self, value: Value, user: Value) -> Option<usize> {
        let is_private = self.graph.sole_user(value) == Some(user)
            && self.graph.shape(value) == self.graph.shape(user);
        self.list.iter().position(|earlier| is_private && earlier.outputs[0] == Some(value))
    }

    /// Has an earlier instruction compute `value` too, if one can.
    fn extend_earlier(&mut self, value: Value) -> bool {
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

    /// Folds the weight or bias of a norm, or the bias or clamp of a depthwise conv, into it.
    fn add_stage(&mut self, x: Value, function: Function, user: Value) -> Option<()> {
        let (graph, at) = (self.graph, self.feeding(x, user)?);
        let other = other_operand(graph, user, x).filter(|other| !self.members.contains(other))?;
        let is_vector =
            is_per_column(graph, other) && graph.shape(other).last() == graph.shape(x).last();
        let bound = scalar(graph, other).filter(|bound| !bound.is_nan()).map(bits);
        let Instruction { routine, inputs, parameters, outputs, .. } = &mut self.list[at];
        let is_absent = |slots: &[Source]| slots.iter().all(|&slot| slot == Source::Absent);
        let is_depthwise = matches!(routine, Routine::Window { kind: WindowKind::Weighted, .. });
        let is_unclamped = |from: usize| {
            parameters[from..] == [0, bits(f32::NEG_INFINITY), bits(f32::INFINITY)][from..]
        };
        match (*routine, function) {
            (Routine::Norm { .. }, Function::Mul) if is_vector && is_absent(&inputs[2..]) => {
                inputs[2] = Source::Value(other)
            }
            (Routine::Norm { .. }, Function::Add) if is_vector && is_absent(&inputs[3..]) => {
                inputs[3] = Source::Value(other)
            }
            (_, Function::Add)
                if is_depthwise && is_vector && is_absent(&inputs[3..]) && is_unclamped(1) =>
            {
                inputs[3] = Source::Value(other);
            }
            (_, Function::Max) if is_depthwise && is_unclamped(1) => parameters[1] = bound?,
            (_, Function::Min) if is_depthwise && is_unclamped(2) => {
                let low = f32::from_bits(parameters[1].cast_unsigned());
                parameters[2] = bound.filter(|_| scalar(graph, other) >= Some(low))?;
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
    fn push(&mut self, mut instruction: Instruction, value: Value) {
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
        self.list.push(instruction);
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
