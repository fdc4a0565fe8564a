//! The specialised graph.

use std::ops::Index;
use std::sync::Arc;

use itertools::Itertools;
use petgraph::Direction;
use petgraph::graph::{DiGraph, NodeIndex};

use crate::infer::infer;
use crate::{
    Builder, Control, Dim, Extents, Guard, Limits, Name, Op, Result, Symbol, Type, ensure,
};

/// A node of a graph, and the tensor that it computes. Operands are less than their users.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, PartialOrd, Ord)]
pub struct Value(NodeIndex);

impl Value {
    /// The node's position in its graph, for side tables.
    pub fn index(self) -> usize {
        self.0.index()
    }
}

impl std::fmt::Display for Value {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        write!(f, "%{}", self.index())
    }
}

/// An op applied to operands.
#[derive(Clone, Debug, PartialEq, Eq)]
#[allow(missing_docs)]
pub struct Node {
    pub op: Op,
    pub operands: Vec<Value>,
    pub ty: Type,
    /// What the source model called the node that this one comes from.
    pub label: Option<Arc<str>>,
    /// Whether the value depends on no input and no symbolic dimension.
    pub is_constant: bool,
}

impl Node {
    /// The extents of its type and of its op.
    pub fn dims(&self) -> Vec<Dim> {
        let mut dims = self.ty.shape.clone();
        self.op.map_dims(|dim| {
            dims.push(dim.clone());
            dim.clone()
        });
        dims
    }
}

/// A tensor program in SSA form, valid under the guards of its [`Extents`].
///
/// It is made by a [`Builder`] and never changed: a pass makes a new one.
#[derive(Clone, Debug, Default)]
pub struct Graph {
    nodes: DiGraph<Node, ()>,
    /// The [number](Self::number) of each value, and the least that no pass has used yet.
    numbers: Vec<usize>,
    next_number: usize,
    pub(crate) inputs: Vec<(String, Value)>,
    outputs: Vec<(String, Value)>,
    /// The values of the outputs, for searching.
    sorted_outputs: Vec<Value>,
    pub(crate) extents: Extents,
    pub(crate) limits: Limits,
}

impl Graph {
    /// Appends a node, if its operands suit it.
    pub(crate) fn push(
        &mut self,
        op: Op,
        operands: &[Value],
        label: Option<Arc<str>>,
    ) -> Result<Value> {
        let exists = |operand: &Value| operand.index() < self.len();
        ensure!(operands.iter().all(exists), Invalid, "an operand belongs to another graph");

        if let (Op::Result(position, ty), &[source]) = (&op, operands) {
            let declared = self.control(source).and_then(|control| control.results.get(*position));
            ensure!(
                declared == Some(ty),
                Invalid,
                "{source} has no result {position} of type {ty}"
            );
        }
        let types: Vec<_> = operands.iter().map(|operand| &self.nodes[operand.0].ty).collect();
        let ty = checked_type(&op, &types, &mut self.extents, &self.limits)
            .map_err(|error| error.within(format!("{}({})", op.name(), types.iter().join(", "))))?;
        self.push_typed(op, operands.to_vec(), ty, label)
    }

    /// Appends a node that is known to be valid and to have this type.
    pub(crate) fn push_typed(
        &mut self,
        op: Op,
        operands: Vec<Value>,
        ty: Type,
        label: Option<Arc<str>>,
    ) -> Result<Value> {
        let Limits { nodes: most, .. } = self.limits;
        ensure!(self.len() < most, Limit, "the graph has more than {most} nodes");
        self.extents.run_time.extend(op.binds().iter().cloned());
        let is_constant = !op.needs_a_run()
            && operands.iter().all(|&operand| self[operand].is_constant)
            && !op.is_symbolic();
        self.numbers.push(self.next_number);
        self.next_number += 1;
        Ok(Value(self.nodes.add_node(Node { op, operands, ty, label, is_constant })))
    }

    /// Takes back all but the first `len` nodes of a graph that is being built.
    pub(crate) fn truncate(&mut self, len: usize) {
        while self.len() > len {
            self.nodes.remove_node(NodeIndex::new(self.len() - 1));
        }
        self.numbers.truncate(len);
    }

