//! What the caller reads of a graph's outputs, written as ops at the end of the graph.

use graphc_ir::Function::{Add, Mul, Select};
use graphc_ir::{
    Builder, DType, Dim, Graph, Op, Reduction, Result, Span, Tensor, Value, bail, ensure,
};
use rustc_hash::FxHashSet;

use super::rows::RowAxis;

/// What the caller reads. Ports are given by their positions in the graph.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Reads {
    /// Outputs that are not read at all, and become empty.
    pub unread: Vec<usize>,
    /// An input `[B, T]`. Outputs are not read where it is 0, and become zeros there.
    pub padding_mask: Option<usize>,
    /// Outputs that the mask leaves alone.
    pub whole: Vec<usize>,
    /// Outputs that come to hold only their last position.
    pub last_only: Vec<usize>,
}

impl Reads {
    /// `graph`, with outputs that hold only what is read.
    pub fn apply(&self, graph: Graph) -> Result<Graph> {
        if self.unread.is_empty() && self.padding_mask.is_none() && self.last_only.is_empty() {
            return Ok(graph);
        }
        let mask = self.padding_mask.map(|position| &graph.inputs()[position]);
        if let Some((name, mask)) = mask {
            let ty = &graph[*mask].ty;
            ensure!(
                ty.rank() == 2,
                Input,
                "the padding mask {name:?} must have two axes, not {ty}"
            );
        }
        let (mut b, mut outputs) = (Builder::resume(graph.clone()), graph.outputs().to_vec());
        for (position, (name, y)) in outputs.iter_mut().enumerate() {
            if self.unread.contains(&position) {
                *y = b.constant(Tensor::zeros(b.dtype(*y), &[0])?)?;
                continue;
            }
            let mask = mask.filter(|_| !self.whole.contains(&position));
            let is_kept = mask.map(|&(_, mask)| kept_positions(&graph, &mut b, *y, mask));
            *y = match (is_kept.transpose()?.flatten(), self.last_only.contains(&position)) {
                (None, false) => *y,
                (Some(is_kept), false) => zeros_unless(&mut b, is_kept, *y)?,
                (Some(is_kept), true) => last_kept(&mut b, is_kept, *y)?,
                (None, true) if has_positions(&graph, *y, true) => last(&mut b, *y)?,
                (None, true) => {
                    bail!(
                        Input,
                        "output {name:?} is {}, with no positions after its batch",
                        graph[*y].ty
                    )
                }
            };
        }
        b.finish(outputs)
    }
}

fn last(b: &mut Builder, y: Value) -> Result<Value> {
    let length = b.shape(y).remove(1);
    let count = b.extents().min(&length, &Dim::ONE);
    b.slice_axis(y, 1, Span::new(length - &count, count))
}

/// `y`, with zeros where `is_kept`, which has its first two axes, is false.
fn zeros_unless(b: &mut Builder, is_kept: Value, y: Value) -> Result<Value> {
    let mut shape = b.shape(is_kept);
    shape.resize(b.rank(y), Dim::ONE);
    let operands = [b.reshape(is_kept, &shape)?, y, b.scalar(b.dtype(y), 0.0)?];
    b.map(Select, &operands)
}

fn last_kept(b: &mut Builder, is_kept: Value, y: Value) -> Result<Value> {
    let shape = b.shape(y);
    let (batch, length) = (&shape[0], &shape[1]);
    if *length == 1 || b.extents().equal(length, &Dim::ZERO) {
        return zeros_unless(b, is_kept, y);
    }
    let operands = [is_kept, b.iota(length, 1, 2)?, b.scalar(DType::I64, 0.0)?];
    let candidates = b.map(Select, &operands)?;
    let factors = [b.iota(batch, 0, 2)?, b.extent(length, DType::I64)?];
    let terms = [b.map(Mul, &factors)?, b.reduce(Reduction::Max, candidates, &[1])?];
    let rows = b.map(Add, &terms)?;
    let [is_kept, y] = [is_kept, y].map(|x| {
        let flat = b.reshape(x, &[&[batch * length], &b.shape(x)[2..]].concat())?;
        b.add(Op::Gather { axis: 0 }, &[flat, rows])
    });
    zeros_unless(b, is_kept?, y?)
}

