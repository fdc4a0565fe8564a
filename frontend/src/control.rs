//! Tracing loops and branches as ops.

use std::collections::BTreeMap;

use graphc_ir::{Control, DType, Dim, Flow, Op, Result, Symbol, Type, Value, ensure};

use crate::Tracer;
use crate::body::Extracted;
use crate::emit::{filled, known_integer, single};
use crate::excess_precision::boundary_type;

/// What one trip of a loop gives.
#[derive(Default)]
pub struct Trip {
    /// The values for the next trip.
    pub carried: Vec<Value>,
    /// Values that are stacked over all trips.
    pub collected: Vec<Value>,
    /// A bool that ends the loop once it is false.
    pub goes_on: Option<Value>,
    /// The positions of the carried values that it only writes. Not even their types matter to it.
    pub ignored: Vec<usize>,
}

/// What tracing a body has shown of one carried value.
#[derive(Clone)]
struct Carried {
    initial: Value,
    /// For each axis that changes from trip to trip, its size hint.
    changing: BTreeMap<usize, i64>,
    /// Whether it starts with rank 0, and has the shape `[1]` after that.
    is_loose: bool,
}

/// A loop's body, or what must change before it is traced again.
enum Attempt {
    Done { body: Box<Extracted>, dtypes: Vec<DType>, is_while: bool },
    Again,
}

impl Tracer {
    /// Adds a loop of at most `count` trips, and returns its carried and its collected values.
    ///
    /// `body` is given the trip's index and the carried values. It is called again if it changes
    /// their shapes. An error leaves the tracer inside the body: see [`speculate`](Self::speculate).
    pub fn run_loop(
        &mut self,
        count: Value,
        initial: &[Value],
        mut body: impl FnMut(&mut Self, Value, &[Value]) -> Result<Trip>,
    ) -> Result<Vec<Value>> {
        let count = self.reshape(count, &[])?;
        let count = self.cast(count, DType::I64)?;
        let most = match self.depends_on_data(count) {
            true => None,
            false => Some(single(self.integers(count)?).and_then(|n| self.max(&n, &Dim::ZERO))?),
        };
        let count = most.as_ref().map_or(Ok(count), |most| self.extent(most, DType::I64))?;
        let carried = initial.iter().map(|&initial| Carried {
            initial,
            changing: BTreeMap::new(),
            is_loose: false,
        });
        let (mut carried, mut captured) = (Vec::from_iter(carried), Vec::new());
        let (body, dtypes, is_while) = loop {
            let attempt = self.trace_trip(most.as_ref(), &mut carried, &mut captured, &mut body)?;
            if let Attempt::Done { body, dtypes, is_while } = attempt {
                break (body, dtypes, is_while);
            }
        };

        let (mut binds, mut results) = (Vec::new(), body.output_types());
        results.truncate(dtypes.len());
        let mut trips = most.clone().filter(|_| !is_while);
        for (position, result) in results.iter_mut().enumerate() {
            let changing = carried.get(position).map(|own| &own.changing);
            for (axis, dim) in result.shape.iter_mut().enumerate() {
                if self.is_local(dim) || changing.is_some_and(|all| all.contains_key(&axis)) {
                    *dim = self.result_extent(body.hint(dim), &mut binds);
                }
            }
            if changing.is_none() {
                let guess = self.guess(None).min(self.guess(most.as_ref()));
                let trips = trips.get_or_insert_with(|| self.result_extent(guess, &mut binds));
                result.shape.insert(0, trips.clone());
            }
        }
        let flow = Flow::Loop { carried: carried.len(), is_while };
        let leading =
            Vec::from_iter([count].into_iter().chain(carried.iter().map(|own| own.initial)));
        self.add_control((flow, vec![*body]), [&leading, &captured], (results, &dtypes), binds)
    }

