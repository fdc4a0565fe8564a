//! A model as the importer keeps it: nodes in order, which read and write numbered slots.

use std::sync::{Arc, Mutex};

use foldhash::HashMap;
use graphc_ir::{Constant, Result, Tensor, bail};

/// Stands for one name of one graph or function call.
///
/// All of a graph's slots are numbered before any of its subgraphs'.
pub type Slot = usize;

/// The slot of an omitted input and of an output that nothing reads. It never holds anything.
pub const ABSENT: Slot = 0;

/// A whole model.
#[derive(Debug)]
pub struct OnnxProgram {
    /// What the file has in place of each symbol that was made up for a port.
    pub placeholders: std::collections::BTreeMap<String, String>,
    pub main: Subgraph,
    /// For each slot, its value if it is an initialiser or comes from a Constant node.
    pub constants: Vec<Option<Constant>>,
    /// Byte constants that an operator has read as pairs of 4-bit integers, and what they became.
    /// They are remembered so that every specialisation has the very same weights.
    pub unpacked: Mutex<HashMap<Constant, Constant>>,
}

/// A graph or subgraph.
#[derive(Debug)]
pub struct Subgraph {
    pub inputs: Vec<Slot>,
    pub nodes: Vec<Node>,
    pub outputs: Vec<Slot>,
    /// The slots of enclosing graphs that it reads.
    pub captures: Vec<Slot>,
}

/// Where an operator is in the table.
#[derive(Clone, Copy, Debug)]
pub struct OperatorId {
    pub family: usize,
    pub row: usize,
    pub name: &'static str,
}

/// One use of an operator.
#[derive(Debug)]
pub struct Node {
    pub operator: OperatorId,
    /// The version of the standard operator set that applies.
    pub opset: i64,
    pub label: Arc<str>,
    pub inputs: Vec<Slot>,
    pub outputs: Vec<Slot>,
    pub attributes: Vec<(&'static str, Attribute)>,
    /// The slots that no later node of the block reads.
    pub last_reads: Vec<Slot>,
}

/// The value of an attribute.
#[derive(Debug)]
pub enum Attribute {
    Int(i64),
    Float(f32),
    Text(String),
    Ints(Vec<i64>),
    Floats(Vec<f32>),
    Texts(Vec<String>),
    Tensor(Constant),
    Graph(Subgraph),
    /// Of a kind that no operator looks into.
    Other,
}

impl Subgraph {
    /// Its nodes, and those of its subgraphs.
    pub fn all_nodes(&self) -> Vec<&Node> {
        let attributes = self.nodes.iter().flat_map(|node| &node.attributes);
        let nested = attributes.flat_map(|(_, attribute)| match attribute {
            Attribute::Graph(body) => body.all_nodes(),
            _ => Vec::new(),
        });
        self.nodes.iter().chain(nested).collect()
    }

    /// Whether some node, here or in a subgraph, applies an operator that `is_sought`.
    pub fn uses(&self, is_sought: fn(OperatorId) -> bool) -> bool {
        self.all_nodes().iter().any(|node| is_sought(node.operator))
    }
}

impl Node {
    /// The value of this node, which is a Constant.
    pub fn constant_value(&self) -> Result<Constant> {
        let tensor = match &self.attributes[..] {
            [(_, Attribute::Tensor(constant))] => return Ok(constant.clone()),
            [(_, Attribute::Int(int))] => Tensor::from_slice(&[], &[*int]),
            [(_, Attribute::Float(float))] => Tensor::from_slice(&[], &[*float]),
            [(_, Attribute::Ints(ints))] => Tensor::from_slice(&[ints.len()], ints),
            [(_, Attribute::Floats(floats))] => Tensor::from_slice(&[floats.len()], floats),
            _ => bail!(Unsupported, "it must have one value, made of numbers"),
        };
        Ok(tensor?.into())
    }

    /// Every slot that the node or its subgraphs read.
    pub fn reads(&self) -> impl Iterator<Item = Slot> {
        let captures = self.attributes.iter().flat_map(|(_, attribute)| match attribute {
            Attribute::Graph(block) => &block.captures[..],
            _ => &[],
        });
        self.inputs.iter().chain(captures).copied().filter(|&slot| slot != ABSENT)
    }
}

impl std::fmt::Display for Node {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        write!(f, "{} node {:?}", self.operator.name, self.label)
    }
}
