//! Printing a graph.

use std::fmt::{self, Display};

use itertools::Itertools;

use super::VERSION;
use super::attributes::print_attributes;
use super::constants::ConstantPrinter;
use super::dims::print_guard;
use super::elements::Literal;
use crate::{DType, Graph, Name, Node, Op, Origin};

/// The text of a graph, which [`parse`](super::parse) reads back.
///
/// Inputs go by their names and scalars are written where they are used, so the numbers of the
/// other values are not their [indices](crate::Value::index).
pub fn print(graph: &Graph) -> String {
    graph.to_string()
}

fn call(
    op: &Op,
    operands: impl IntoIterator<Item: Display>,
    constants: &mut ConstantPrinter,
) -> String {
    match op {
        Op::Constant(constant) => format!("constant {}", constants.print(constant)),
        Op::Input(position, _) => format!("input({position})"),
        _ => {
            let operands = operands.into_iter().map(|operand| operand.to_string());
            format!("{}({})", op.name(), operands.chain(print_attributes(op)).join(", "))
        }
    }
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
        writeln!(f, "gir {VERSION}")?;
        for (symbol, typical) in self.extents().symbols() {
            writeln!(f, "dim {} = {typical}", Name(symbol))?;
        }
        for guard in self.extents().guards() {
            writeln!(f, "guard {}", print_guard(guard))?;
        }
        writeln!(f)?;

        let mut constants = ConstantPrinter { splat_bytes: self.limits().folding };
        let (mut names, mut lines) = (Vec::<String>::with_capacity(self.len()), 0);
        for node in self.values().map(|value| &self[value]) {
            let name = if let Op::Input(position, ty) = &node.op {
                let name = Name(&self.inputs()[*position].0);
                writeln!(f, "input {name} : {ty}")?;
                format!("%{name}")
            } else if let Some(scalar) = as_scalar(node) {
                scalar
            } else {
                let operands = node.operands.iter().map(|operand| &names[operand.index()]);
                let (name, call) = (format!("%{lines}"), call(&node.op, operands, &mut constants));
                writeln!(f, "{name} = {call}{}", Annotations(node))?;
                lines += 1;
                name
            };
            names.push(name);
        }
        (self.outputs().iter()).try_for_each(|(name, value)| {
            writeln!(f, "output {} = {}", Name(name), names[value.index()])
        })
    }
}
