//! Building positions, and moving rows by them.

use super::Builder;
use crate::{DType, Dim, Function, Op, Reduction, Result, Span, Value, ensure};

impl Builder {
    /// `0, 1, 2, ..` along one of `rank` axes.
    pub fn iota(&mut self, extent: &Dim, axis: usize, rank: usize) -> Result<Value> {
        ensure!(axis < rank, Invalid, "a tensor of rank {rank} has no axis {axis}");
        let mut shape = vec![Dim::ONE; rank];
        shape[axis] = extent.clone();
        let integers = self.add(Op::Iota(extent.clone()), &[])?;
        self.reshape(integers, &shape)
    }

    /// The row-major positions of the true elements of `flags`, of which there are `count`.
    pub fn positions_of(&mut self, flags: Value, count: &Dim) -> Result<Value> {
        let all = self.graph[flags].ty.elements();
        let flags = self.reshape(flags, std::slice::from_ref(&all))?;
        let ones = self.cast(flags, DType::I64)?;
        let ranks = self.add(Op::Scan { reduction: Reduction::Sum, axis: 0 }, &[ones])?;
        // The false ones all go to an extra first place.
        let places = self.map(Function::Mul, &[ranks, ones])?;
        let positions = self.add(Op::Iota(all), &[])?;
        let found = self.spread(positions, places, &(count + 1))?;
        self.slice(found, vec![Span::new(1, count)])
    }

    /// `extent` rows of zeros, with each row of `x` at its index.
    pub fn spread(&mut self, x: Value, indices: Value, extent: &Dim) -> Result<Value> {
        let (mut shape, zero) = (self.shape(x), self.scalar(self.dtype(x), 0.0)?);
        shape[0] = extent.clone();
        let zeros = self.broadcast(zero, &shape)?;
        self.add(Op::Scatter { combine: None }, &[zeros, indices, x])
    }
}
