//! Printing a graph.

use std::fmt::{self, Display};

use itertools::Itertools;

use super::VERSION;
use super::attributes::{body_names, print_attributes};
use super::constants::{ConstantPrinter, WeightPlacer};
use super::dims::print_guard;
use super::elements::Literal;
use crate::{DType, Graph, Name, Node, Op, Origin, Result};

/// The canonical text of a graph, which [`parse`](super::parse) reads back: every node, numbered
/// from 0, with the elements of each constant that is in memory.
pub fn print(graph: &Graph) -> String {
    write_file(graph, false, &mut |_| Ok(None)).expect("only a placer can fail")
}

/// The text of a graph for reading and for diffing: its live nodes, under the
/// [numbers](Graph::number) that passes keep, with weights wherever `place` puts them.
pub fn dump(graph: &Graph, place: WeightPlacer) -> Result<String> {
    write_file(graph, true, place)
}

fn write_file(graph: &Graph, is_dump: bool, place: WeightPlacer) -> Result<String> {
    let mut constants = ConstantPrinter { splat_bytes: graph.limits().folding, place };
    Ok(format!("gir {VERSION}\n{}", write(graph, is_dump, &mut constants)?))
}

fn write(graph: &Graph, is_dump: bool, constants: &mut ConstantPrinter) -> Result<String> {
    let mut text = String::new();
    for (symbol, hint) in graph.extents().symbols() {
        text += &format!("dim {} = {hint}\n", Name(symbol));
    }
    for guard in graph.extents().guards() {
        text += &format!("guard {}\n", print_guard(guard));
    }
    text += "\n";

    let (mut names, mut count) = (vec![String::new(); graph.len()], 0);
    for value in graph.values() {
        let node = &graph[value];
        names[value.index()] = if let Op::Input(position, ty) = &node.op {
            let name = Name(&graph.inputs()[*position].0);
            text += &format!("input {name} : {ty}\n");
            format!("%{name}")
        } else if is_dump && !graph.is_live(value) {
            continue;
        } else if let Some(scalar) = as_scalar(node) {
            scalar
        } else {
            let number = if is_dump { graph.number(value) } else { count };
            let mut arguments =
                Vec::from_iter(node.operands.iter().map(|x| names[x.index()].clone()));
            if let Op::Control(control) = &node.op {
                for (role, body) in body_names(control.flow).iter().zip(&control.bodies) {
                    let inside = write(body, is_dump, constants)?;
                    let lines = inside.lines().filter(|line| !line.is_empty()).join("\n  ");
                    text += &format!("body {role}{number} {{\n  {lines}\n}}\n");
                    arguments.push(format!("{role}={role}{number}"));
                }
            }
            let call = call(&node.op, arguments, constants)?;
            text += &format!("%{number} = {call}{}\n", Annotations(node));
            count += 1;
            format!("%{number}")
        };
    }
    for (name, value) in graph.outputs() {
        text += &format!("output {} = {}\n", Name(name), names[value.index()]);
    }
    Ok(text)
}

fn call(op: &Op, arguments: Vec<String>, constants: &mut ConstantPrinter) -> Result<String> {
    if let Op::Constant(constant) = op {
        return Ok(format!("constant {}", constants.print(constant)?));
    }
    Ok(format!("{}({})", op.name(), arguments.into_iter().chain(print_attributes(op)).join(", ")))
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
