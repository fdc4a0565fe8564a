//! A graph as a model: the front end of `.gir` files and of the public tracer.

use std::collections::BTreeMap;

use graphc_ir::{
    Constant, Dim, Function, Graph, Guard, Op, Replacements, Result, Symbol, Type, Value, bail,
    ensure,
};
use itertools::{Either, Itertools};

use crate::excess_precision::widen_body;
use crate::{Earlier, Model, Port, Presence, Source, Tracer};

/// Rewrites the graph without the symbols that its guards determine, so that extents which are
/// equal also look equal to the passes.
pub(crate) fn with_equal_extents_merged(graph: Graph) -> Result<Graph> {
    let solved = graph.extents().solve();
    if solved.is_empty() {
        return Ok(graph);
    }
    let mut tracer = Tracer::new(graph.extents().clone(), *graph.limits(), Earlier::default());
    let mut inputs = Vec::new();
    for (name, input) in graph.inputs() {
        let Type { dtype, shape } = &graph[*input].ty;
        let shape = shape.iter().map(|dim| dim.substitute(&solved));
        inputs.push(tracer.input(name, Type::new(*dtype, shape))?);
    }
    let outputs = replay(&graph, &mut tracer, &inputs, &solved, Vec::new())?;
    tracer.into_builder().finish(graph.outputs().iter().map(|(name, _)| name.clone()).zip(outputs))
}

/// Builds the live nodes of `graph` again, with symbols replaced, and requires the `pending` guards.
fn replay(
    graph: &Graph,
    tracer: &mut Tracer,
    inputs: &[Value],
    symbols: &BTreeMap<Symbol, Dim>,
    mut pending: Vec<&Guard>,
) -> Result<Vec<Value>> {
    let mut replaced = Replacements::new(graph);
    require(&mut pending, tracer, symbols)?;
    for value in graph.live_values() {
        let node = &graph[value];
        let operands = replaced.of(&node.operands);
        tracer.set_label(node.label.clone());
        let new = match node.op.map_dims(|dim| dim.substitute(symbols)) {
            Op::Input(position, ty) => tracer.reshape(inputs[position], &ty.shape),
            Op::Reshape(shape) if node.op.is_symbolic() => tracer.reshape(operands[0], &shape),
            Op::Map(Function::Cast, dtype) => tracer.stated_cast(operands[0], dtype),
            Op::Bind(symbol) => {
                let hint = graph.extents().symbols()[&symbol];
                tracer.bind(symbol, operands[0], hint).map(|_| operands[0])
            }
            Op::Control(control) => {
                let mut control = Box::new(control.map_bodies(widen_body)?);
                control.binds.retain(|own| tracer.declare(own, graph.extents().symbols()[own]));
                let binds = control.binds.clone();
                let node = tracer.add(Op::Control(control), &operands);
                node.and_then(|node| tracer.break_if_demoted(&binds).map(|()| node))
            }
            op => tracer.add(op, &operands),
        };
        let place = |error: graphc_ir::Error| match &node.label {
            Some(label) => error.within(label),
            None => error,
        };
        replaced.set(value, new.map_err(place)?);
        if !node.op.binds().is_empty() {
            require(&mut pending, tracer, symbols)?;
        }
    }
    Ok(graph.outputs().iter().map(|&(_, value)| replaced[value]).collect())
}

/// Takes those of the `pending` guards whose symbols all exist by now, and requires them.
fn require(
    pending: &mut Vec<&Guard>,
    tracer: &mut Tracer,
    symbols: &BTreeMap<Symbol, Dim>,
) -> Result<()> {
    for guard in std::mem::take(pending) {
        let own = guard.map(|dim| dim.substitute(symbols));
        if own.dim().mentions(&|symbol| !tracer.graph().extents().symbols().contains_key(symbol)) {
            pending.push(guard);
        } else {
            ensure!(tracer.extents().assume(own), Input, "the model requires that {guard}");
        }
    }
    Ok(())
}

