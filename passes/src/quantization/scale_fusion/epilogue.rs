//! What follows an integer product: `cast`, the row scale, the column scale, the bias, and then
//! any other elementwise ops, all in the product's own shape.

use std::collections::HashMap;

use graphc_ir::Function::{Add, Cast, Dequantize, Mul};
use graphc_ir::{Builder, DType, Graph, Node, Op, Result, Value};

use super::gemm::sums_fit;
use super::scales::Scales;
use crate::Context;
use crate::matching::is_byte;
use crate::quantization::Refusal;
use crate::quantization::parameters::Parameters;
use crate::quantization::spread::Spread;

/// How far a product's sums have come.
#[derive(Clone)]
enum Stage {
    /// They are still integers, perhaps with a bias.
    Integer { sums: Value, bias: Option<Spread> },
    /// They are floats, to which only scales were applied.
    Scaled { sums: Value, bias: Option<Spread>, scales: Scales },
    /// Something else was done to them.
    Finished,
}

/// A value that is an elementwise function of a product's sums, and perhaps reshaped.
#[derive(Clone)]
struct Epilogue {
    /// The new value, in the product's shape.
    value: Value,
    stage: Stage,
}

pub(super) fn arrange(graph: &Graph, context: &mut Context) -> Result<Graph> {
    let mut epilogues = HashMap::<Value, Epilogue>::new();
    let mut parameters = Parameters::default();
    graph.rebuild(|builder, value, new| {
        let (node, operands) = (&graph[value], new.of(&graph[value].operands));
        let mut step = Step { builder, parameters: &mut parameters, context, node, operands };
        let continues = |x: &Value| {
            epilogues.contains_key(x)
                && graph.sole_user(*x).is_some()
                && (graph.shape(*x) == node.ty.shape || matches!(node.op, Op::Reshape(_)))
        };
        // Of two products, the later one is computed last, and takes the other as its residual.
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
struct Step<'a, 'c> {
    builder: &'a mut Builder,
    parameters: &'a mut Parameters,
    context: &'a mut Context<'c>,
    node: &'a Node,
    /// The node's new operands.
    operands: Vec<Value>,
}

impl Step<'_, '_> {
    /// Adds a product of bytes, with the simplest zero points.
    fn start(&mut self) -> Result<Option<Epilogue>> {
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
        let sums =
            self.builder.add(self.node.op.clone(), &operands[..if needs_zeros { 4 } else { 2 }])?;
        Ok(Some(Epilogue { value: sums, stage: Stage::Integer { sums, bias: None } }))
    }

    /// Adds an elementwise node, of which `source` is the operand that has `epilogue`.
    fn extend(&mut self, epilogue: &Epilogue, source: Value) -> Result<Option<Epilogue>> {
        let (graph, shape) = (self.builder.graph(), self.builder.shape(epilogue.value));
        let in_shape = |&x: &Value| {
            Spread::new(graph, x, &self.node.ty.shape).reshaped(&shape).filter(Spread::is_plain)
        };
        let others = self.operands.iter().filter(|&&operand| operand != source);
        let Some(others) = others.map(in_shape).collect::<Option<Vec<_>>>() else {
            return Ok(None);
        };

        let stage = self.next_stage(&epilogue.stage, source, &others).unwrap_or_else(|why| {
            self.context.refuse(self.node, "scaling a product in registers", why);
            Stage::Finished
        });
        let value = if let Stage::Scaled { sums, bias, scales } = &stage {
            scales.apply(self.builder, *sums, bias.as_ref())?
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
        Ok(Some(Epilogue { value, stage }))
    }

    fn next_stage(
        &mut self,
        stage: &Stage,
        source: Value,
        others: &[Spread],
    ) -> Result<Stage, Refusal> {
        let graph = self.builder.graph();
        let (sums, bias, scales, factor) = match (stage.clone(), &self.node.op, others) {
            (Stage::Integer { sums, bias: None }, Op::Map(Add, _), [bias]) => {
                let Node { op, operands, ty, .. } = &graph[sums];
                let bounds = self.parameters.bounds(graph, bias.value);
                let fits = bounds.is_some_and(|bias| {
                    sums_fit(graph, self.parameters, op, operands, bias.peak())
                });
                return match bias.varies_outside(ty.rank() - 1) {
                    true => Ok(Stage::Finished),
                    false if fits => Ok(Stage::Integer { sums, bias: Some(bias.clone()) }),
                    false => Err("its integer bias could overflow"),
                };
            }
            (Stage::Integer { sums, bias }, Op::Map(Cast, DType::F32), []) => {
                return Ok(Stage::Scaled { sums, bias, scales: Scales::default() });
            }
            (Stage::Integer { sums, bias }, Op::Map(Dequantize, _), [_, zero])
                if self.parameters.uniform(graph, zero.value) == Some(0.0) =>
            {
                (sums, bias, Scales::default(), self.operands[1])
            }
            (Stage::Scaled { sums, bias, scales }, Op::Map(Mul, _), [_]) => {
                (sums, bias, scales, self.operands[usize::from(self.operands[0] == source)])
            }
            _ => return Ok(Stage::Finished),
        };
        let shapes = [&self.node.ty.shape[..], graph.shape(sums)];
        match scales.times(graph, self.parameters, factor, shapes, bias.is_some()) {
            Ok(scales) => Ok(Stage::Scaled { sums, bias, scales }),
            // A product that has its scales goes on with ordinary arithmetic.
            Err(_) if scales.has_column() => Ok(Stage::Finished),
            Err(why) => Err(why),
        }
    }
}
