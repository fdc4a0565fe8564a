//! Making a graph of its own out of the nodes that a body has added to the tracer.
//!
//! A body is traced in place, so that it sees the shapes and constants around it. Its nodes are
//! then copied out, with the constants that they read, and taken back. Other values that they read
//! become inputs. Halves cross as f32, to keep their excess precision.

use std::collections::{BTreeMap, BTreeSet, HashSet};

use graphc_ir::{
    Body, Builder, DType, Dim, Extents, Op, Replacements, Result, Symbol, Type, Value,
};

use crate::Tracer;
use crate::excess_precision::{self, boundary_type};
use crate::speculation::Mark;

/// A body that may still be given more inputs.
pub(crate) struct Extracted {
    builder: Builder,
    outputs: Vec<Value>,
    stated_casts: HashSet<Value>,
    /// How many of the captured values it takes so far.
    captures: usize,
}

impl Extracted {
    pub fn output_types(&self) -> Vec<Type> {
        self.outputs.iter().map(|&output| self.builder.graph()[output].ty.clone()).collect()
    }

    /// Gives an output of one element the shape `[1]`.
    pub fn make_vector(&mut self, position: usize) -> Result<()> {
        self.outputs[position] = self.builder.reshape(self.outputs[position], &[Dim::ONE])?;
        Ok(())
    }

    /// The value of `dim` at the size hints.
    pub fn hint(&self, dim: &Dim) -> i64 {
        self.builder.graph().extents().hint(dim)
    }

    /// Takes the rest of `captured`, and adds the symbols that it needs from outside to `sizes`.
    pub fn finish(
        mut self,
        tracer: &Tracer,
        captured: &[Value],
        sizes: &mut BTreeMap<Symbol, Dim>,
    ) -> Result<Body> {
        self.capture(tracer, captured)?;
        let outer = tracer.graph().extents().symbols();
        let given =
            self.builder.graph().extents().symbols().keys().filter(|&x| outer.contains_key(x));
        sizes.extend(given.map(|symbol| (symbol.clone(), Dim::symbol(symbol.clone()))));
        let names = (0..).map(|position| format!("y{position}"));
        let graph = self.builder.finish(names.zip(self.outputs))?;
        Ok(excess_precision::widen(graph, &self.stated_casts)?.into())
    }

    fn capture(&mut self, tracer: &Tracer, captured: &[Value]) -> Result<Vec<Value>> {
        let new = &captured[std::mem::replace(&mut self.captures, captured.len())..];
        new.iter().map(|&value| self.input(tracer, value)).collect()
    }

    /// Adds an input that stands for `value`, and returns it with that value's type.
    fn input(&mut self, tracer: &Tracer, value: Value) -> Result<Value> {
        let Type { dtype, shape } = &tracer.graph()[value].ty;
        self.declare(tracer, shape.iter().flat_map(Dim::symbols));
        let name = format!("x{}", self.builder.graph().inputs().len());
        let input = self.builder.input(&name, Type::new(boundary_type(*dtype), shape))?;
        self.builder.cast(input, *dtype)
    }

    fn declare(&mut self, tracer: &Tracer, symbols: impl IntoIterator<Item = Symbol>) {
        for symbol in symbols {
            let hint = tracer.graph().extents().symbols()[&symbol];
            self.builder.extents().declare(symbol, hint);
        }
    }
}

impl Tracer {
    /// Begins a body.
    pub(crate) fn open_body(&mut self) -> Mark {
        let mark = self.mark();
        self.sites.depth += 1;
        mark
    }

    /// A value of this type that the body will be given.
    pub(crate) fn parameter(&mut self, ty: Type) -> Result<Value> {
        self.add(Op::Input(usize::MAX, ty), &[])
    }

    /// Ends the body that began at `mark`. It takes its `parameters`, and then the `captured`
    /// values, which those that it reads from outside are added to. A loop's `index` is the symbol
    /// for the first parameter.
    pub(crate) fn close_body(
        &mut self,
        mark: &Mark,
        (parameters, index): (&[Value], Option<&Symbol>),
        outputs: &[Value],
        captured: &mut Vec<Value>,
    ) -> Result<Extracted> {
        let widened =
            outputs.iter().map(|&output| self.cast(output, boundary_type(self.dtype(output))));
        let outputs = widened.collect::<Result<Vec<_>>>()?;
        let graph = self.graph();
        let is_outside = |value: Value| {
            value.index() < mark.len && !graph[value].is_constant && !self.is_read_in_context(value)
        };
        let binders = graph.binders().filter(|value| value.index() >= mark.len);
        let (outside, nodes): (Vec<_>, Vec<_>) =
            (graph.ancestors(binders.chain(outputs.clone()), is_outside).into_iter())
                .filter(|value| !parameters.contains(value))
                .partition(|&value| is_outside(value));
        let new = Vec::from_iter(outside.into_iter().filter(|value| !captured.contains(value)));
        captured.extend(new);

        // A guard on sizes from data stays inside, where it can't fail unless the body runs.
        let is_local = |symbol: &Symbol| {
            !mark.extents.symbols().contains_key(symbol)
                || self.sites.from_data.contains(symbol)
                || self.sites.trips.iter().any(|(_, index)| index == symbol)
        };
        let new_guards = graph.extents().guards().difference(mark.extents.guards()).cloned();
        let (local, hoisted): (Vec<_>, Vec<_>) =
            new_guards.partition(|guard| guard.dim().mentions(&is_local));
        let mut symbols = BTreeSet::from_iter(local.iter().flat_map(|guard| guard.dim().symbols()));
        for node in nodes.iter().map(|&value| &graph[value]) {
            symbols
                .extend(node.dims().iter().flat_map(Dim::symbols).chain(node.op.binds().to_vec()));
        }

        let builder = Builder::new(Extents::default(), *graph.limits());
        let mut body =
            Extracted { builder, outputs: Vec::new(), stated_casts: HashSet::new(), captures: 0 };
        let (mut replaced, binds_index) =
            (Replacements::new(graph), index.filter(|&x| symbols.contains(x)));
        body.declare(self, symbols);
        local.into_iter().for_each(|guard| _ = body.builder.extents().assume(guard));
        for &parameter in parameters {
            replaced.set(parameter, body.input(self, parameter)?);
        }
        (captured.iter().zip(body.capture(self, captured)?))
            .for_each(|(&old, new)| replaced.set(old, new));
        if let Some(index) = binds_index {
            debug_assert_eq!(self.dtype(parameters[0]), DType::I64);
            body.builder.add(Op::Bind(index.clone()), &[replaced[parameters[0]]])?;
        }
        for value in nodes {
            let node = &graph[value];
            body.builder.set_label(node.label.clone());
            let new = body.builder.add(node.op.clone(), &replaced.of(&node.operands))?;
            body.stated_casts.extend(self.stated_casts.contains(&value).then_some(new));
            replaced.set(value, new);
        }
        body.builder.set_label(None);
        body.outputs = replaced.of(&outputs);

        self.close(mark);
        hoisted.into_iter().for_each(|guard| _ = self.extents().assume(guard));
        Ok(body)
    }
}
