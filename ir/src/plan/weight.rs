//! Weights as recipes: carried out once, late, and shared by a model's executables.

use std::sync::Arc;

use super::Axis;
use crate::interpret::evaluate;
use crate::machine::{Kernel, Packing};
use crate::{
    Builder, Constant, Dim, Extents, Graph, Limits, Op, Result, Sizes, Tensor, Type, Value,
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

    /// The recipe with inputs in place of the constants that are no scalars, and those constants.
    /// Equal layers then have equal recipes.
    pub fn generalised(&self) -> (Self, Vec<Constant>) {
        let mut constants = Vec::new();
        let generalise = |transform: &Transform| match &transform.op {
            Op::Constant(constant) if transform.ty.rank() > 0 => {
                constants.push(constant.clone());
                let op = Op::Input(constants.len() - 1, transform.ty.clone());
                Transform { op, ..transform.clone() }
            }
            _ => transform.clone(),
        };
        (Self(self.0.iter().map(generalise).collect()), constants)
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

    /// Carries it out on the interpreter.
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

/// A recipe's result, seen as `[batch.., rows, columns]`.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
#[allow(missing_docs)]
pub struct Matrices {
    pub recipe: Recipe,
    /// Of the first element, in elements.
    pub offset: Dim,
    pub axes: Vec<Axis>,
}

/// Matrices laid out for a GEMM tile: all the panels of each in turn, then any column sums.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub struct Packed {
    /// The [`Pack`](crate::machine::Routine::Pack) kernel.
    pub kernel: Kernel,
    /// The layout that it gives.
    pub packing: Packing,
    /// Its inputs: the weights, then the scales and zero points of a scaled encoding.
    pub sources: Vec<Matrices>,
    /// The rows that share a scale.
    pub group: usize,
}

impl Packed {
    /// The number of matrices, and the depth and columns of each.
    pub fn extents(&self) -> [usize; 3] {
        let extent = |axis: &Axis| axis.extent.as_usize().expect("weights have constant shapes");
        let [batch @ .., depth, columns] = &self.sources[0].axes[..] else {
            unreachable!("matrices have two axes")
        };
        [batch.iter().map(extent).product(), extent(depth), extent(columns)]
    }

    /// The bytes of one column of a panel.
    pub fn column_bytes(&self) -> usize {
        self.packing.column_bytes(self.extents()[1], self.group)
    }

    /// The bytes of one matrix's panels.
    pub fn matrix_bytes(&self) -> usize {
        self.extents()[2].next_multiple_of(self.packing.lanes) * self.column_bytes()
    }

    /// Where the i32 column sums start, if the encoding has them.
    pub fn sums_offset(&self) -> Option<usize> {
        let has_sums = self.packing.encoding == crate::machine::Encoding::I8;
        has_sums.then(|| (self.extents()[0] * self.matrix_bytes()).next_multiple_of(64))
    }
}

/// The contents of a constant buffer, and its key in the weight store.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub enum Weight {
    /// A dense tensor.
    Plain(Recipe),
    /// Panels for a GEMM tile.
    Packed(Packed),
}

impl Weight {
    /// The bytes of the largest tensor that is computed on the way to it.
    pub fn largest_step(&self) -> usize {
        let recipes = match self {
            Self::Plain(recipe) => vec![recipe],
            Self::Packed(packed) => packed.sources.iter().map(|source| &source.recipe).collect(),
        };
        recipes.into_iter().map(Recipe::largest_step).max().unwrap_or(0)
    }

    /// Its size.
    pub fn bytes(&self) -> usize {
        match self {
            Self::Plain(recipe) => recipe.bytes(),
            Self::Packed(packed) => {
                let [count, _, columns] = packed.extents();
                match packed.sums_offset() {
                    Some(offset) => offset + 4 * count * columns,
                    None => count * packed.matrix_bytes(),
                }
            }
        }
    }
}
