//! Shape arithmetic: evaluating values while the graph is being built.
//!
//! A value is evaluated only when asked for, so only what decides a shape leaves guards.

use graphc_ir::interpret::evaluate;
use graphc_ir::{
    DType, Dim, Function, Node, Op, Reduction, Result, Tensor, Value, collect_fallibly, ensure,
};

use crate::Tracer;

/// Longer vectors of extents are not followed symbolically.
const MOST_SYMBOLIC_ELEMENTS: usize = 4096;

/// A value's elements at the size hints, and as polynomials if they depend on symbols.
#[derive(Clone, Debug)]
pub(crate) struct Known {
    at_hints: Tensor,
    symbolic: Option<Vec<Dim>>,
}

impl Known {
    fn dims(&self) -> Result<Vec<Dim>> {
        match &self.symbolic {
            Some(dims) => Ok(dims.clone()),
            None => collect_fallibly(self.at_hints.to_integers()?.into_iter().map(Dim::from)),
        }
    }
}

impl Tracer {
    /// Whether the elements of `value` depend on those of an input.
    pub fn depends_on_data(&self, value: Value) -> bool {
        let is_settled = |value| self.graph()[value].is_constant || self.known.contains_key(&value);
        let ancestors = self.graph().ancestors([value], is_settled);
        ancestors.into_iter().any(|value| matches!(self.graph()[value].op, Op::Input(..)))
    }

    /// The elements of an integer value, in terms of the symbolic dimensions.
    ///
    /// Like [`contents`](Self::contents), it breaks the graph if they depend on data.
    pub fn integers(&mut self, value: Value) -> Result<Vec<Dim>> {
        let ty = &self.graph()[value].ty;
        ensure!(!ty.dtype.is_float(), Invalid, "integers are needed, not {ty}");
        let known = self.know(value)?;
        let (count, most) = (known.at_hints.elements(), self.graph().limits().folding);
        ensure!(count <= most / size_of::<Dim>(), Limit, "a shape depends on {count} integers");
        known.dims()
    }

    /// The elements of `value`. Symbolic dimensions that they depend on are pinned.
    ///
    /// If they depend on data that no earlier segment has computed, the graph breaks here: the
    /// error must be passed on, and the graph is built again once the data exists.
    pub fn contents(&mut self, value: Value) -> Result<Tensor> {
        let known = self.know(value)?;
        self.pin_all(known.symbolic.iter().flatten())?;
        Ok(known.at_hints)
    }