/// Whether `mask` keeps each position of `y`, if the first two axes of that are the mask's. After a
/// cache, they are its last positions.
fn kept_positions(graph: &Graph, b: &mut Builder, y: Value, mask: Value) -> Result<Option<Value>> {
    let ([own_batch, count, ..], [batch, length]) = (graph.shape(y), graph.shape(mask)) else {
        return Ok(None);
    };
    let mut equal = |x: &Dim, y: &Dim| b.extents().equal(x, y);
    // Equal symbols are no coincidence, as equal numbers may be.
    let is_masked = (count == length && length.as_constant().is_none())
        || has_positions(graph, y, false) && {
            let products = Products::before(graph, y);
            let mut extents = products.extents.iter();
            !products.has_cross_attention
                && (equal(count, length) || extents.any(|[s, t]| s == count && equal(t, length)))
        };
    if !is_masked || !equal(own_batch, batch) || !b.extents().at_most(count, length) {
        return Ok(None);
    }
    let own = b.slice_axis(mask, 1, Span::new(length - count, count))?;
    let own = b.cast(own, DType::Bool)?;
    b.reshape(own, &[own_batch.clone(), count.clone()]).map(Some)
}

/// Whether the second axis of `y` goes back to that of an input, and not to a weight. If it `is_named`
/// as such by the user, only a matrix is in doubt.
fn has_positions(graph: &Graph, y: Value, is_named: bool) -> bool {
    let shape = graph.shape(y);
    if shape.len() < 2 || (shape.len() > 2 && is_named) || shape[1] == 1 {
        return shape.len() > 2 || (shape.len() == 2 && is_named);
    }
    let (mut pending, mut seen) = (vec![(y, RowAxis::whole(shape, 1))], FxHashSet::default());
    while let Some((value, own)) = pending.pop() {
        let node = &graph[value];
        if node.is_constant || !seen.insert((value, own.clone())) {
            continue;
        }
        let same = |&x: &Value| {
            let is_alike = graph[x].ty.rank() == node.ty.rank();
            is_alike.then(|| RowAxis::whole(graph.shape(x), own.axis))
        };
        let sources = match (&node.op, own.in_operands(graph, value)) {
            (Op::Input(..), _) if own.axis == 1 => return true,
            (Op::Result(..), _) if node.ty.rank() > 2 && own.axis + 1 < node.ty.rank() => {
                return true;
            }
            (_, Some(sources)) => sources,
            (Op::MatMul, None) => vec![None, same(&node.operands[1])],
            (Op::Conv { .. }, None) if own.axis + 1 == node.ty.rank() => Vec::new(),
            (Op::Reshape(_), None) => Vec::new(),
            (_, None) => node.operands.iter().map(same).collect(),
        };
        pending.extend(node.operands.iter().zip(sources).filter_map(|(&x, own)| Some((x, own?))));
    }
    false
}

/// The products of queries and keys that a value is computed from, whether or not they are fused.
struct Products {
    /// The counts of the queries and the keys of each.
    extents: Vec<[Dim; 2]>,
    /// Whether some queries come from an input that their keys don't. The model then has two
    /// sequences, and nothing tells which one a mask belongs to.
    has_cross_attention: bool,
}

impl Products {
    fn before(graph: &Graph, y: Value) -> Self {
        let mut found = Self { extents: Vec::new(), has_cross_attention: false };
        // A bit for each input. Caches and other inputs of many axes share the first.
        let (mut inputs, mut bits) = (vec![0_u64; graph.len()], (1..64).cycle());
        for value in graph.ancestors([y], |_| false) {
            let node = &graph[value];
            let of = |position: usize| inputs[node.operands[position].index()];
            let keys = match node.op {
                Op::Attention(_) => Some(2),
                Op::MatMul if of(0) != 0 && of(1) != 0 => {
                    Some(graph[node.operands[1]].ty.rank() - 1)
                }
                _ => None,
            };
            if let Some(axis) = keys {
                let queries = node.ty.shape[node.ty.rank() - 2].clone();
                found.extents.push([queries, graph.shape(node.operands[1])[axis].clone()]);
                found.has_cross_attention |=
                    of(0) & !of(1) > 1 && is_projected(graph, node.operands[0]);
            }
            inputs[value.index()] = match node.op {
                Op::Input(..) if node.ty.rank() > 3 => 1,
                Op::Input(..) => 1 << bits.next().expect("they repeat"),
                _ => (0..node.operands.len()).map(of).fold(0, |all, own| all | own),
            };
        }
        found
    }
}

/// Whether `x` is queries, and not the weights that a softmax has made of their scores.
fn is_projected(graph: &Graph, x: Value) -> bool {
    let nearest = graph.ancestors([x], |x| matches!(graph[x].op, Op::MatMul | Op::Attention(_)));
    let last = nearest.into_iter().rfind(|&x| graph[x].op == Op::MatMul && !graph[x].is_constant);
    last.is_none_or(|matmul| graph[graph[matmul].operands[1]].is_constant)
}