    /// What dumps call `value`. Unlike its index, this survives a [rebuild](Self::rebuild).
    pub fn number(&self, value: Value) -> usize {
        self.numbers[value.index()]
    }

    /// Gives a new value the number of the one that it replaces.
    fn inherit_number(&mut self, value: Value, number: usize) {
        let unused = std::mem::replace(&mut self.numbers[value.index()], number);
        // Taking it back keeps numbers short, since most nodes are merely copied.
        if unused + 1 == self.next_number {
            self.next_number = unused;
        }
    }

    /// The number of nodes.
    pub fn len(&self) -> usize {
        self.nodes.node_count()
    }

    /// Whether there is no node.
    pub fn is_empty(&self) -> bool {
        self.len() == 0
    }

    /// Every value, operands before their users.
    pub fn values(&self) -> impl DoubleEndedIterator<Item = Value> + use<> {
        (0..self.len()).map(|index| Value(NodeIndex::new(index)))
    }

    /// The live nodes that read `value`, once for each time that they do. A graph that is still
    /// being built has no outputs, and so no live nodes.
    pub fn users(&self, value: Value) -> impl Iterator<Item = Value> {
        self.nodes.neighbors_directed(value.0, Direction::Outgoing).map(Value)
    }

    /// The one node that reads `value`, if there is just one and `value` is no output.
    pub fn sole_user(&self, value: Value) -> Option<Value> {
        self.users(value).all_equal_value().ok().filter(|_| !self.is_output(value))
    }

    /// Whether `value` is one of the outputs.
    pub fn is_output(&self, value: Value) -> bool {
        self.sorted_outputs.binary_search(&value).is_ok()
    }

    /// The inputs, with their names.
    pub fn inputs(&self) -> &[(String, Value)] {
        &self.inputs
    }

    /// The outputs, with their names.
    pub fn outputs(&self) -> &[(String, Value)] {
        &self.outputs
    }

    /// The symbolic dimensions and their guards.
    pub fn extents(&self) -> &Extents {
        &self.extents
    }

    /// The limits that the graph was built under.
    pub fn limits(&self) -> &Limits {
        &self.limits
    }

    /// The shape of `value`.
    pub fn shape(&self, value: Value) -> &[Dim] {
        &self[value].ty.shape
    }

    /// The loop or branch that `value` is, if it is one.
    pub fn control(&self, value: Value) -> Option<&Control> {
        if let Op::Control(control) = &self[value].op { Some(control) } else { None }
    }

    /// The live loops and branches, in order.
    pub fn controls(&self) -> impl Iterator<Item = (Value, &Control)> {
        self.computed_values().filter_map(|value| Some((value, self.control(value)?)))
    }

    /// The nodes that define run-time symbols, in order.
    pub fn binders(&self) -> impl Iterator<Item = Value> {
        let count = if self.extents.run_time.is_empty() { 0 } else { self.len() };
        self.values().take(count).filter(|&value| !self[value].op.binds().is_empty())
    }

    /// `roots` and all that they depend on, in order. The walk does not look past a value for
    /// which `is_leaf` holds.
    pub fn ancestors(
        &self,
        roots: impl IntoIterator<Item = Value>,
        mut is_leaf: impl FnMut(Value) -> bool,
    ) -> Vec<Value> {
        // Users come out of the heap before their operands, so repeats are adjacent.
        let mut pending: std::collections::BinaryHeap<_> = roots.into_iter().collect();
        let mut found = Vec::new();
        while let Some(value) = pending.pop() {
            if found.last() != Some(&value) {
                found.push(value);
                if !is_leaf(value) {
                    pending.extend(&self[value].operands);
                }
            }
        }
        found.reverse();
        found
    }

    /// Whether some output depends on `value`, or some run-time symbol does.
    pub fn is_live(&self, value: Value) -> bool {
        self.users(value).next().is_some()
            || self.is_output(value)
            || !self[value].op.binds().is_empty()
    }

    /// The live values, in order.
    pub fn live_values(&self) -> Vec<Value> {
        self.values().filter(|&value| self.is_live(value)).collect()
    }

