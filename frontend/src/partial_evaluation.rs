//! Shape arithmetic: evaluating values while the graph is being built.
//!
//! A value is evaluated only when asked for, so only what decides a shape leaves guards.

use graphc_ir::interpret::evaluate;
use graphc_ir::{
    DType, Dim, Function, Node, Op, Reduction, Result, Tensor, Value, collect_fallibly, ensure,
};
use itertools::Itertools;

use crate::Tracer;
use crate::emit::{flattened, pick};
use crate::fraction::Fraction;
use crate::graph_breaks::element_name;

/// Longer vectors of extents are not followed symbolically.
const MOST_SYMBOLIC_ELEMENTS: usize = 4096;

/// Longer vectors of integers from data are specialised on, and give no symbols.
const MOST_NEW_SYMBOLS: usize = 64;

/// A value's elements at the size hints, and as exact fractions if they depend on symbols.
#[derive(Clone, Debug)]
pub(crate) struct Known {
    at_hints: Tensor,
    symbolic: Option<Vec<Fraction>>,
    /// The extents that it depends on in a way that no fraction can say.
    rests_on: Vec<Dim>,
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
    /// Whether the elements of `value` depend on those of an input, or on a loop or a branch.
    pub fn depends_on_data(&self, value: Value) -> bool {
        self.unknown_ancestors(value).any(|value| self.graph()[value].op.needs_a_run())
    }

    fn unknown_ancestors(&self, value: Value) -> impl Iterator<Item = Value> {
        let is_settled = |value| self.graph()[value].is_constant || self.known.contains_key(&value);
        self.graph().ancestors([value], is_settled).into_iter().filter(move |&x| !is_settled(x))
    }

    /// Whether the inputs' shapes decide `value`, under guards that other calls are likely to meet.
    pub fn is_decided(&mut self, value: Value) -> Result<bool> {
        let is_trip = |symbol: &_| self.sites.trips.iter().any(|(_, index)| index == symbol);
        let varies = |dim: &Dim| self.is_from_data(dim) || dim.mentions(&is_trip);
        let is_settled = |value| self.graph()[value].is_constant || self.known.contains_key(&value);
        let is_open = |value: Value| match self.known.get(&value) {
            Some(known) => known.numerators().chain(&known.rests_on).any(varies),
            None => {
                self.graph()[value].op.needs_a_run()
                    || self.graph()[value].dims().iter().any(varies)
            }
        };
        let is_open = self.graph().ancestors([value], is_settled).into_iter().any(is_open);
        Ok(!is_open && self.know(value, false)?.rests_on.is_empty())
    }

    /// The elements of an integer value, in terms of the symbolic dimensions.
    ///
    /// Those that depend on data are new dimensions, which may take a graph break as
    /// [`contents`](Self::contents) does. So are those that no polynomial gives.
    pub fn integers(&mut self, value: Value) -> Result<Vec<Dim>> {
        let ty = &self.graph()[value].ty;
        ensure!(!ty.dtype.is_float(), Invalid, "integers are needed, not {ty}");
        for source in self.sources_in_data(value) {
            self.read_integers(source)?;
        }
        let known = self.know(value, true)?;
        self.pin_all(&known.rests_on)?;
        let (count, most) = (known.at_hints.elements(), self.graph().limits().folding);
        ensure!(count <= most / size_of::<Dim>(), Limit, "a shape depends on {count} integers");
        known.dims()
    }

    /// The elements of `value`. Symbolic dimensions that they depend on are pinned.
    ///
    /// If they depend on data that no earlier segment has computed, the graph breaks here: the
    /// error must be passed on, and the graph is built again once the data exists.
    pub fn contents(&mut self, value: Value) -> Result<Tensor> {
        let known = self.know(value, false)?;
        self.pin_all(known.numerators().chain(&known.rests_on))?;
        Ok(known.at_hints)
    }

