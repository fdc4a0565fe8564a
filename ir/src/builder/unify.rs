//! Operands whose extents must be equal, but are spelled with different symbols.

use super::Builder;
use crate::{Dim, Op, Result, Shape, Value};

/// An operand's position, and one of its axes.
type Axis = (usize, usize);

impl Builder {
    /// As [`add`](Self::add), but symbolic extents that meet need only be equal under a guard.
    pub fn add_unified(&mut self, op: Op, operands: &[Value]) -> Result<Value> {
        let mut shapes: Vec<Shape> = operands.iter().map(|&x| self.shape(x)).collect();
        let target = if let Op::Broadcast(shape) = &op { &shape[..] } else { &[] };
        for (index, axes) in meeting_axes(&op, &shapes).into_iter().enumerate() {
            let mut first = target.get(index).cloned();
            for (operand, axis) in axes {
                let dim = shapes.get_mut(operand).and_then(|shape| shape.get_mut(axis));
                if let Some(dim) = dim.filter(|dim| dim.as_constant().is_none()) {
                    let first: &Dim = first.get_or_insert_with(|| dim.clone());
                    if first.as_constant().is_none() && self.extents().equal(first, dim) {
                        *dim = first.clone();
                    }
                }
            }
        }
        let unified = operands.iter().zip(&shapes).map(|(&x, shape)| self.reshape(x, shape));
        let unified = unified.collect::<Result<Vec<_>>>()?;
        self.add(op, &unified)
    }
}

/// The sets of axes whose extents the typing rule of `op` compares. Some may not exist.
fn meeting_axes(op: &Op, shapes: &[Shape]) -> Vec<Vec<Axis>> {
    let rank_of = |operand: usize| shapes.get(operand).map_or(0, Vec::len);
    let rank = (0..shapes.len()).map(rank_of).max().unwrap_or(0);
    let across = |axis| Vec::from_iter((0..shapes.len()).map(|operand| (operand, axis)));
    let from_end = |operand, back| (operand, rank_of(operand).wrapping_sub(back));
    match *op {
        Op::Map(..) | Op::Row(_) | Op::Broadcast(_) => (0..rank).map(across).collect(),
        Op::Concat { axis } => (0..rank).filter(|&own| own != axis).map(across).collect(),
        Op::MatMul => {
            let batch = (0..rank_of(1).saturating_sub(2)).map(across);
            // The operands and then their zero points, along K, M and N.
            let matrix = [[(0, 1), (1, 2)], [(0, 2), (2, 2)], [(1, 1), (3, 1)]];
            batch.chain(matrix.map(|set| set.map(|(x, back)| from_end(x, back)).into())).collect()
        }
        Op::Attention(_) => {
            let (queries, keys) = (vec![(0, 2), (3, 2)], vec![(1, 2), (2, 2), (3, 3)]);
            vec![(0..4).map(|x| (x, 0)).collect(), queries, keys, vec![(0, 3), (1, 3)]]
        }
        Op::Scatter { .. } => {
            let rest = (1..rank).map(|axis| vec![(0, axis), (2, axis)]);
            rest.chain([vec![(1, 0), (2, 0)]]).collect()
        }
        // For any other op, a reshape states the equality.
        _ => Vec::new(),
    }
}
