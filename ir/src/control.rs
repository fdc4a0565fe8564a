//! Loops and branches, whose bodies are graphs.

use std::collections::BTreeMap;
use std::hash::{Hash, Hasher};
use std::sync::Arc;

use crate::{
    DType, Dim, Extents, Graph, Guard, List, Name, Result, Sizes, Symbol, Type, ensure, error,
};

/// How a [`Control`] runs its bodies.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Flow {
    /// `(i64 count, carried.., whole..)` runs one body up to `count` times, and is the number of
    /// trips that it made.
    ///
    /// The body takes `(trip index, carried.., whole..)` and gives `(carried.., collected..)`. The
    /// results are the last carried values, and then the collected ones, stacked along a new first
    /// axis. An axis of a carried value may change if it is a symbol of the body alone.
    Loop {
        /// How many values pass from each trip to the next.
        carried: usize,
        /// Whether the body has one more output, its last: a bool that says whether to go on.
        is_while: bool,
    },
    /// `(bool condition, whole..)` runs the first body if the condition holds and else the second,
    /// on the other operands. It is the position of that body, whose outputs are the results.
    If,
}

impl Flow {
    /// When the body at this position runs, in words.
    pub fn describe(self, body: usize) -> &'static str {
        match (self, body) {
            (Self::Loop { .. }, _) => "each trip",
            (Self::If, 0) => "if true",
            (Self::If, _) => "if false",
        }
    }
}

/// A loop or a branch. Each of its results is read by an [`Op::Result`](crate::Op::Result).
///
/// A body is closed: it sees only its inputs and `sizes`. A plan has the same with plans as bodies.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub struct Control<B = Body> {
    /// How it runs them.
    pub flow: Flow,
    /// One for a loop, and two for a branch.
    pub bodies: Vec<B>,
    /// The symbols that it gives its bodies, in terms of those outside.
    pub sizes: BTreeMap<Symbol, Dim>,
    /// The type of each result.
    pub results: Vec<Type>,
    /// The run-time symbols that it defines. Each is the whole extent of some result's axis.
    pub binds: Vec<Symbol>,
}

/// The graph of a loop or a branch. Two are equal only if they are the same.
#[derive(Clone, Debug)]
pub struct Body(Arc<Graph>);

impl From<Graph> for Body {
    fn from(graph: Graph) -> Self {
        Self(Arc::new(graph))
    }
}

impl std::ops::Deref for Body {
    type Target = Graph;
    fn deref(&self) -> &Graph {
        &self.0
    }
}

impl PartialEq for Body {
    fn eq(&self, other: &Self) -> bool {
        Arc::ptr_eq(&self.0, &other.0)
    }
}

impl Eq for Body {}

impl Hash for Body {
    fn hash<H: Hasher>(&self, state: &mut H) {
        Arc::as_ptr(&self.0).hash(state);
    }
}

impl<B> Control<B> {
    /// The same with other bodies.
    pub fn map_bodies<T>(&self, map: impl FnMut(&B) -> Result<T>) -> Result<Control<T>> {
        let bodies = self.bodies.iter().map(map).collect::<Result<_>>()?;
        let (sizes, results) = (self.sizes.clone(), self.results.clone());
        Ok(Control { flow: self.flow, bodies, sizes, results, binds: self.binds.clone() })
    }

    /// Sets the symbols that it gives its bodies.
    pub fn enter(&self, outer: &Sizes, inner: &mut Sizes) -> Result<()> {
        for (symbol, dim) in &self.sizes {
            let size = dim.evaluate(outer).ok_or_else(|| error!(Limit, "{dim} is too large"))?;
            ensure!(size >= 0, Invalid, "its body's {} would be {size}", Name(symbol));
            inner.insert(symbol.clone(), size);
        }
        Ok(())
    }

    /// Sets the symbols of a body that come from the `shapes` of its inputs, of these `types`.
    pub fn bind_inputs<'a>(
        &self,
        types: impl Iterator<Item = &'a Type> + Clone,
        shapes: impl Iterator<Item = &'a [usize]> + Clone,
        inner: &mut Sizes,
    ) -> Result<()> {
        bind_axes(types.zip(shapes), |symbol| !self.sizes.contains_key(symbol), inner)
    }

    /// The shape of a collected result of type `ty` after no trip. What only a trip could tell is 0.
    pub fn empty_collection(&self, ty: &Type, outer: &Sizes) -> impl Iterator<Item = usize> {
        let extent = |dim: &Dim| match dim.mentions(&|symbol| self.binds.contains(symbol)) {
            true => 0,
            false => dim.evaluate(outer).map_or(0, |extent| extent.max(0) as usize),
        };
        std::iter::once(0).chain(ty.shape[1..].iter().map(extent))
    }

    /// Sets the symbols that it defines, from the `shapes` of its results.
    pub fn bind_results<'a>(
        &'a self,
        shapes: impl Iterator<Item = &'a [usize]> + Clone,
        outer: &mut Sizes,
    ) -> Result<()> {
        bind_axes(self.results.iter().zip(shapes), |symbol| self.binds.contains(symbol), outer)
    }
}

