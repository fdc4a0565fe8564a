//! The epilogue of an integer GEMM: `cast`, the row scale, the column scale, the bias, and then any
//! other elementwise ops, all in the GEMM's own shape.

use std::collections::HashMap;

use graphc_ir::Function::{Add, Cast, Dequantize, Mul};
use graphc_ir::{Builder, DType, Graph, Node, Op, Result, Value};

use super::gemm::accumulators_fit;
use super::scales::Scales;
use crate::Context;
use crate::matching::is_byte;
use crate::quantization::Refusal;
use crate::quantization::parameters::Parameters;
use crate::quantization::spread::Spread;

/// How much of the epilogue has been applied to a GEMM's accumulators.
#[derive(Clone)]
enum EpilogueState {
    /// They are still integers, perhaps with a bias.
    Integer { accumulators: Value, bias: Option<Spread> },
    /// They are floats, to which only scales were applied.
    Scaled { accumulators: Value, bias: Option<Spread>, scales: Scales },
    /// Something else was done to them.
    Finished,
}

/// A value that is an elementwise function of a GEMM's accumulators, and perhaps reshaped.
#[derive(Clone)]
struct EpilogueValue {
    /// The new value, in the GEMM's shape.
    value: Value,
    state: EpilogueState,
}

pub(super) fn arrange(graph: &Graph, context: &mut Context) -> Result<Graph> {
    let mut epilogues = HashMap::<Value, EpilogueValue>::new();
    let mut parameters = Parameters::default();
    graph.rebuild(|builder, value, new| {
        let (node, operands) = (&graph[value], new.of(&graph[value].operands));
        let mut step =
            NodeRewrite { builder, parameters: &mut parameters, context, node, operands };
        let continues = |x: &Value| {
            epilogues.contains_key(x)
                && graph.sole_user(*x).is_some()
                && (graph.shape(*x) == node.ty.shape || matches!(node.op, Op::Reshape(_)))
        };
        // Of two GEMMs, the later one is computed last, and takes the other as its residual.
        let source = node.operands.iter().copied().filter(continues).max();
        let epilogue = match (&node.op, source) {
            (Op::MatMul | Op::Conv { .. }, _) => step.start()?,
            (Op::Reshape(_), Some(source)) => epilogues.remove(&source),
            (Op::Map(..), Some(source)) => step.extend(&epilogues[&source], new[source])?,
            _ => None,
        };
        let Some(epilogue) = epilogue else {
            return step.builder.add(node.op.clone(), &step.operands);
        };
        let result = builder.reshape(epilogue.value, &node.ty.shape);
        epilogues.insert(value, epilogue);
        result
    })
}

/// The rewriting of one node.
struct NodeRewrite<'a, 'c> {
    builder: &'a mut Builder,
    parameters: &'a mut Parameters,
    context: &'a mut Context<'c>,
    node: &'a Node,
    /// The node's new operands.
    operands: Vec<Value>,
}

impl NodeRewrite<'_, '_> {
    /// Adds a GEMM of bytes, with the simplest zero points.
    fn start(&mut self) -> Result<Option<EpilogueValue>> {
        if !self.operands.iter().all(|&operand| is_byte(self.builder.dtype(operand))) {
            return Ok(None);
        }
        let (mut operands, mut needs_zeros) = (self.operands.clone(), false);
        for zero in &mut operands[2..] {
            let uniform = self.parameters.uniform(self.builder.graph(), *zero);
            needs_zeros |= uniform != Some(0.0);
            if let Some(uniform) = uniform {
                *zero = self.builder.scalar(self.builder.dtype(*zero), uniform)?;
            }
        }
        let accumulators =
            self.builder.add(self.node.op.clone(), &operands[..if needs_zeros { 4 } else { 2 }])?;
        Ok(Some(EpilogueValue {
            value: accumulators,
            state: EpilogueState::Integer { accumulators, bias: None },
        }))
    }

    /// Adds an elementwise node, of which `source` is the operand that has `epilogue`.
    fn extend(&mut self, epilogue: &EpilogueValue, source: Value) -> Result<Option<EpilogueValue>> {
        let (graph, shape) = (self.builder.graph(), self.builder.shape(epilogue.value));
        let in_shape = |&x: &Value| {
            Spread::new(graph, x, &self.node.ty.shape).reshaped(&shape).filter(Spread::is_plain)
        };
        let others = self.operands.iter().filter(|&&operand| operand != source);
        let Some(others) = others.map(in_shape).collect::<Option<Vec<_>>>() else {
            return Ok(None);
        };

        let state = self.next_state(&epilogue.state, source, &others).unwrap_or_else(|why| {
            self.context.refuse(self.node, "scaling in the epilogue", why);
            EpilogueState::Finished
        });
        let value = if let EpilogueState::Scaled { accumulators, bias, scales } = &state {
            scales.apply(self.builder, *accumulators, bias.as_ref())?
        } else {
            let (mut operands, mut others) = (self.operands.clone(), others.iter());
            for operand in &mut operands {
                *operand = match (*operand != source).then(|| others.next()).flatten() {
                    Some(other) => other.build(self.builder)?,
                    None => epilogue.value,
                };
            }
            self.builder.add(self.node.op.clone(), &operands)?
        };
        Ok(Some(EpilogueValue { value, state }))
    }

    fn next_state(
        &mut self,
        state: &EpilogueState,
        source: Value,
        others: &[Spread],
    ) -> Result<EpilogueState, Refusal> {
        let graph = self.builder.graph();
        let (accumulators, bias, scales, factor) = match (state.clone(), &self.node.op, others) {
            (EpilogueState::Integer { accumulators, bias: None }, Op::Map(Add, _), [bias]) => {
                let Node { op, operands, ty, .. } = &graph[accumulators];
                let bounds = self.parameters.bounds(graph, bias.value);
                let fits = bounds.is_some_and(|bias| {
                    accumulators_fit(graph, self.parameters, op, operands, bias.absmax())
                });
                return match bias.varies_outside(ty.rank() - 1) {
                    true => Ok(EpilogueState::Finished),
                    false if fits => {
                        Ok(EpilogueState::Integer { accumulators, bias: Some(bias.clone()) })
                    }
                    false => Err("its integer bias could overflow"),
                };
            }
            (EpilogueState::Integer { accumulators, bias }, Op::Map(Cast, DType::F32), []) => {
                return Ok(EpilogueState::Scaled { accumulators, bias, scales: Scales::default() });
            }
            (EpilogueState::Integer { accumulators, bias }, Op::Map(Dequantize, _), [_, zero])
                if self.parameters.uniform(graph, zero.value) == Some(0.0) =>
            {
                (accumulators, bias, Scales::default(), self.operands[1])
            }
            (EpilogueState::Scaled { accumulators, bias, scales }, Op::Map(Mul, _), [_]) => {
                (accumulators, bias, scales, self.operands[usize::from(self.operands[0] == source)])
            }
            _ => return Ok(EpilogueState::Finished),
        };
        let shapes = [&self.node.ty.shape[..], graph.shape(accumulators)];
        match scales.times(graph, self.parameters, factor, shapes, bias.is_some()) {
            Ok(scales) => Ok(EpilogueState::Scaled { accumulators, bias, scales }),
            // A GEMM that has its scales goes on with ordinary arithmetic.
            Err(_) if scales.has_column() => Ok(EpilogueState::Finished),
            Err(why) => Err(why),
        }
    }
}
