//! Shape arithmetic: evaluating values while the graph is being built.
//!
//! A value is evaluated only when asked for, so only what decides a shape leaves guards.

use graphc_ir::interpret::evaluate;
use graphc_ir::{
    DType, Dim, Function, Node, Op, Reduction, Result, Tensor, Value, collect_fallibly, ensure,
};
use itertools::Itertools;

use crate::Tracer;
use crate::fraction::Fraction;

/// Longer vectors of extents are not followed symbolically.
const MOST_SYMBOLIC_ELEMENTS: usize = 4096;

/// A value's elements at the size hints, and as exact fractions if they depend on symbols.
#[derive(Clone, Debug)]
pub(crate) struct Known {
    at_hints: Tensor,
    symbolic: Option<Vec<Fraction>>,
}

impl Known {
    fn dims(&self) -> Result<Vec<Dim>> {
        match &self.symbolic {
            Some(_) => Ok(self.numerators().cloned().collect()),
            None => collect_fallibly(self.at_hints.to_integers()?.into_iter().map(Dim::from)),
        }
    }

    fn numerators(&self) -> impl Iterator<Item = &Dim> {
        self.symbolic.iter().flatten().map(|fraction| &fraction.numerator)
    }

    /// Its elements, unless their type or their values have no such form.
    fn fractions(&self) -> Result<Option<Vec<Fraction>>> {
        Ok(match (&self.symbolic, self.at_hints.dtype()) {
            (Some(fractions), _) => Some(fractions.clone()),
            (None, dtype) if !is_followed(dtype) => None,
            (None, dtype) if dtype.is_float() => {
                self.at_hints.to_floats()?.into_iter().map(Fraction::of_float).collect()
            }
            (None, _) => Some(self.dims()?.into_iter().map(Fraction::from).collect()),
        })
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
        self.pin_all(known.numerators())?;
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
            symbolic = Some(dims.iter().cloned().map(Fraction::from).collect());
        } else if operands.iter().any(|operand| operand.symbolic.is_some()) {
            if at_hints.elements() <= MOST_SYMBOLIC_ELEMENTS {
                symbolic = self.follow(node, &operands)?;
            }
            if symbolic.is_none() {
                self.pin_all(operands.iter().flat_map(Known::numerators))?;
            }
        }
        let symbolic =
            symbolic.filter(|all| all.iter().any(|x| x.numerator.as_constant().is_none()));
        Ok(Known { at_hints, symbolic })
    }

    /// The node's elements as fractions, if its op is one that shape arithmetic uses.
    fn follow(&mut self, node: &Node, operands: &[Known]) -> Result<Option<Vec<Fraction>>> {
        if !is_followed(node.ty.dtype) {
            return Ok(None);
        }
        Ok(match &node.op {
            Op::Reshape(_)
            | Op::Transpose(_)
            | Op::Broadcast(_)
            | Op::Slice(_)
            | Op::Pad(_)
            | Op::Concat { .. } => self.moved(&node.op, node, operands, &[])?,
            Op::Gather { .. } if operands[1].symbolic.is_none() => {
                self.moved(&node.op, node, &operands[..1], &[&operands[1].at_hints])?
            }
            Op::Reduce { reduction, .. }
                if node.ty.elements() == 1 && !node.ty.dtype.is_float() =>
            {
                let dims = operands[0].dims()?;
                let total: Option<Dim> = match reduction {
                    Reduction::Sum => Some(dims.iter().sum()),
                    Reduction::Product if is_simple(&dims) => Some(dims.iter().product()),
                    _ => None,
                };
                total.map(|total| vec![total.into()])
            }
            &Op::Map(function, dtype) => {
                let spread = Op::Broadcast(node.ty.shape.clone());
                let columns = operands.chunks(1).map(|x| self.moved(&spread, node, x, &[]));
                let Some(columns) = columns.collect::<Result<Option<Vec<_>>>>()? else {
                    return Ok(None);
                };
                let has_floats =
                    dtype.is_float() || operands.iter().any(|x| x.at_hints.dtype().is_float());
                let apply = |i: usize| {
                    let row = columns.iter().map(|column| column[i].clone());
                    if has_floats {
                        return self.apply_to_floats(function, dtype, &row.collect_vec());
                    }
                    let dims = row.map(|whole| whole.numerator).collect_vec();
                    self.apply(function, dtype, &dims).map(Fraction::from)
                };
                (0..columns[0].len()).map(apply).collect()
            }
            _ => None,
        })
    }

    /// Applies a movement op to fractions, by running it on their positions.
    fn moved(
        &self,
        op: &Op,
        node: &Node,
        moving: &[Known],
        rest: &[&Tensor],
    ) -> Result<Option<Vec<Fraction>>> {
        let (mut pool, mut positions) = (Vec::new(), Vec::new());
        for operand in moving {
            let Some(fractions) = operand.fractions()? else { return Ok(None) };
            let first = pool.len() as i64;
            positions.push(Tensor::from_integers(DType::I64, operand.at_hints.shape(), first..)?);
            pool.extend(fractions);
        }
        let operands: Vec<_> = positions.iter().chain(rest.iter().copied()).collect();
        let ty = graphc_ir::Type::new(DType::I64, &node.ty.shape);
        let moved = evaluate(op, &operands, &ty, self.graph().extents().symbols())?;
        Ok(Some(moved.to_integers()?.into_iter().map(|at| pool[at as usize].clone()).collect()))
    }

    /// A function of integers, if a polynomial can stand for its result.
    pub(crate) fn apply(
        &mut self,
        function: Function,
        dtype: DType,
        operands: &[Dim],
    ) -> Option<Dim> {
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

fn is_followed(dtype: DType) -> bool {
    matches!(dtype, DType::I64 | DType::I32 | DType::Bool | DType::F32 | DType::F64)
}

/// Whether a product of these is sure to stay small.
fn is_simple(dims: &[Dim]) -> bool {
    dims.iter().fold(1_usize, |n, dim| n.saturating_mul(dim.complexity().max(1))) <= 64
}
