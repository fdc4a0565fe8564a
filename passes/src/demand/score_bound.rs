//! A bound on how far apart the scores of an attention can lie, whatever the inputs.
//!
//! A norm's rows are at most `√width` long. Queries and keys that are affine in those are then at
//! most `σ · √width + |bias|` long, where `σ` is the spectral norm of a head's matrix `A`. That is at
//! most the square root of the Frobenius norm of `AᵀA`. The bound is arithmetic on weights, and so is
//! a weight itself.

use graphc_ir::Function::{Abs, Add, Div, Mul, Sqrt};
use graphc_ir::{
    Builder, DType, Dim, Graph, Norm, NormPart, Op, Reduction, Result, RowFunction, Value,
};
use itertools::Itertools;

use super::analysis::Analyser;
use super::kept::Fetch;
use super::rows::Grid;
use crate::views::matrix_transposition;

const LONGEST_CHAIN: usize = 24;
/// Covers the rounding of the bound and of the scores.
const MARGIN: f64 = 1.01;

#[derive(Clone, PartialEq)]
pub(super) struct ScoreBound {
    scale: f64,
    /// The queries and the keys.
    chains: [Chain; 2],
}

/// The ops from a norm to the heads of an attention.
#[derive(Clone, PartialEq)]
struct Chain {
    /// Each with where its rows lie. The norm is the first.
    nodes: Vec<(Value, Grid)>,
    /// The tables of a rotary embedding that comes after those.
    rotation: Option<[Value; 2]>,
}

impl ScoreBound {
    pub fn of(analyser: &mut Analyser, attention: Value) -> Option<Self> {
        let node = &analyser.graph[attention];
        let Op::Attention(attributes) = &node.op else { return None };
        let chains =
            [Chain::of(analyser, node.operands[0])?, Chain::of(analyser, node.operands[1])?];
        for table in chains.iter().flat_map(|chain| chain.rotation).flatten() {
            analyser.demand_all(table, None);
        }
        Some(Self { scale: attributes.scale.0.abs().into(), chains })
    }

    /// The greatest difference of two scores, with rank 0.
    pub fn build(&self, graph: &Graph, b: &mut Builder, fetch: Fetch) -> Result<Value> {
        let [queries, keys] = [0, 1].map(|side| self.chains[side].lengths(graph, b, fetch));
        let (queries, keys) = (queries?, keys?);
        let groups = b.shape(keys).remove(1);
        let each = b.shape(queries)[1].div_exact(&groups).expect("they divide the heads");
        let keys = b.repeat(keys, 1, each)?;
        let products = b.map(Mul, &[queries, keys])?;
        let greatest = greatest(b, products)?;
        b.map_with(Mul, greatest, 2.0 * MARGIN * self.scale)
    }
}

impl Chain {
    fn of(analyser: &Analyser, mut x: Value) -> Option<Self> {
        let (graph, mut rotation) = (analyser.graph, None);
        if let (Op::Row(RowFunction::Rotary), &[source, cos, sin]) =
            (&graph[x].op, &graph[x].operands[..])
        {
            (x, rotation) = (source, Some([cos, sin]));
        }
        let mut nodes = vec![(x, Grid::of(graph.shape(x), Some(0), 2))];
        while !matches!(graph[x].op, Op::Norm(Norm { part: NormPart::Rows, .. })) {
            let (node, grids) = (&graph[x], nodes.last()?.1.in_operands(graph, x)?);
            let varying = grids.into_iter().enumerate().filter_map(|(at, grid)| Some((at, grid?)));
            let (position, grid) = varying.exactly_one().ok()?;
            x = node.operands[position];
            let is_affine = match node.op {
                Op::Reshape(_) | Op::Transpose(_) | Op::Slice(_) => true,
                Op::Map(Add | Mul, _) => graph.shape(x) == node.ty.shape,
                Op::Map(Div, _) => position == 0 && graph.shape(x) == node.ty.shape,
                Op::MatMul => position == 0 && graph[node.operands[1]].ty.rank() == 2,
                _ => false,
            };
            let has_constants = node.operands.iter().all(|&own| own == x || graph[own].is_constant);
            if !is_affine || !has_constants || nodes.len() > LONGEST_CHAIN {
                return None;
            }
            nodes.push((x, grid));
        }
        nodes.reverse();

        // Until the first matmul, each row must stay one run of the norm's width.
        let first_matmul = nodes.iter().position(|&(x, _)| graph[x].op == Op::MatMul)?;
        let width = graph.shape(x).last()?;
        let is_plain = |(x, grid): &(Value, Grid)| {
            let row = grid.packed(graph.shape(*x), &Dim::ONE);
            row.last() == Some(width)
                && row.iter().product::<Dim>() == *width
                && grid.position.axis + 1 < row.len()
                && !matches!(graph[*x].op, Op::Slice(_))
        };
        let is_fixed = |(x, grid): &(Value, Grid)| {
            let row = grid.packed(graph.shape(*x), &Dim::ONE);
            !grid.packed_op(&graph[*x].op, row.clone()).is_symbolic()
                && row.iter().all(|extent| extent.as_usize().is_some())
                && grid.extents() == nodes[0].1.extents()
        };
        let is_usable = nodes[..first_matmul].iter().all(is_plain)
            && nodes.iter().all(is_fixed)
            && rotation.iter().flatten().all(|&table| analyser.is_cheap(table));
        is_usable.then_some(Self { nodes, rotation })
    }

