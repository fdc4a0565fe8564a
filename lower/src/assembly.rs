//! The nodes that fuse with nothing.

use graphc_ir::{Dim, Op, Reduction, Result, Span, Value};
use graphc_plan::machine::Routine;
use graphc_plan::{Axis, Call, Cost, Indexed, Place, View, Work};

use crate::Lowering;
use crate::placement::{has_adjacent_columns, parts};
use crate::roles::Patch;
use crate::step::Draft;

impl Lowering<'_, '_> {
    pub(crate) fn alone(&mut self, value: Value) -> Result<()> {
        if let Some(patch) = Patch::of(self.graph, value) {
            return self.product(&[patch.conv, value], patch.conv, Some(patch));
        }
        let first_step = self.plan.steps.len();
        match &self.graph[value].op {
            &Op::Attention(attributes) => return self.attention(value, attributes),
            Op::Concat { .. } => self.join(value).map(drop)?,
            Op::Pad(widths) => self.pad(value, widths)?,
            &Op::Scatter { combine } => self.scatter(value, combine)?,
            &Op::Sort { descending, count: Some(count), .. } if i32::try_from(count).is_ok() => {
                self.top(value, descending, count as i32)?;
            }
            Op::Iota(_) => {
                let view = self.destination(value, |_| true);
                self.count(value, Dim::ZERO, &view);
            }
            Op::Extents(dims) => {
                let view = self.destination(value, |_| true);
                for (index, dim) in dims.iter().enumerate() {
                    self.count(value, dim.clone(), &view.sliced_along(0, Span::new(index, 1)));
                }
            }
            _ => self.interpret(value)?,
        }
        // The value is complete after the last of its steps.
        if let Some(last) = self.plan.steps[first_step..].last_mut() {
            last.nodes.push(value);
            last.results.push((value, self.views[&value].clone()));
        }
        Ok(())
    }

    fn join(&mut self, value: Value) -> Result<View> {
        let whole = self.destination(value, |_| true);
        for (part, place) in parts(self.graph, value, &whole) {
            let view = self.view(part)?;
            self.copy(value, &view, &place)?;
        }
        Ok(whole)
    }

    fn pad(&mut self, value: Value, widths: &[(Dim, Dim)]) -> Result<()> {
        let operands = &self.graph[value].operands;
        let (fill, mut rest) = (self.view(operands[1])?, self.join(value)?);
        for (axis, (before, after)) in widths.iter().enumerate() {
            let inside = &self.graph.shape(operands[0])[axis];
            for span in [Span::new(0, before), Span::new(before + inside, after)] {
                let border = rest.sliced_along(axis, span);
                self.copy(value, &fill.broadcast(&border.shape()), &border)?;
            }
            rest = rest.sliced_along(axis, Span::new(before, inside));
        }
        Ok(())
    }

    fn scatter(&mut self, value: Value, combine: Option<Reduction>) -> Result<()> {
        let node = &self.graph[value];
        let (x, indices) = (self.view(node.operands[0])?, self.view(node.operands[1])?);
        let result = self.destination(value, View::is_dense);
        self.copy(value, &x, &result)?;
        let width: Dim = node.ty.shape[1..].iter().product();
        let flat = |view: &View| view.reshaped(&[view.axes[0].extent.clone(), width.clone()]);
        let updates = self.view_that(node.operands[2], |view| {
            flat(view).is_some_and(|rows| has_adjacent_columns(&rows))
        })?;
        let (Some(updates), Some(mut target)) = (flat(&updates), flat(&result)) else {
            unreachable!("dense views take any shape")
        };

        let mut draft = Draft::default();
        let reach = std::mem::replace(&mut target.axes[0], Axis::new(&updates.axes[0].extent, 0));
        let indexed = Indexed {
            operand: draft.write(&target),
            indices: draft
                .read(&indices.with_axes(vec![indices.axes[0].clone(), Axis::new(&width, 0)])),
        };
        draft.operands[indexed.operand].reach.push(reach);
        let (target, updates) =
            (Some(Place::Operand(indexed.operand)), Some(Place::Operand(draft.read(&updates))));
        let dtype = node.ty.dtype;
        let (routine, inputs) = match combine.and_then(Reduction::function) {
            Some(function) => {
                (Routine::Map { function, subject: dtype, result: dtype }, vec![target, updates])
            }
            None => (Routine::Copy { size: dtype.size() }, vec![updates]),
        };
        let call = Call::new(self.kernel(routine)?, inputs, vec![target]);
        self.push_rows(value, &[], draft, Call { indexed: Some(indexed), ..call }.into(), false);
        Ok(())
    }

    fn top(&mut self, value: Value, descending: bool, count: i32) -> Result<()> {
        let x = self.view_that(self.graph[value].operands[0], has_adjacent_columns)?;
        let (mut draft, positions) =
            (Draft::default(), self.destination(value, has_adjacent_columns));
        let call = Call {
            parameters: vec![count],
            ..Call::new(
                self.kernel(Routine::Top { descending, dtype: x.dtype })?,
                vec![Some(Place::Operand(draft.read(&x)))],
                vec![Some(Place::Operand(draft.write(&positions)))],
            )
        };
        self.arrange(&mut draft.operands, true);
        self.push_rows(value, &[], draft, call.into(), true);
        Ok(())
    }

    fn count(&mut self, owner: Value, first: Dim, vector: &View) {
        let mut draft = Draft::default();
        draft.write(vector);
        let cost = Cost { arithmetic: None, effort: &vector.axes[0].extent * Cost::PER_CYCLE };
        self.push(owner, &[], draft, Work::Count(first), cost);
    }

    fn interpret(&mut self, value: Value) -> Result<()> {
        let node = &self.graph[value];
        self.context.refuse(
            node,
            format!("a kernel for {}", node.op.name()),
            format!("there is none for {}, so the interpreter runs it", node.ty.dtype),
        );
        let mut draft = Draft::default();
        for &operand in &node.operands {
            draft.read(&self.view_that(operand, View::is_dense)?);
        }
        draft.write(&self.destination(value, View::is_dense));
        let types =
            node.operands.iter().chain([&value]).map(|&x| self.graph[x].ty.clone()).collect();
        self.push(value, &[], draft, Work::Interpret(node.op.clone(), types), Cost::default());
        Ok(())
    }
}
