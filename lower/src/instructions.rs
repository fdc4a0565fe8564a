//! Chooses the kernel calls for a group's nodes.

use graphc_heuristics::{Question, Topic};
use graphc_ir::{Dim, Norm, NormPart, Op, Reduction, Result, RowQuantization, Value, Window, bail};
use graphc_plan::machine::{NormStrategy, Routine, WindowKind};
use graphc_plan::{Axis, Indexed, Place, View};
use strum::VariantArray;

use crate::combine::{Selected, UNCLAMPED};
use crate::placement::has_adjacent_columns;
use crate::roles::is_widened_by_window;
use crate::step::Draft;
use crate::{Lowering, lookups};

/// An input of an instruction.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum Source {
    Absent,
    Value(Value),
    /// An operand that was bound in a way of its own.
    Place(Place),
}

/// A call whose values have no places yet.
pub(crate) struct Instruction {
    pub routine: Routine,
    pub inputs: Vec<Source>,
    pub outputs: Vec<Option<Value>>,
    pub parameters: Vec<i32>,
    pub indexed: Option<Indexed>,
}

impl Instruction {
    pub fn new(routine: Routine, inputs: &[Value], output: Value) -> Self {
        let inputs = inputs.iter().copied().map(Source::Value).collect();
        Self { routine, inputs, outputs: vec![Some(output)], parameters: Vec::new(), indexed: None }
    }

    pub fn values_read(&self) -> impl Iterator<Item = Value> {
        self.inputs
            .iter()
            .filter_map(|&input| if let Source::Value(x) = input { Some(x) } else { None })
    }
}

pub(crate) const fn bits(x: f32) -> i32 {
    x.to_bits().cast_signed()
}

/// The axes of a window's positions and of its taps, over `x [N, spatial.., C]`.
pub(crate) fn slide(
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
    pub(crate) fn select(
        &mut self,
        members: &[Value],
        domain: &[Dim],
        draft: &mut Draft,
    ) -> Result<Vec<Instruction>> {
        let mut selected = Selected { graph: self.graph, members, list: Vec::new() };
        let lookups = lookups::find(self.graph, members);
        for &value in members {
            if let Some(lookup) = lookups.iter().find(|lookup| lookup.maps.contains(&value)) {
                if value == lookup.result() {
                    selected.list.push(self.look_up(lookup, domain, draft)?);
                }
            } else if !selected.extend_earlier(value) {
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
        let question = Question::new(Topic::NormStrategy, features, &strategies);
        strategies[self.context.ask(&self.graph[norm], question)]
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
        let x = node.operands[0];
        let x = if is_widened_by_window(self.graph, x) { self.graph[x].operands[0] } else { x };
        let x = self.view_that(x, has_adjacent_columns)?;
        let routine = Routine::Window { kind, dtype: x.dtype };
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
            parameters: [&[count], &UNCLAMPED[..]].concat(),
            ..Instruction::new(routine, &[], value)
        })
    }
}

/// Which output of its kernel a row op is.
pub(crate) fn output_slot(op: &Op) -> usize {
    match op {
        Op::RowScale(_) => 1,
        Op::Norm(Norm { part: NormPart::Mean, .. }) => 2,
        Op::Norm(Norm { part: NormPart::InverseDeviation, .. }) => 3,
        _ => 0,
    }
}