    /// The greatest length of each head's rows, as `[1, heads, 1, 1]`.
    fn lengths(&self, graph: &Graph, b: &mut Builder, fetch: Fetch) -> Result<Value> {
        let (mut previous, grid) = self.nodes[0].clone();
        let row = grid.packed(graph.shape(previous), &Dim::ONE);
        let width = row[row.len() - 1].clone();
        let [zero, one] = [b.scalar(DType::F32, 0.0)?, b.scalar(DType::F32, 1.0)?];
        // What the chain makes of a row of zeros, and of each unit vector less that. Until a matmul
        // mixes them, one row of ones stands for all of those.
        let (mut bias, mut matrix, mut rows) =
            (b.broadcast(zero, &row)?, b.broadcast(one, &row)?, None);
        for (value, grid) in &self.nodes[1..] {
            let node = &graph[*value];
            let shape = |rows: &Dim| grid.packed(&node.ty.shape, rows);
            let mut apply = |b: &mut Builder, x: Value, rows: &Dim| {
                let operands = node
                    .operands
                    .iter()
                    .map(|&own| if own == previous { Ok(x) } else { fetch(b, own) });
                let operands = operands.collect::<Result<Vec<_>>>()?;
                b.add(grid.packed_op(&node.op, shape(rows)), &operands)
            };
            bias = apply(b, bias, &Dim::ONE)?;
            matrix = match (&node.op, &rows) {
                (Op::Map(Add, _), _) => matrix,
                (Op::MatMul, None) => {
                    let column = b.reshape(matrix, &[width.clone(), Dim::ONE])?;
                    let weights = fetch(b, node.operands[1])?;
                    let scaled = b.map(Mul, &[column, weights])?;
                    b.reshape(scaled, &shape(rows.insert(width.clone())))?
                }
                (_, rows) => apply(b, matrix, rows.as_ref().unwrap_or(&Dim::ONE))?,
            };
            previous = *value;
        }

        let transposed = b.transpose(matrix, &matrix_transposition(4))?;
        let gram = b.matmul(transposed, matrix)?;
        let (squared, width) = (frobenius(b, gram)?, b.extent(&width, DType::F32)?);
        let squared = b.map(Mul, &[squared, width])?;
        let terms = [b.map(Sqrt, &[squared])?, frobenius(b, bias)?];
        let lengths = b.map(Add, &terms)?;
        let Some(tables) = self.rotation else { return Ok(lengths) };
        let [cos, sin] = tables.map(|table| {
            let table = fetch(b, table)?;
            let magnitudes = b.map(Abs, &[table])?;
            greatest(b, magnitudes)
        });
        let stretch = b.map(Add, &[cos?, sin?])?;
        b.map(Mul, &[lengths, stretch])
    }
}

fn frobenius(b: &mut Builder, x: Value) -> Result<Value> {
    let squares = b.map(Mul, &[x, x])?;
    let sum = b.reduce(Reduction::Sum, squares, &[2, 3])?;
    b.map(Sqrt, &[sum])
}

fn greatest(b: &mut Builder, x: Value) -> Result<Value> {
    let greatest = b.reduce(Reduction::Max, x, &Vec::from_iter(0..b.rank(x)))?;
    b.reshape(greatest, &[])
}