    fn pin_all<'a>(&mut self, dims: impl IntoIterator<Item = &'a Dim>) -> Result<()> {
        dims.into_iter().try_for_each(|dim| self.extents().pin(dim).map(drop))
    }

    fn know(&mut self, wanted: Value) -> Result<Known> {
        if self.depends_on_data(wanted) {
            let at_hints = self.break_for_contents(wanted)?;
            self.pin_all(&self.shape(wanted))?;
            self.known.insert(wanted, Known { at_hints, symbolic: None });
        }
        for value in self.graph().ancestors([wanted], |value| self.known.contains_key(&value)) {
            if !self.known.contains_key(&value) {
                let known = self.evaluate(&self.graph()[value].clone())?;
                self.known.insert(value, known);
            }
        }
        Ok(self.known[&wanted].clone())
    }

    fn evaluate(&mut self, node: &Node) -> Result<Known> {
        self.pin_all(&node.ty.shape)?;
        let (bytes, most) =
            (self.graph().extents().hint(&node.ty.bytes()), self.graph().limits().folding);
        ensure!(bytes as u64 <= most as u64, Limit, "a shape depends on all of a {}", node.ty);
        if !matches!(node.op, Op::Extents(_)) {
            node.op.map_dims(|dim| self.extents().pin(dim).map_or_else(|_| dim.clone(), Dim::from));
        }

        let operands: Vec<_> = node.operands.iter().map(|x| self.known[x].clone()).collect();
        let tensors: Vec<_> = operands.iter().map(|operand| &operand.at_hints).collect();
        let at_hints = evaluate(&node.op, &tensors, &node.ty, self.graph().extents().symbols())?;
        let mut symbolic = None;
        if let Op::Extents(dims) = &node.op {
            symbolic = Some(dims.clone());
        } else if operands.iter().any(|operand| operand.symbolic.is_some()) {
            if at_hints.elements() <= MOST_SYMBOLIC_ELEMENTS {
                symbolic = self.follow(node, &operands)?;
            }
            if symbolic.is_none() {
                self.pin_all(
                    operands.iter().flat_map(|operand| operand.symbolic.iter().flatten()),
                )?;
            }
        }
        let symbolic = symbolic.filter(|dims| dims.iter().any(|dim| dim.as_constant().is_none()));
        Ok(Known { at_hints, symbolic })
    }

    /// The node's elements as polynomials, if its op is one that shape arithmetic uses.
    fn follow(&mut self, node: &Node, operands: &[Known]) -> Result<Option<Vec<Dim>>> {
        let is_exact = |dtype| matches!(dtype, DType::I64 | DType::I32 | DType::Bool);
        if !is_exact(node.ty.dtype) || !operands.iter().all(|x| is_exact(x.at_hints.dtype())) {
            return Ok(None);
        }
        Ok(match &node.op {
            Op::Reshape(_)
            | Op::Transpose(_)
            | Op::Broadcast(_)
            | Op::Slice(_)
            | Op::Pad(_)
            | Op::Concat { .. } => Some(self.moved(&node.op, node, operands, &[])?),
            Op::Gather { .. } if operands[1].symbolic.is_none() => {
                Some(self.moved(&node.op, node, &operands[..1], &[&operands[1].at_hints])?)
            }
            Op::Reduce { reduction, .. } if node.ty.elements() == 1 => {
                let dims = operands[0].dims()?;
                match reduction {
                    Reduction::Sum => Some(vec![dims.iter().sum()]),
                    Reduction::Product if is_simple(&dims) => Some(vec![dims.iter().product()]),
                    _ => None,
                }
            }
            &Op::Map(function, dtype) => {
                let spread = Op::Broadcast(node.ty.shape.clone());
                let columns = operands.chunks(1).map(|x| self.moved(&spread, node, x, &[]));
                let columns = columns.collect::<Result<Vec<_>>>()?;
                let at = |i: usize| columns.iter().map(|x| x[i].clone()).collect::<Vec<_>>();
                (0..columns[0].len()).map(|i| self.apply(function, dtype, &at(i))).collect()
            }
            _ => None,
        })
    }

    /// Applies a movement op to polynomials, by running it on their positions.
    fn moved(&self, op: &Op, node: &Node, moving: &[Known], rest: &[&Tensor]) -> Result<Vec<Dim>> {
        let (mut pool, mut positions) = (Vec::new(), Vec::new());
        for operand in moving {
            let first = pool.len() as i64;
            positions.push(Tensor::from_integers(DType::I64, operand.at_hints.shape(), first..)?);
            pool.extend(operand.dims()?);
        }
        let operands: Vec<_> = positions.iter().chain(rest.iter().copied()).collect();
        let ty = graphc_ir::Type::new(DType::I64, &node.ty.shape);
        let moved = evaluate(op, &operands, &ty, self.graph().extents().symbols())?;
        Ok(moved.to_integers()?.into_iter().map(|at| pool[at as usize].clone()).collect())
    }

    fn apply(&mut self, function: Function, dtype: DType, operands: &[Dim]) -> Option<Dim> {
        let extents = self.extents();
        let truth = |holds: bool| Dim::from(i64::from(holds));
        let result = match (function, operands) {
            _ if !is_simple(operands) => return None,
            (Function::Cast, [x]) if dtype == DType::Bool => truth(!extents.equal(x, &Dim::ZERO)),
            (Function::Cast, [x]) => x.clone(),
            (Function::Neg, [x]) => -x,
            (Function::Abs, [x]) => extents.max(x, &-x),
            (Function::Add, [a, b]) => a + b,
            (Function::Sub, [a, b]) => a - b,
            (Function::Mul, [a, b]) => a * b,
            (Function::Div, [a, b]) => extents.divide(a, b).ok()?,
            (Function::Rem, [a, b]) => a - extents.divide(a, b).ok()? * b,
            (Function::Min, [a, b]) => extents.min(a, b),
            (Function::Max, [a, b]) => extents.max(a, b),
            (Function::Equal, [a, b]) => truth(extents.equal(a, b)),
            (Function::Less, [a, b]) => truth(!extents.at_most(b, a)),
            (Function::LessEqual, [a, b]) => truth(extents.at_most(a, b)),
            (Function::Not, [x]) if dtype == DType::Bool => truth(*x == 0),
            (Function::And, [a, b]) if dtype == DType::Bool => a * b,
            (Function::Or, [a, b]) if dtype == DType::Bool => truth(a + b != 0),
            (Function::Xor, [a, b]) if dtype == DType::Bool => truth(a != b),
            (Function::Select, [condition, a, b]) => if *condition == 0 { b } else { a }.clone(),
            _ => return None,
        };
        // Polynomials don't wrap, so they stand for the integers only while those don't either.
        let (low, high) = if dtype == DType::I32 { dtype.range()? } else { (-1 << 62, 1 << 62) };
        let is_copy = matches!(function, Function::Select | Function::Min | Function::Max);
        let mut within = |low: i128, high: i128| {
            let value = i128::from(extents.hint(&result));
            (low..=high).contains(&value)
                && (dtype != DType::I32
                    || extents.at_most(&(low as i64).into(), &result)
                        && extents.at_most(&result, &(high as i64).into()))
        };
        (is_copy || within(low, high)).then_some(result)
    }
}

/// Whether a product of these is sure to stay small.
fn is_simple(dims: &[Dim]) -> bool {
    dims.iter().fold(1_usize, |n, dim| n.saturating_mul(dim.complexity().max(1))) <= 64
}
