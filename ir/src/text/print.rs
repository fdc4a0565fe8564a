//! Printing a graph.

use std::fmt::{self, Display};

use itertools::Itertools;

use super::VERSION;
use super::attributes::print_attributes;
use super::constants::{ConstantPrinter, WeightPlacer};
use super::dims::print_guard;
use super::elements::Literal;
use crate::{DType, Graph, Name, Node, Op, Origin, Result, Value};

/// The canonical text of a graph, which [`parse`](super::parse) reads back: every node, numbered
/// from 0, with the elements of each constant that is in memory.
pub fn print(graph: &Graph) -> String {
    let mut numbers = 0..;
    let number = |_| numbers.next().expect("the range has no end");
    write(graph, graph.values(), number, &mut |_| Ok(None)).expect("only a placer can fail")
}

/// The text of a graph for reading and for diffing: its live nodes, under the
/// [numbers](Graph::number) that passes keep, with weights wherever `place` puts them.
pub fn dump(graph: &Graph, place: WeightPlacer) -> Result<String> {
    let is_shown =
        |&value: &Value| graph.is_live(value) || matches!(graph[value].op, Op::Input(..));
    write(graph, graph.values().filter(is_shown), |value| graph.number(value), place)
}

fn write(
    graph: &Graph,
    values: impl Iterator<Item = Value>,
    mut number: impl FnMut(Value) -> usize,
    place: WeightPlacer,
) -> Result<String> {
    let mut text = format!("gir {VERSION}\n");
    for (symbol, hint) in graph.extents().symbols() {
        text += &format!("dim {} = {hint}\n", Name(symbol));
    }
    for guard in graph.extents().guards() {
        text += &format!("guard {}\n", print_guard(guard));
    }
    text += "\n";

    let mut constants = ConstantPrinter { splat_bytes: graph.limits().folding, place };
    let mut names = vec![String::new(); graph.len()];
    for value in values {
        let node = &graph[value];
        names[value.index()] = if let Op::Input(position, ty) = &node.op {
            let name = Name(&graph.inputs()[*position].0);
            text += &format!("input {name} : {ty}\n");
            format!("%{name}")
        } else if let Some(scalar) = as_scalar(node) {
            scalar
        } else {
            let (name, call) = (format!("%{}", number(value)), call(node, &names, &mut constants)?);
            text += &format!("{name} = {call}{}\n", Annotations(node));
            name
        };
    }
    for (name, value) in graph.outputs() {
        text += &format!("output {} = {}\n", Name(name), names[value.index()]);
    }
    Ok(text)
}

fn call(node: &Node, names: &[String], constants: &mut ConstantPrinter) -> Result<String> {
    if let Op::Constant(constant) = &node.op {
        return Ok(format!("constant {}", constants.print(constant)?));
    }
    let operands = node.operands.iter().map(|operand| names[operand.index()].clone());
    Ok(format!("{}({})", node.op.name(), operands.chain(print_attributes(&node.op)).join(", ")))
}

/// A node's type and label.
struct Annotations<'a>(&'a Node);

impl Display for Annotations<'_> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let Node { op, ty, label, .. } = self.0;
        if !matches!(op, Op::Constant(_)) {
            write!(f, " : {ty}")?;
        }
        label.iter().try_for_each(|label| write!(f, " @{}", Name(label)))
    }
}

/// The node as an operand, if it is a scalar in memory.
fn as_scalar(node: &Node) -> Option<String> {
    let Op::Constant(constant) = &node.op else { return None };
    let (Origin::Memory(tensor), []) = (constant.origin(), constant.shape()) else { return None };
    Some(match Literal::from_bytes(tensor.dtype(), tensor.bytes()) {
        literal if literal.dtype == DType::F32 => literal.to_string(),
        literal => format!("{} {literal}", literal.dtype),
    })
}

impl Display for Graph {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&print(self))
    }
}
