//! Weights as recipes: evaluated once, late, and shared by a model's executables.

use std::sync::Arc;

use crate::interpret::evaluate;
use crate::{
    Builder, Constant, DType, Dim, Extents, Function, Graph, Limits, Op, Result, Sizes, Tensor,
    Type, Value,
};

#[derive(Clone, Debug, PartialEq, Eq, Hash)]
struct Transform {
    op: Op,
    /// Positions of earlier transforms.
    operands: Vec<usize>,
    ty: Type,
}

/// How to compute a constant tensor. Equal recipes give equal tensors.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub struct Recipe(Arc<[Transform]>);

impl Recipe {
    /// The recipe of a constant value.
    pub fn of(graph: &Graph, value: Value) -> Self {
        let values = graph.ancestors([value], |_| false);
        let position = |operand: &Value| values.partition_point(|earlier| earlier < operand);
        let transform = |&value: &Value| {
            let node = &graph[value];
            let operands = node.operands.iter().map(position).collect();
            Transform { op: node.op.clone(), operands, ty: node.ty.clone() }
        };
        Self(values.iter().map(transform).collect())
    }

    /// This recipe, followed by an op that only moves its elements into `shape`.
    pub fn then(&self, op: Op, shape: &[Dim]) -> Self {
        let last = Transform {
            op,
            operands: vec![self.0.len() - 1],
            ty: Type::new(self.ty().dtype, shape),
        };
        Self(self.0.iter().cloned().chain([last]).collect())
    }

    /// This recipe, with its result cast to `dtype`.
    pub fn cast(&self, dtype: DType) -> Self {
        if self.ty().dtype == dtype {
            return self.clone();
        }
        let (op, operands) = (Op::Map(Function::Cast, dtype), vec![self.0.len() - 1]);
        let last = Transform { op, operands, ty: Type { dtype, ..self.ty().clone() } };
        Self(self.0.iter().cloned().chain([last]).collect())
    }

    /// The type of the result.
    pub fn ty(&self) -> &Type {
        &self.0[self.0.len() - 1].ty
    }

    /// The size of the result.
    pub fn bytes(&self) -> usize {
        self.ty().bytes().as_usize().expect("a constant shape")
    }

    /// The ops that it applies, the result's last.
    pub fn ops(&self) -> impl Iterator<Item = &Op> {
        self.0.iter().map(|transform| &transform.op)
    }

    /// The constant, if the recipe does nothing to it.
    pub fn as_constant(&self) -> Option<&Constant> {
        match &self.0[..] {
            [Transform { op: Op::Constant(constant), .. }] => Some(constant),
            _ => None,
        }
    }

    /// The bytes of the largest tensor that is computed on the way.
    pub fn largest_step(&self) -> usize {
        self.0.iter().filter_map(|transform| transform.ty.bytes().as_usize()).max().unwrap_or(0)
    }

    /// The recipe with an input in place of each op that has no operand, and the recipes of those
    /// inputs. Nothing in it is constant any more, and equal layers have equal ones.
    pub fn generalised(&self) -> (Self, Vec<Self>) {
        let mut leaves = Vec::new();
        let generalise = |transform: &Transform| {
            if !transform.operands.is_empty() {
                return transform.clone();
            }
            leaves.push(Self([transform.clone()].into()));
            Transform { op: Op::Input(leaves.len() - 1, transform.ty.clone()), ..transform.clone() }
        };
        (Self(self.0.iter().map(generalise).collect()), leaves)
    }

    /// A graph whose one output is the result.
    pub fn to_graph(&self, limits: Limits) -> Result<Graph> {
        let (mut builder, mut values) = (Builder::new(Extents::default(), limits), Vec::new());
        for Transform { op, operands, .. } in self.0.iter() {
            let operands: Vec<Value> = operands.iter().map(|&operand| values[operand]).collect();
            values.push(match op {
                Op::Input(position, ty) => builder.input(&position.to_string(), ty.clone())?,
                _ => builder.add(op.clone(), &operands)?,
            });
        }
        builder.finish(values.pop().map(|result| ("weight".to_owned(), result)))
    }

    /// Writes the result to `bytes`, which has its size.
    pub fn evaluate_into(&self, bytes: &mut [u8]) -> Result<()> {
        match self.as_constant() {
            Some(constant) => constant.load_into(bytes),
            None => self.evaluate().map(|tensor| bytes.copy_from_slice(tensor.bytes())),
        }
    }

    /// Evaluates the recipe on the interpreter.
    pub fn evaluate(&self) -> Result<Tensor> {
        let mut last_user = vec![0; self.0.len()];
        for (user, transform) in self.0.iter().enumerate() {
            transform.operands.iter().for_each(|&operand| last_user[operand] = user);
        }
        let mut results: Vec<Option<Tensor>> = Vec::new();
        for (user, Transform { op, operands, ty }) in self.0.iter().enumerate() {
            let tensors: Vec<_> = operands.iter().flat_map(|&operand| &results[operand]).collect();
            let result = evaluate(op, &tensors, ty, &Sizes::new())?;
            operands.iter().filter(|&&x| last_user[x] == user).for_each(|&x| results[x] = None);
            results.push(Some(result));
        }
        Ok(results.pop().flatten().expect("a recipe has a result"))
    }
}