/// The one symbol of an input's `declared` extent that is not `known`, with the value that makes the
/// extent `actual`, if the extent is linear in it.
pub fn solve_extent(
    declared: &Dim,
    actual: &Dim,
    known: impl Fn(&Symbol) -> Option<Dim>,
) -> Option<(Symbol, Dim)> {
    let (values, unknown): (BTreeMap<_, _>, Vec<_>) =
        declared.symbols().into_iter().partition_map(|symbol| match known(&symbol) {
            Some(value) => Either::Left((symbol, value)),
            None => Either::Right(symbol),
        });
    let symbol = unknown.into_iter().exactly_one().ok()?;
    let rest = declared.substitute(&[(symbol.clone(), Dim::ZERO)].into());
    let slope = (declared - &rest).div_exact(&Dim::symbol(symbol.clone()))?;
    let value = (actual - rest.substitute(&values)).div_exact(&slope.as_constant()?.into())?;
    value.as_constant().is_none_or(|size| size >= 0).then_some((symbol, value))
}

/// A graph is a model whose dimensions are its symbols, and which requires its guards.
impl Source for Graph {
    fn build(&self, tracer: &mut Tracer, inputs: &[Option<Value>]) -> Result<Vec<Value>> {
        let Some(inputs) = inputs.iter().copied().collect::<Option<Vec<_>>>() else {
            bail!(Internal, "an input of a graph is omitted")
        };
        let mut symbols = BTreeMap::new();
        let pairs = self.inputs().iter().zip(&inputs);
        let axes =
            pairs.flat_map(|(own, &given)| self.shape(own.1).iter().zip(tracer.shape(given)));
        let axes = axes.collect_vec();
        for (declared, bound) in &axes {
            symbols.extend(declared.as_symbol().map(|symbol| (symbol.clone(), bound.clone())));
        }
        while let Some(solved) = axes
            .iter()
            .find_map(|(own, bound)| solve_extent(own, bound, |x| symbols.get(x).cloned()))
        {
            symbols.extend([solved]);
        }
        symbols.extend(Model::DRAW_SYMBOLS.map(|name| (name.into(), tracer.draw_symbol(name))));
        for (symbol, value) in self.extents().solve() {
            let value = value.substitute(&symbols);
            symbols.entry(symbol).or_insert(value);
        }
        let is_unknown =
            |own: &Symbol| !symbols.contains_key(own) && !self.extents().run_time().contains(own);
        if let Some(guard) = self.extents().guards().iter().find(|x| x.dim().mentions(&is_unknown))
        {
            bail!(Input, "the model requires that {guard}");
        }
        replay(self, tracer, &inputs, &symbols, self.extents().guards().iter().collect())
    }

    fn binds_names(&self) -> bool {
        true
    }

    fn ops(&self) -> Vec<String> {
        let ops = self.values().map(|value| &self[value].op);
        let applied = ops.filter(|op| !matches!(op, Op::Input(..) | Op::Constant(_)));
        applied.map(|op| op.name().to_string()).collect()
    }

    fn weights(&self) -> Vec<&Constant> {
        let ops = self.values().map(|value| &self[value].op);
        let all = ops.filter_map(|op| if let Op::Constant(it) = op { Some(it) } else { None });
        // A large one may have several nodes, as a tied table has. Small ones are equal by chance.
        let (small, large): (Vec<_>, Vec<_>) = all.partition(|it| it.bytes() <= Constant::SMALL);
        small.into_iter().chain(large.into_iter().unique()).collect()
    }
}

impl From<Graph> for Model {
    fn from(graph: Graph) -> Self {
        let port = |(name, value): &(String, Value)| {
            let Type { dtype, shape } = graph[*value].ty.clone();
            Port {
                name: name.clone(),
                dtype: Some(dtype),
                shape: Some(shape),
                presence: Presence::Required,
            }
        };
        Self {
            inputs: graph.inputs().iter().map(port).collect(),
            outputs: graph.outputs().iter().map(port).collect(),
            size_hints: graph.extents().symbols().clone(),
            metadata: BTreeMap::new(),
            is_random: graph.extents().symbols().contains_key(Self::RUN),
            file: None,
            data_files: BTreeMap::new(),
            source: Box::new(graph),
        }
    }
}
