//! The language of the e-graphs.

use std::fmt;

use egg::{FromOp, FromOpError, Id, Language};
use graphc_ir::{Function, Reduction};

/// What a term computes from its children.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, PartialOrd, Ord)]
pub(crate) enum Head {
    /// A value from outside the region. Patterns call the first `x`.
    Leaf(usize),
    /// The bits of an f64, so that the two zeros differ.
    Number(u64),
    /// A function of one or two children.
    Map(Function),
    /// A reduction along the region's rows. Patterns write `row_sum` and so on.
    Reduce(Reduction),
    /// The length of those rows.
    Count,
    /// The mean of each.
    Mean,
    Reciprocal,
}

impl Head {
    pub(crate) fn number(number: f64) -> Self {
        Self::Number(number.to_bits())
    }

    pub(crate) fn as_number(self) -> Option<f64> {
        match self {
            Self::Number(bits) => Some(f64::from_bits(bits)),
            _ => None,
        }
    }

    fn arity(self) -> usize {
        match self {
            Self::Leaf(_) | Self::Number(_) | Self::Count => 0,
            Self::Reduce(_) | Self::Mean | Self::Reciprocal => 1,
            Self::Map(function) => function.arity(),
        }
    }

    fn parse(name: &str) -> Option<Self> {
        Some(match name {
            "x" => Self::Leaf(0),
            "count" => Self::Count,
            "mean" => Self::Mean,
            "reciprocal" => Self::Reciprocal,
            _ => match name.strip_prefix("row_") {
                Some(reduction) => Self::Reduce(reduction.parse().ok()?),
                None => name.parse().map(Self::Map).or(name.parse().map(Self::number)).ok()?,
            },
        })
    }
}

/// A node of an e-graph.
#[derive(Clone, Debug, PartialEq, Eq, Hash, PartialOrd, Ord)]
pub(crate) struct ENode {
    pub(crate) head: Head,
    children: [Id; 2],
}

impl ENode {
    pub(crate) fn new(head: Head, children: &[Id]) -> Self {
        let mut term = Self { head, children: Default::default() };
        term.children_mut().copy_from_slice(children);
        term
    }
}

impl Language for ENode {
    type Discriminant = Head;

    fn discriminant(&self) -> Head {
        self.head
    }

    fn matches(&self, other: &Self) -> bool {
        self.head == other.head
    }

    fn children(&self) -> &[Id] {
        &self.children[..self.head.arity()]
    }

    fn children_mut(&mut self) -> &mut [Id] {
        &mut self.children[..self.head.arity()]
    }
}

impl FromOp for ENode {
    type Error = FromOpError;

    fn from_op(name: &str, children: Vec<Id>) -> Result<Self, FromOpError> {
        match Head::parse(name).filter(|head| head.arity() == children.len()) {
            Some(head) => Ok(Self::new(head, &children)),
            None => Err(FromOpError::new(name, children)),
        }
    }
}

impl fmt::Display for ENode {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        fmt::Debug::fmt(&self.head, f)
    }
}