    /// The live values that are no constants, in order.
    pub fn computed_values(&self) -> impl DoubleEndedIterator<Item = Value> {
        self.values().filter(|&value| self.is_live(value) && !self[value].is_constant)
    }

    /// Makes a graph with the same inputs and outputs, and without dead nodes of this one.
    ///
    /// `rewrite` gets each live node that is no input, in order, with a table of what the earlier
    /// ones became, and builds its replacement, which must have the same type.
    pub fn rebuild(
        &self,
        mut rewrite: impl FnMut(&mut Builder, Value, &Replacements) -> Result<Value>,
    ) -> Result<Self> {
        self.rebuild_with_other_types(|builder, value, replaced| {
            let new = rewrite(builder, value, replaced)?;
            let (before, after) = (&self[value].ty, &builder.graph()[new].ty);
            ensure!(before == after, Internal, "{value} was {before} and became {after}");
            Ok(new)
        })
    }

    /// As [`rebuild`](Self::rebuild), but only the outputs' replacements must keep their types.
    pub fn rebuild_with_other_types(
        &self,
        mut rewrite: impl FnMut(&mut Builder, Value, &Replacements) -> Result<Value>,
    ) -> Result<Self> {
        let mut builder = Builder::new(self.extents.clone(), self.limits);
        let mut replaced = Replacements::new(self);
        for (name, input) in &self.inputs {
            replaced.set(*input, builder.input(name, self[*input].ty.clone())?);
        }
        builder.graph.next_number = self.next_number;
        for value in self.live_values() {
            let node = &self[value];
            if !matches!(node.op, Op::Input(..)) {
                builder.set_label(node.label.clone());
                let first_new = builder.graph.len();
                let new = rewrite(&mut builder, value, &replaced)?;
                if new.index() >= first_new {
                    builder.graph.inherit_number(new, self.number(value));
                }
                let fits = !self.is_output(value) || node.ty == builder.graph()[new].ty;
                ensure!(fits, Internal, "the output {value} is no longer {}", node.ty);
                replaced.set(value, new);
            }
        }
        builder.finish(self.outputs.iter().map(|(name, value)| (name.clone(), replaced[*value])))
    }

    /// Checks the invariants of a graph:
    ///
    /// - operands come before their users;
    /// - each node has the type that its op's rule gives, under the recorded guards alone;
    /// - the guards hold at the size hints;
    /// - each run-time symbol is defined once, before any node involves it;
    /// - the input nodes are those listed, and no two inputs or outputs share a name.
    pub fn verify(&self) -> Result<()> {
        let mut extents = self.extents.clone();
        for value in self.values() {
            let Node { op, operands, ty, .. } = &self[value];
            ensure!(operands.iter().all(|&x| x < value), Internal, "{value} reads a later node");
            let types: Vec<_> = operands.iter().map(|&operand| &self[operand].ty).collect();
            let inferred = checked_type(op, &types, &mut extents, &self.limits)?;
            ensure!(inferred == *ty, Internal, "{value} is typed {ty}, not {inferred}");
            let mut bodies = self.control(value).into_iter().flat_map(|control| &control.bodies);
            bodies.try_for_each(|body| body.verify())?;
            if let Op::Input(position, _) = op {
                let is_listed = self.inputs.get(*position).is_some_and(|input| input.1 == value);
                ensure!(is_listed, Internal, "{value} is not among the inputs");
            }
        }
        ensure!(extents == self.extents, Internal, "the graph rests on an unrecorded guard");
        let holds = |guard: &Guard| guard.holds(extents.symbols());
        ensure!(extents.guards().iter().all(holds), Internal, "a guard fails at the size hints");
        self.check_run_time_symbols()?;
        self.check_names()
    }

    pub(crate) fn forget_outputs(&mut self) {
        self.nodes.clear_edges();
        self.outputs.clear();
        self.sorted_outputs.clear();
    }

    pub(crate) fn set_outputs(&mut self, outputs: Vec<(String, Value)>) -> Result<()> {
        self.sorted_outputs = outputs.iter().map(|&(_, value)| value).sorted().collect();
        self.outputs = outputs;
        for user in self.values().rev() {
            if self.is_live(user) {
                for position in 0..self[user].operands.len() {
                    self.nodes.add_edge(self[user].operands[position].0, user.0, ());
                }
            }
        }
        self.check_run_time_symbols()?;
        self.check_names()
    }

