//! Building the ops that only move elements.

use super::Builder;
use crate::{Dim, List, Op, Result, Shape, Span, Value, ensure};

impl Builder {
    /// `x` in another shape.
    pub fn reshape(&mut self, x: Value, shape: &[Dim]) -> Result<Value> {
        let node = &self.graph[x];
        if node.ty.shape == shape {
            return Ok(x);
        }
        match (&node.op, shape.iter().map(Dim::as_usize).collect::<Option<Vec<_>>>()) {
            (Op::Constant(constant), Some(shape)) => self.constant(constant.reshaped(&shape)?),
            (Op::Reshape(_), _) if self.graph.shape(node.operands[0]) == shape => {
                Ok(node.operands[0])
            }
            (Op::Reshape(_), _) => self.add(Op::Reshape(shape.to_vec()), &[node.operands[0]]),
            _ => self.add(Op::Reshape(shape.to_vec()), &[x]),
        }
    }

    /// `x` with leading axes of extent 1, up to `rank`.
    pub fn with_rank(&mut self, x: Value, rank: usize) -> Result<Value> {
        let ones = vec![Dim::ONE; rank.saturating_sub(self.rank(x))];
        self.reshape(x, &[ones, self.shape(x)].concat())
    }

    /// `x` with its axis `permutation[i]` as axis `i`.
    pub fn transpose(&mut self, x: Value, permutation: &[usize]) -> Result<Value> {
        if permutation.iter().copied().eq(0..self.rank(x)) {
            return Ok(x);
        }
        self.add(Op::Transpose(permutation.to_vec()), &[x])
    }

    /// `x` with axis `from` moved to position `to`.
    pub fn move_axis(&mut self, x: Value, from: usize, to: usize) -> Result<Value> {
        let rank = self.rank(x);
        ensure!(
            from.max(to) < rank,
            Invalid,
            "a tensor of rank {rank} has no axis {}",
            from.max(to)
        );
        let mut permutation: Vec<_> = (0..rank).filter(|&axis| axis != from).collect();
        permutation.insert(to, from);
        self.transpose(x, &permutation)
    }

    /// The shape that `a` and `b` broadcast to, by NumPy's rule.
    pub fn broadcast_shapes(&mut self, a: &[Dim], b: &[Dim]) -> Result<Shape> {
        let (long, short) = if a.len() >= b.len() { (a, b) } else { (b, a) };
        let mut shape = long.to_vec();
        let extents = self.extents();
        for (own, other) in shape.iter_mut().rev().zip(short.iter().rev()) {
            let keeps_own = *other == 1
                || (*own != 1 && (extents.equal(own, other) || extents.equal(other, &Dim::ONE)));
            if !keeps_own {
                let is_one = extents.equal(own, &Dim::ONE);
                ensure!(is_one, Invalid, "{} and {} do not broadcast", List(a), List(b));
                *own = other.clone();
            }
        }
        Ok(shape)
    }

    /// `x` in the form that broadcasts to `shape` within the IR, without being repeated.
    pub fn aligned_to(&mut self, x: Value, shape: &[Dim]) -> Result<Value> {
        let own = self.shape(x);
        if own.is_empty() {
            return Ok(x);
        }
        let mut aligned = vec![Dim::ONE; shape.len()];
        let mut fits = own.len() <= shape.len();
        for ((new, own), wanted) in
            aligned.iter_mut().rev().zip(own.iter().rev()).zip(shape.iter().rev())
        {
            if *own != 1 && self.extents().equal(own, wanted) {
                *new = wanted.clone();
            } else {
                fits &= self.extents().equal(own, &Dim::ONE);
            }
        }
        ensure!(fits, Invalid, "{} does not broadcast to {}", List(&own), List(shape));
        self.reshape(x, &aligned)
    }

    /// `x` repeated to fill `shape`.
    pub fn broadcast(&mut self, x: Value, shape: &[Dim]) -> Result<Value> {
        let x = self.aligned_to(x, shape)?;
        if self.graph.shape(x) == shape {
            Ok(x)
        } else {
            self.add(Op::Broadcast(shape.to_vec()), &[x])
        }
    }

    /// NumPy's `repeat`: `x` with each element along an axis there `times` in a row.
    pub fn repeat(&mut self, x: Value, axis: usize, times: Dim) -> Result<Value> {
        let mut shape = self.shape(x);
        ensure!(axis < shape.len(), Invalid, "{} has no axis {axis}", self.graph[x].ty);
        shape.insert(axis + 1, Dim::ONE);
        let x = self.reshape(x, &shape)?;
        shape[axis + 1] = times;
        let x = self.broadcast(x, &shape)?;
        let times = shape.remove(axis + 1);
        shape[axis] = &shape[axis] * times;
        self.reshape(x, &shape)
    }

    /// One span of each axis of `x`.
    pub fn slice(&mut self, x: Value, spans: Vec<Span>) -> Result<Value> {
        if spans.iter().cloned().eq(self.graph.shape(x).iter().map(Span::whole)) {
            return Ok(x);
        }
        self.add(Op::Slice(spans), &[x])
    }

    /// One span of one axis of `x`.
    pub fn slice_axis(&mut self, x: Value, axis: usize, span: Span) -> Result<Value> {
        let mut spans: Vec<_> = self.graph.shape(x).iter().map(Span::whole).collect();
        ensure!(axis < spans.len(), Invalid, "{} has no axis {axis}", self.graph[x].ty);
        spans[axis] = span;
        self.slice(x, spans)
    }

    /// `x` with `fill` before and after each axis.
    pub fn pad(&mut self, x: Value, widths: Vec<(Dim, Dim)>, fill: Value) -> Result<Value> {
        if widths == vec![(Dim::ZERO, Dim::ZERO); self.rank(x)] {
            return Ok(x);
        }
        self.add(Op::Pad(widths), &[x, fill])
    }

    /// `parts` joined along an axis. Those that are empty along it are left out.
    pub fn concat(&mut self, parts: &[Value], axis: usize) -> Result<Value> {
        ensure!(!parts.is_empty(), Invalid, "there is nothing to join");
        let mut shape = self.shape(parts[0]);
        let mut kept = Vec::new();
        for &part in parts {
            let own = self.shape(part);
            let mut fits = axis < own.len() && own.len() == shape.len();
            if fits {
                shape[axis] = own[axis].clone();
                fits = own.iter().zip(&shape).all(|(a, b)| self.extents().equal(a, b));
            }
            let (first, other) = (&self.graph[parts[0]].ty, &self.graph[part].ty);
            fits &= first.dtype == other.dtype;
            ensure!(fits, Invalid, "{first} and {other} can't be joined along axis {axis}");
            if own[axis] != 0 {
                kept.push(self.reshape(part, &shape)?);
            }
        }
        match kept[..] {
            [] => Ok(parts[0]),
            [only] => Ok(only),
            _ => self.add(Op::Concat { axis }, &kept),
        }
    }
}