    fn pin_all<'a>(&mut self, dims: impl IntoIterator<Item = &'a Dim>) -> Result<()> {
        dims.into_iter().try_for_each(|dim| self.extents().pin(dim).map(drop))
    }

    /// Whether `value` is a few integers, of a type that shape arithmetic is followed in.
    pub(crate) fn is_short_list(&self, value: Value) -> bool {
        let ty = &self.graph()[value].ty;
        matches!(ty.dtype, DType::I64 | DType::I32)
            && ty.elements().as_usize().is_some_and(|count| count <= MOST_NEW_SYMBOLS)
    }

    /// Whether `value` only puts short lists together.
    pub fn joins_lists(&self, value: Value) -> bool {
        let Node { op, operands, .. } = &self.graph()[value];
        matches!(op, Op::Concat { .. } | Op::Reshape(_) | Op::Map(Function::Cast, _))
            && operands.iter().all(|&x| self.is_short_list(x))
    }

    /// The short lists from data that `value` is put together from.
    fn sources_in_data(&self, value: Value) -> Vec<Value> {
        let is_whole = |x: Value| !self.joins_lists(x) || self.known.contains_key(&x);
        let mut sources = self.graph().ancestors([value], is_whole);
        sources.retain(|&x| is_whole(x) && self.is_short_list(x) && self.depends_on_data(x));
        sources
    }

    /// Gives each element of a short list from data a symbol. A body can't break the graph, so there
    /// they are guessed not to be negative.
    fn read_integers(&mut self, list: Value) -> Result<()> {
        if !self.depends_on_data(list) {
            return Ok(());
        }
        let name = self.sites.next_name("data");
        let dims = match self.sites.depth {
            0 => self.break_for_integers(&name, list)?,
            _ => self
                .each_element(list, |b, at, x| b.bind(element_name(&name, at), x, b.guess(None)))?,
        };
        self.know_as(list, dims)
    }

    /// Gives each element of a short list a symbol, whose hint is that element of `at_hints`.
    fn name_integers(&mut self, list: Value, at_hints: &[i64]) -> Result<()> {
        let name = self.sites.next_name("sizes");
        let dims = match (0..at_hints.len()).any(|at| self.is_demoted(&element_name(&name, at))) {
            true => self.break_for_integers(&name, list)?,
            false => self.each_element(list, |b, at, x| {
                b.bind_exactly(element_name(&name, at), x, at_hints[at])
            })?,
        };
        self.know_as(list, dims)
    }

    fn each_element(
        &mut self,
        list: Value,
        mut name: impl FnMut(&mut Self, usize, Value) -> Result<Dim>,
    ) -> Result<Vec<Dim>> {
        let list = flattened(self, list).and_then(|list| self.cast(list, DType::I64))?;
        let count = self.shape(list)[0].constant_term() as usize;
        (0..count).map(|at| pick(self, list, 0, at).and_then(|x| name(self, at, x))).collect()
    }

    /// Records that the elements of `value`, whose shape is constant, are `dims`.
    pub(crate) fn know_as(&mut self, value: Value, dims: Vec<Dim>) -> Result<()> {
        let (ty, extents) = (&self.graph()[value].ty, self.graph().extents());
        let shape = ty.shape_at(extents.symbols()).unwrap_or_default();
        let at_hints =
            Tensor::from_integers(ty.dtype, &shape, dims.iter().map(|x| extents.hint(x)))?;
        let is_symbolic = dims.iter().any(|dim| dim.as_constant().is_none());
        let symbolic = is_symbolic.then(|| dims.into_iter().map(Fraction::from).collect());
        self.known.insert(value, Known { at_hints, symbolic, rests_on: Vec::new() });
        Ok(())
    }

    /// Evaluates `wanted`. If it `names_integers`, those that no polynomial gives get symbols.
    fn know(&mut self, wanted: Value, names_integers: bool) -> Result<Known> {
        if self.depends_on_data(wanted) {
            let at_hints = self.break_for_contents(wanted)?;
            self.pin_all(&self.shape(wanted))?;
            self.known.insert(wanted, Known { at_hints, symbolic: None, rests_on: Vec::new() });
        }
        for value in self.graph().ancestors([wanted], |value| self.known.contains_key(&value)) {
            if !self.known.contains_key(&value) {
                let known = self.evaluate(&self.graph()[value].clone())?;
                self.known.insert(value, known);
            }
            let known = &self.known[&value];
            if names_integers && !known.rests_on.is_empty() && self.is_short_list(value) {
                let at_hints = known.at_hints.to_integers()?;
                if at_hints.iter().all(|&integer| integer >= 0) {
                    self.name_integers(value, &at_hints)?;
                }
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
        let mut rests_on =
            Vec::from_iter(operands.iter().flat_map(|x| &x.rests_on).unique().cloned());
        let mut symbolic = None;
        if let Op::Extents(dims) = &node.op {
            symbolic = Some(dims.iter().cloned().map(Fraction::from).collect());
        } else if operands.iter().any(|operand| operand.symbolic.is_some()) {
            if rests_on.is_empty() && at_hints.elements() <= MOST_SYMBOLIC_ELEMENTS {
                symbolic = self.follow(node, &operands)?;
            }
            if symbolic.is_none() {
                let dims = operands.iter().flat_map(Known::numerators);
                rests_on.extend(dims.filter(|dim| dim.as_constant().is_none()).cloned());
            }
        }
        let symbolic =
            symbolic.filter(|all| all.iter().any(|x| x.numerator.as_constant().is_none()));
        Ok(Known { at_hints, symbolic, rests_on })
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
        if let (Function::Min | Function::Max, [a, b]) = (function, operands) {
            return if function == Function::Min { self.min(a, b) } else { self.max(a, b) }.ok();
        }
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
        let is_copy = function == Function::Select;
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