/// Sets each free symbol that is a whole axis, and checks that every tensor then has its type.
fn bind_axes<'a>(
    tensors: impl Iterator<Item = (&'a Type, &'a [usize])> + Clone,
    is_free: impl Fn(&Symbol) -> bool,
    sizes: &mut Sizes,
) -> Result<()> {
    for (dim, &extent) in tensors.clone().flat_map(|(ty, shape)| ty.shape.iter().zip(shape)) {
        if let Some(symbol) = dim.as_symbol().filter(|&symbol| is_free(symbol)) {
            sizes.insert(symbol.clone(), extent as i64);
        }
    }
    for (ty, shape) in tensors {
        let wanted = ty.shape.iter().map(|dim| dim.evaluate(sizes));
        if !wanted.eq(shape.iter().map(|&extent| Some(extent as i64))) {
            return Err(
                error!(Input, "a value of shape {} must be {ty}", List(shape)).mispredicts(None)
            );
        }
    }
    Ok(())
}

/// The error of a loop whose collected value changes its shape.
pub fn uneven_trips(first: &[usize], later: &[usize]) -> crate::Error {
    error!(Input, "its trips give a value the shapes {} and {}", List(first), List(later))
}

impl Control {
    /// The bodies' guards on the sizes that they are given, in terms of the symbols outside.
    pub fn outer_guards(&self) -> impl Iterator<Item = Guard> {
        let guards = self.bodies.iter().flat_map(|body| body.extents().guards());
        let is_given = |guard: &&Guard| !guard.dim().mentions(&|x| !self.sizes.contains_key(x));
        guards.filter(is_given).map(|guard| guard.map(|dim| dim.substitute(&self.sizes)))
    }

    /// Checks the bodies against the operands and the results. Extents that only a run can tell
    /// are left to the run.
    pub(crate) fn check(&self, operands: &[&Type], extents: &mut Extents) -> Result<()> {
        let scalar = |dtype| Type { dtype, shape: Vec::new() };
        let (bodies, first, skipped, carried, is_while) = match self.flow {
            Flow::Loop { carried, is_while } => (1, DType::I64, 0, carried, is_while),
            Flow::If => (2, DType::Bool, 1, 0, false),
        };
        ensure!(self.bodies.len() == bodies, Invalid, "it needs {bodies} body(s)");
        let is_led = operands.first() == Some(&&scalar(first));
        ensure!(is_led, Invalid, "its first operand must be {}", scalar(first));
        let has_carried = carried < operands.len() && carried <= self.results.len();
        ensure!(has_carried, Invalid, "it can't carry {carried} value(s)");
        for symbol in &self.binds {
            let is_axis = self.results.iter().any(|ty| has_axis(ty, symbol));
            ensure!(is_axis, Invalid, "no result has the axis {}", Name(symbol));
        }

        for body in &self.bodies {
            let types = |ports: &[(String, crate::Value)]| -> Vec<_> {
                ports.iter().map(|&(_, value)| &body[value].ty).collect()
            };
            let (inputs, mut outputs) = (types(body.inputs()), types(body.outputs()));
            let ends_well = !is_while || outputs.pop() == Some(&scalar(DType::Bool));
            ensure!(ends_well, Invalid, "its body's last output must be a bool[]");
            let counts = [operands.len() - skipped, self.results.len()];
            let [takes, gives] = [inputs.len(), outputs.len()];
            ensure!(
                [takes, gives] == counts,
                Invalid,
                "its body takes {takes} and gives {gives} value(s), not {} and {}",
                counts[0],
                counts[1]
            );
            for symbol in body.extents().symbols().keys() {
                let sources =
                    [self.sizes.contains_key(symbol), body.extents().run_time().contains(symbol)];
                let is_carried = inputs.iter().skip(1).take(carried).any(|ty| has_axis(ty, symbol));
                let is_given = sources == [true, false] || sources == [false, !is_carried];
                ensure!(is_given, Invalid, "its body's {} needs one value", Name(symbol));
            }

            let mut agree = |inner: &Type, dtype: DType, outer: &[Dim]| {
                let is_known = |own: &Dim, other: &Dim| {
                    !own.mentions(&|symbol| !self.sizes.contains_key(symbol))
                        && !other.mentions(&|symbol| self.binds.contains(symbol))
                };
                let mut axes = inner.shape.iter().zip(outer).filter(|(a, b)| is_known(a, b));
                let fits = (inner.dtype, inner.rank()) == (dtype, outer.len())
                    && axes.all(|(own, other)| extents.equal(&own.substitute(&self.sizes), other));
                ensure!(fits, Invalid, "its body has {inner} for {dtype}{}", List(outer));
                Ok(())
            };
            for (input, operand) in inputs.iter().zip(&operands[skipped..]) {
                agree(input, operand.dtype, &operand.shape)?;
            }
            for (position, (output, result)) in outputs.iter().zip(&self.results).enumerate() {
                let is_stacked = self.flow != Flow::If && position >= carried;
                let Some(shape) = result.shape.get(usize::from(is_stacked)..) else {
                    crate::bail!(Invalid, "a collected result needs an axis for the trips")
                };
                agree(output, result.dtype, shape)?;
                if position < carried {
                    agree(inputs[1 + position], result.dtype, shape)?;
                }
            }
        }
        Ok(())
    }
}

fn has_axis(ty: &Type, symbol: &Symbol) -> bool {
    ty.shape.iter().any(|dim| dim.as_symbol() == Some(symbol))
}