    fn check_run_time_symbols(&self) -> Result<()> {
        let mut undefined = self.extents.run_time.clone();
        for node @ Node { op, .. } in self.values().map(|value| &self[value]) {
            let is_input = matches!(op, Op::Input(..));
            let unknown = if is_input { &self.extents.run_time } else { &undefined };
            if !unknown.is_empty() {
                let mut used = Vec::from_iter(node.dims().iter().flat_map(Dim::symbols));
                used.retain(|symbol| !op.binds().contains(symbol));
                if let Op::Control(control) = op {
                    used.extend(control.sizes.values().flat_map(Dim::symbols));
                }
                if let Some(symbol) = used.iter().find(|&symbol| unknown.contains(symbol)) {
                    crate::bail!(Invalid, "{} is used before it is defined", Name(symbol));
                }
            }
            let is_new = |symbol: &Symbol| {
                undefined.remove(symbol) && self.extents.symbols().contains_key(symbol)
            };
            let are_new = op.binds().iter().all(is_new);
            ensure!(are_new, Invalid, "a dimension is defined twice, or not declared");
        }
        ensure!(undefined.is_empty(), Internal, "no node defines a run-time symbol");
        Ok(())
    }

    fn check_names(&self) -> Result<()> {
        for (ports, what) in [(&self.inputs, "inputs"), (&self.outputs, "outputs")] {
            if let Some(name) = ports.iter().map(|(name, _)| name).duplicates().next() {
                crate::bail!(Invalid, "two {what} are named {}", Name(name));
            }
        }
        Ok(())
    }
}

fn checked_type(
    op: &Op,
    operands: &[&Type],
    extents: &mut Extents,
    limits: &Limits,
) -> Result<Type> {
    // A reshape's rule multiplies its extents out, so they are bounded first.
    if let Op::Reshape(shape) = op {
        check_complexity(shape, limits)?;
    }
    let ty = infer(op, operands, extents)?;
    check_complexity(&ty.shape, limits)?;
    for dim in &ty.shape {
        if let Some(symbol) = dim.symbols().iter().find(|&s| !extents.symbols().contains_key(s)) {
            crate::bail!(Invalid, "the dimension {} is not declared", Name(symbol));
        }
        ensure!(extents.at_most(&Dim::ZERO, dim), Invalid, "the result would be {ty}");
    }
    ensure!(ty.shape_at(extents.symbols()).is_some(), Limit, "the result {ty} is too large");
    Ok(ty)
}

/// Checks that the product of a shape's extents is a small polynomial.
fn check_complexity(shape: &[Dim], limits: &Limits) -> Result<()> {
    const MOST_FACTORS: usize = 1024;
    ensure!(shape.len() <= limits.rank, Limit, "the result has more than {} axes", limits.rank);
    let size = |dim: &Dim| (dim.complexity() + usize::from(dim.constant_term() != 0)).max(1);
    let factors = shape.iter().map(size).fold(1, usize::saturating_mul);
    ensure!(factors <= MOST_FACTORS, Limit, "the result's shape is too complex to stay symbolic");
    Ok(())
}

impl Index<Value> for Graph {
    type Output = Node;
    fn index(&self, value: Value) -> &Node {
        &self.nodes[value.0]
    }
}

/// For values of one graph, what they became in another.
pub struct Replacements(Vec<Option<Value>>);

impl Replacements {
    /// An empty table for the values of `graph`.
    pub fn new(graph: &Graph) -> Self {
        Self(vec![None; graph.len()])
    }

    /// Records that `old` became `new`.
    pub fn set(&mut self, old: Value, new: Value) {
        self.0[old.index()] = Some(new);
    }

    /// What each of `old` became.
    pub fn of(&self, old: &[Value]) -> Vec<Value> {
        old.iter().map(|&value| self[value]).collect()
    }
}

impl Index<Value> for Replacements {
    type Output = Value;
    fn index(&self, old: Value) -> &Value {
        self.0[old.index()].as_ref().expect("operands are replaced before their users")
    }
}
