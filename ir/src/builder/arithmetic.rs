//! Building the ops that compute.

use super::Builder;
use crate::{DType, Dim, Function, Op, Reduction, Result, Shape, Value, ensure};

impl Builder {
    /// Applies a function that is no conversion.
    pub fn map(&mut self, function: Function, operands: &[Value]) -> Result<Value> {
        let dtypes: Vec<_> = operands.iter().map(|&operand| self.dtype(operand)).collect();
        let dtype = function.result_type(function.subject(&dtypes)?);
        let mut shape = Shape::new();
        for &operand in operands {
            shape = self.broadcast_shapes(&shape, &self.shape(operand))?;
        }
        let aligned = operands.iter().map(|&operand| self.aligned_to(operand, &shape));
        let aligned = aligned.collect::<Result<Vec<_>>>()?;
        self.add(Op::Map(function, dtype), &aligned)
    }

    /// Applies a function to `x` and a number of the same type.
    pub fn map_with(&mut self, function: Function, x: Value, number: f64) -> Result<Value> {
        let number = self.scalar(self.dtype(x), number)?;
        self.map(function, &[x, number])
    }

    /// Converts `x` to another type.
    pub fn cast(&mut self, x: Value, dtype: DType) -> Result<Value> {
        if self.dtype(x) == dtype { Ok(x) } else { self.add(Op::Map(Function::Cast, dtype), &[x]) }
    }

    /// Reduces `axes`, given in any order, to extent 1.
    pub fn reduce(&mut self, reduction: Reduction, x: Value, axes: &[usize]) -> Result<Value> {
        let axes: Vec<_> = itertools::sorted(axes).copied().collect();
        if axes.is_empty() { Ok(x) } else { self.add(Op::Reduce { reduction, axes }, &[x]) }
    }

    /// The sum over `axes`, which keep extent 1, divided by the number of its terms.
    pub fn mean(&mut self, x: Value, axes: &[usize]) -> Result<Value> {
        let sum = self.reduce(Reduction::Sum, x, axes)?;
        let count: Dim = axes.iter().map(|&axis| &self.graph.shape(x)[axis]).product();
        let count = self.extent(&count, self.dtype(x))?;
        self.map(Function::Div, &[sum, count])
    }

    /// NumPy's `matmul`, in the operands' accumulator type.
    pub fn matmul(&mut self, a: Value, b: Value) -> Result<Value> {
        self.matmul_with_zeros(a, b, None)
    }

    /// The integer in the low `bits` of each byte, with a sign if the bytes are `i8`.
    pub fn low_bits(&mut self, bytes: Value, bits: usize) -> Result<Value> {
        if bits == 8 {
            return Ok(bytes);
        }
        let field = self.map_with(Function::And, bytes, f64::from((1 << bits) - 1))?;
        if self.dtype(bytes) == DType::U8 {
            return Ok(field);
        }
        let sign = f64::from(1 << (bits - 1));
        let flipped = self.map_with(Function::Xor, field, sign)?;
        self.map_with(Function::Sub, flipped, sign)
    }

    /// NumPy's `matmul` of integers less their zero points, each of which broadcasts to its
    /// operand seen as a matrix, and does not vary along K.
    pub fn matmul_with_zeros(
        &mut self,
        a: Value,
        b: Value,
        zeros: Option<[Value; 2]>,
    ) -> Result<Value> {
        let (a_type, b_type) = (self.graph[a].ty.clone(), self.graph[b].ty.clone());
        let (mut a_shape, mut b_shape) = (a_type.shape.clone(), b_type.shape.clone());
        ensure!(a_type.rank().min(b_type.rank()) > 0, Invalid, "a scalar is no matrix");
        if a_type.rank() == 1 {
            a_shape.insert(0, Dim::ONE);
        }
        if b_type.rank() == 1 {
            b_shape.push(Dim::ONE);
        }
        let a_matrix = a_shape.split_off(a_shape.len() - 2);
        let mut b_matrix = b_shape.split_off(b_shape.len() - 2);
        let fits = self.extents().equal(&a_matrix[1], &b_matrix[0]);
        ensure!(fits, Invalid, "{a_type} can't be multiplied by {b_type}");
        b_matrix[0] = a_matrix[1].clone();

        let batch = self.broadcast_shapes(&a_shape, &b_shape)?;
        let a = self.reshape(a, &[&a_shape[..], &a_matrix].concat())?;
        let a = self.aligned_to(a, &[&batch[..], &a_matrix].concat())?;
        let mut b = self.reshape(b, &[&b_shape[..], &b_matrix].concat())?;
        if !b_shape.is_empty() {
            b = self.aligned_to(b, &[&batch[..], &b_matrix].concat())?;
        }
        let mut operands = vec![a, b];
        for (zero, operand) in zeros.into_iter().flatten().zip([a, b]) {
            operands.push(self.aligned_to(zero, &self.shape(operand))?);
        }
        let result = self.add(Op::MatMul, &operands)?;

        let mut shape = batch;
        shape.extend((a_type.rank() > 1).then(|| a_matrix[0].clone()));
        shape.extend((b_type.rank() > 1).then(|| b_matrix[1].clone()));
        self.reshape(result, &shape)
    }
}
