//! Error bounds through loops and branches, and the steps of their bodies.

use std::collections::HashSet;

use graphc_ir::interpret::{Datum, run_control};
use graphc_ir::{Control, Flow, Op, Result, Sizes, Tensor, Value};
use graphc_runtime::{Executable, Snapshot};

use crate::estimate::{ANYTHING, Estimate};
use crate::trace::Trace;
use crate::{Report, judge_step};

impl Datum for Estimate {
    fn tensor(&self) -> &Tensor {
        &self.value
    }

    fn stack(parts: &[Self]) -> Result<Self> {
        let values = Vec::from_iter(parts.iter().map(|part| part.value.clone()));
        let bounds = || parts.iter().map(Self::bound_tensor).collect::<Result<Vec<_>>>();
        let is_exact = parts.iter().all(|part| part.bound.is_none());
        let bound = (!is_exact).then(|| Tensor::stack(&bounds()?)).transpose()?;
        Ok(Self { value: Tensor::stack(&values)?, bound })
    }
}

fn anything(value: Tensor) -> Result<Estimate> {
    Estimate::new(value.clone(), vec![ANYTHING; value.elements()])
}

/// The value of `control`, followed by its results. The symbols that it defines are added to
/// `sizes`, unless they are there. Where rounding may take another path, nothing is known.
pub(crate) fn estimate(
    control: &Control,
    operands: &[&Estimate],
    sizes: &mut Sizes,
    rounded_literals: &HashSet<Op>,
) -> Result<Vec<Estimate>> {
    let (mut found, mut may_diverge) = (sizes.clone(), operands[0].is_doubtful());
    let (value, results) =
        run_control(control, operands, &mut found, |position, inputs, sizes| {
            let body = &control.bodies[position];
            let mut trace = Trace::of_body(body, inputs, sizes, rounded_literals.clone());
            may_diverge |= trace.define_symbols()?;
            let outputs = body.outputs().iter().map(|&(_, output)| trace.estimate(output));
            let outputs = outputs.collect::<Result<Vec<_>>>()?;
            let is_while = matches!(control.flow, Flow::Loop { is_while: true, .. });
            may_diverge |= is_while && outputs.last().is_some_and(Estimate::is_doubtful);
            Ok(outputs)
        })?;
    for symbol in &control.binds {
        sizes.entry(symbol.clone()).or_insert(found[symbol]);
    }
    if !may_diverge {
        return Ok([value.into()].into_iter().chain(results).collect());
    }
    let blank =
        |ty: &graphc_ir::Type| Tensor::zeros(ty.dtype, &ty.shape_at(sizes).unwrap_or_default());
    [Ok(value)].into_iter().chain(control.results.iter().map(blank)).map(|x| anything(x?)).collect()
}

/// Runs the compiled bodies of the loop or branch `node` once more, and judges their steps. What
/// they give is then what the executor must have got.
pub(crate) fn judge_bodies(
    trace: &mut Trace,
    node: Value,
    compiled: &Control<Executable>,
    report: &mut Report,
) -> Result<()> {
    let graph = trace.graph.clone();
    let Some(control) = graph.control(node) else { return Ok(()) };
    let operands = graph[node].operands.iter().map(|&operand| trace.estimate(operand));
    let operands = operands.collect::<Result<Vec<_>>>()?;
    let tensors = Vec::from_iter(operands.iter().map(|operand| &operand.value));
    let run_body = |position: usize, inputs: Vec<Tensor>, sizes: &mut Sizes| {
        let (body, executable) = (&control.bodies[position], &compiled.bodies[position]);
        let mut inside = Trace::of_run(body, inputs.iter().cloned().map(Estimate::from), sizes);
        let mut observe = |index, snapshot: &Snapshot| {
            judge_step(&mut inside, (executable, index, snapshot), report)
        };
        let outputs = executable.run_body(&inputs, sizes, Some(&mut observe))?;
        inside.judge_outputs(&outputs).map(|()| outputs)
    };
    let (value, results) = run_control(control, &tensors, &mut trace.sizes.clone(), run_body)?;
    // A weight that is compiled may have other bits than the interpreter's.
    if operands.iter().all(|operand| operand.bound.is_none()) {
        trace
            .results
            .insert(node, [value].into_iter().chain(results).map(Estimate::from).collect());
    }
    Ok(())
}