    fn trace_trip(
        &mut self,
        most: Option<&Dim>,
        carried: &mut [Carried],
        captured: &mut Vec<Value>,
        body: &mut impl FnMut(&mut Self, Value, &[Value]) -> Result<Trip>,
    ) -> Result<Attempt> {
        let mark = self.open_body();
        let (index, symbol) =
            (self.parameter(Type::new(DType::I64, [0_i64; 0]))?, self.sites.next_name("trip"));
        // The first trip is the least usual one.
        let hint = most.is_none_or(|most| self.graph().extents().hint(most) > 1);
        let dim = self.extents().declare(symbol.clone(), hint.into());
        self.know_as(index, vec![dim])?;
        self.sites.trips.push((index, symbol.clone()));
        let mut parameters = vec![index];
        for Carried { initial, changing, is_loose } in &*carried {
            let mut ty = self.graph()[*initial].ty.clone();
            for (&axis, &hint) in changing {
                let symbol = self.sites.next_name("carried");
                self.sites.from_data.insert(symbol.clone());
                ty.shape[axis] = self.extents().declare(symbol, hint);
            }
            let parameter = self.parameter(ty)?;
            self.sites.loose.extend(is_loose.then_some(parameter));
            parameters.push(parameter);
        }

        let Trip { carried: mut next, collected, goes_on, ignored } =
            body(self, index, &parameters[1..])?;
        let is_local =
            |dim: &Dim| dim.mentions(&|symbol| !mark.extents.symbols().contains_key(symbol));
        let (mut placeholders, mut has_changed) = (Vec::new(), false);
        for (position, (own, next)) in carried.iter_mut().zip(&mut next).enumerate() {
            let parameter = parameters[1 + position];
            let [before, after] = [parameter, *next].map(|x| self.graph()[x].ty.clone());
            if (before.dtype, before.rank()) != (after.dtype, after.rank()) {
                let is_ignored = ignored.contains(&position) && !after.shape.iter().any(is_local);
                let gains_an_axis = before.dtype == after.dtype && are_loose(&before, &after);
                ensure!(
                    is_ignored || gains_an_axis,
                    Unsupported,
                    "it carries {before}, which becomes {after}"
                );
                own.is_loose = !is_ignored;
                placeholders.push((position, after));
                continue;
            }
            let mut shape = after.shape.clone();
            for (axis, (old, new)) in before.shape.iter().zip(&mut shape).enumerate() {
                if own.changing.contains_key(&axis) || old == new {
                } else if !is_local(new) && self.extents().equal(old, new) {
                    *new = old.clone();
                } else {
                    own.changing.insert(axis, self.graph().extents().hint(new));
                    has_changed = true;
                }
            }
            *next = self.reshape(*next, &shape)?;
        }
        if has_changed || !placeholders.is_empty() {
            self.rewind(&mark);
            // Converters start a value from a placeholder of another type, which one trip replaces.
            for (position, Type { dtype, shape }) in placeholders {
                let runs = most.is_some_and(|most| self.extents().at_most(&Dim::ONE, most));
                let own = &mut carried[position];
                ensure!(
                    runs && own.changing.is_empty(),
                    Unsupported,
                    "a carried value changes its type"
                );
                own.initial = match own.is_loose {
                    true => self.reshape(own.initial, &shape)?,
                    false => filled(self, dtype, 0.0, &shape)?,
                };
            }
            return Ok(Attempt::Again);
        }

        let mut condition = None;
        if let Some(goes_on) = goes_on
            && (!self.is_decided(goes_on)? || known_integer(self, goes_on)? == 0)
        {
            let scalar = self.reshape(goes_on, &[])?;
            condition = Some(self.cast(scalar, DType::Bool)?);
        }
        self.check_firm(next.iter().chain(&collected))?;
        let dtypes = next.iter().chain(&collected).map(|&x| self.dtype(x)).collect();
        let outputs = Vec::from_iter(next.into_iter().chain(collected).chain(condition));
        let body = self.close_body(&mark, (&parameters, Some(&symbol)), &outputs, captured)?;
        Ok(Attempt::Done { body: Box::new(body), dtypes, is_while: condition.is_some() })
    }

    /// Adds a branch, and returns its results. `body` is told which side to build. An error leaves
    /// the tracer inside that: see [`speculate`](Self::speculate).
    pub fn branch(
        &mut self,
        condition: Value,
        mut body: impl FnMut(&mut Self, bool) -> Result<Vec<Value>>,
    ) -> Result<Vec<Value>> {
        let condition = self.reshape(condition, &[])?;
        let (condition, mut captured) = (self.cast(condition, DType::Bool)?, Vec::new());
        let mut side = |holds| {
            let mark = self.open_body();
            let outputs = body(self, holds)?;
            self.check_firm(&outputs)?;
            let dtypes = Vec::from_iter(outputs.iter().map(|&output| self.dtype(output)));
            Result::Ok((self.close_body(&mark, (&[], None), &outputs, &mut captured)?, dtypes))
        };
        let [(mut yes, dtypes), (mut no, others)] = [side(true)?, side(false)?];
        ensure!(dtypes == others, Unsupported, "its branches give different types");

        let mut loose = Vec::new();
        for (position, (own, other)) in
            yes.output_types().iter().zip(&no.output_types()).enumerate()
        {
            if self.sites.depth > 0 && (are_loose(own, other) || are_loose(other, own)) {
                [&mut yes, &mut no].into_iter().try_for_each(|side| side.make_vector(position))?;
                loose.push(position);
            }
        }
        let (mut binds, mut results) = (Vec::new(), yes.output_types());
        for (result, other) in results.iter_mut().zip(no.output_types()) {
            ensure!(result.rank() == other.rank(), Unsupported, "it gives {result} or {other}");
            for (dim, other) in result.shape.iter_mut().zip(&other.shape) {
                if self.is_local(dim) || dim != other {
                    *dim = self.result_extent(yes.hint(dim).max(no.hint(other)), &mut binds);
                }
            }
        }
        let (bodies, operands) = ((Flow::If, vec![yes, no]), [&[condition][..], &captured]);
        let results = self.add_control(bodies, operands, (results, &dtypes), binds)?;
        self.sites.loose.extend(loose.into_iter().map(|position| results[position]));
        Ok(results)
    }

    /// Whether `value` has the shape `[1]` here, but may really have rank 0. Some converters take the
    /// two for the same. Such a value stays within its body, where nothing must tell them apart.
    pub fn is_loose(&self, value: Value) -> bool {
        self.sites.loose.contains(&value)
    }

    /// Says that `result` is an elementwise function of `operands`, and so may be loose too.
    pub fn pass_on_looseness(&mut self, operands: &[Value], result: Value) {
        let vectors = Vec::from_iter(operands.iter().filter(|&&operand| self.rank(operand) > 0));
        if !vectors.is_empty() && vectors.into_iter().all(|&vector| self.is_loose(vector)) {
            self.sites.loose.insert(result);
        }
    }

    /// Fails if one of `values` is [loose](Self::is_loose).
    pub fn check_firm<'a>(&self, values: impl IntoIterator<Item = &'a Value>) -> Result<()> {
        let are_firm = !values.into_iter().any(|&value| self.is_loose(value));
        ensure!(are_firm, Unsupported, "a value's rank depends on data");
        Ok(())
    }

    /// Whether `dim`, which is from a body that has ended, means nothing outside it.
    fn is_local(&self, dim: &Dim) -> bool {
        dim.mentions(&|symbol| !self.graph().extents().symbols().contains_key(symbol))
    }

    /// A symbol for an axis of a result that only the run can tell.
    fn result_extent(&mut self, guess: i64, binds: &mut Vec<Symbol>) -> Dim {
        let symbol = self.sites.next_name("result");
        binds.extend(self.declare(&symbol, guess).then(|| symbol.clone()));
        Dim::symbol(symbol)
    }

    fn add_control(
        &mut self,
        (flow, bodies): (Flow, Vec<Extracted>),
        [leading, captured]: [&[Value]; 2],
        (results, dtypes): (Vec<Type>, &[DType]),
        binds: Vec<Symbol>,
    ) -> Result<Vec<Value>> {
        let mut sizes = BTreeMap::new();
        let bodies = bodies.into_iter().map(|body| body.finish(self, captured, &mut sizes));
        let bodies = bodies.collect::<Result<_>>()?;
        let operands =
            leading.iter().chain(captured).map(|&x| self.cast(x, boundary_type(self.dtype(x))));
        let operands = operands.collect::<Result<Vec<_>>>()?;
        let control =
            Control { flow, bodies, sizes, results: results.clone(), binds: binds.clone() };
        let node = self.add(Op::Control(Box::new(control)), &operands)?;
        self.break_if_demoted(&binds)?;
        let result = |(position, (ty, &dtype))| {
            let wide = self.add(Op::Result(position, ty), &[node])?;
            self.cast(wide, dtype)
        };
        results.into_iter().zip(dtypes).enumerate().map(result).collect()
    }

    /// The index of each loop around the current node, outermost first.
    pub fn trip_indices(&self) -> Vec<Value> {
        self.sites.trips.iter().map(|&(index, _)| index).collect()
    }

    /// Whether `value` only depends on inputs of one element each, outside any body: a mode that the
    /// caller chooses.
    pub fn is_flag(&self, value: Value) -> bool {
        let graph = self.graph();
        let is_small = |x: Value| match &graph[x].op {
            Op::Input(_, ty) => ty.elements() == 1,
            op => !op.needs_a_run() && !graph[x].dims().iter().any(|dim| self.is_from_data(dim)),
        };
        self.sites.depth == 0
            && graph.ancestors([value], |x| graph[x].is_constant).into_iter().all(is_small)
    }
}

fn are_loose(scalar: &Type, vector: &Type) -> bool {
    scalar.rank() == 0 && vector.shape == [Dim::ONE]
}
