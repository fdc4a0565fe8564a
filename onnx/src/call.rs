//! A node as its operator's function sees it.

use std::rc::Rc;
use std::sync::PoisonError;

use graphc_ir::{Constant, DType, Origin, Result, Value, bail, ensure, error};
use itertools::Itertools;

use crate::program::{ABSENT, Attribute, Node, OnnxProgram, Subgraph};
use crate::tensors::dtype_of;

/// What a slot holds. An optional value is just what is in it.
#[derive(Clone, Debug, Default)]
pub enum Item {
    #[default]
    Nothing,
    Tensor(Value),
    Sequence(Rc<[Value]>),
}

impl Item {
    /// The tensor that this must be.
    pub fn tensor(&self) -> Result<Value> {
        match self {
            Self::Tensor(value) => Ok(*value),
            Self::Sequence(_) => bail!(Invalid, "a sequence stands where a tensor is needed"),
            Self::Nothing => bail!(Invalid, "a tensor that is needed is missing"),
        }
    }
}

/// A node, with the values of its inputs.
pub struct Call<'a> {
    program: &'a OnnxProgram,
    pub node: &'a Node,
    pub items: &'a [Item],
}

/// A Rust type that attributes of one kind are read as.
pub trait FromAttribute<'a>: Sized {
    /// The kind, for messages.
    const KIND: &'static str;

    /// The value, if the attribute is of this kind.
    fn from_attribute(attribute: &'a Attribute) -> Option<Self>;
}

macro_rules! attribute_types {
    ($($rust:ty, $kind:literal, $variant:pat => $value:expr;)*) => {$(
        impl<'a> FromAttribute<'a> for $rust {
            const KIND: &'static str = $kind;

            fn from_attribute(attribute: &'a Attribute) -> Option<Self> {
                if let $variant = attribute { $value } else { None }
            }
        }
    )*};
}

attribute_types! {
    i64, "an integer", Attribute::Int(int) => Some(*int);
    usize, "a count", Attribute::Int(int) => usize::try_from(*int).ok();
    bool, "an integer", Attribute::Int(int) => Some(*int != 0);
    f64, "a float", Attribute::Float(float) => Some((*float).into());
    &'a str, "a string", Attribute::Text(text) => Some(text);
    &'a [i64], "a list of integers", Attribute::Ints(ints) => Some(ints);
    Vec<usize>, "a list of counts", Attribute::Ints(ints) =>
        ints.iter().map(|&int| usize::try_from(int).ok()).collect();
    &'a [f32], "a list of floats", Attribute::Floats(floats) => Some(floats);
    &'a [String], "a list of strings", Attribute::Texts(texts) => Some(texts);
    &'a Constant, "a tensor", Attribute::Tensor(constant) => Some(constant);
    &'a Subgraph, "a graph", Attribute::Graph(block) => Some(block);
}

impl<'a> Call<'a> {
    /// The call of `node` on `items`.
    pub fn new(program: &'a OnnxProgram, node: &'a Node, items: &'a [Item]) -> Self {
        Self { program, node, items }
    }

    /// The version of the standard operator set that applies.
    pub fn opset(&self) -> i64 {
        self.node.opset
    }

    /// An input that may be omitted.
    pub fn optional(&self, position: usize) -> Option<Value> {
        match self.items.get(position) {
            Some(&Item::Tensor(value)) => Some(value),
            _ => None,
        }
    }

    /// An input that must be there.
    pub fn input(&self, position: usize) -> Result<Value> {
        self.optional(position).ok_or_else(|| error!(Invalid, "input {position} is missing"))
    }

    /// The first `N` inputs, which must be there.
    pub fn inputs<const N: usize>(&self) -> Result<[Value; N]> {
        let mut inputs = [self.input(0)?; N];
        for (position, input) in inputs.iter_mut().enumerate() {
            *input = self.input(position)?;
        }
        Ok(inputs)
    }

    /// Every input, of which there must be at least one.
    pub fn all_inputs(&self) -> Result<Vec<Value>> {
        (0..self.items.len().max(1)).map(|position| self.input(position)).collect()
    }

    /// Refuses an optional input whose meaning is not implemented.
    pub fn refuse_input(&self, position: usize, name: &str) -> Result<()> {
        ensure!(self.optional(position).is_none(), Unsupported, "input {name} is not supported");
        Ok(())
    }

    /// Whether anything reads this output.
    pub fn wants(&self, output: usize) -> bool {
        self.node.outputs.get(output).is_some_and(|&slot| slot != ABSENT)
    }

    /// An attribute that may be omitted.
    pub fn get<T: FromAttribute<'a>>(&self, name: &str) -> Result<Option<T>> {
        let attribute = self.node.attributes.iter().find(|(own, _)| *own == name);
        let mistyped = || error!(Invalid, "attribute {name} must be {}", T::KIND);
        attribute.map(|(_, value)| T::from_attribute(value).ok_or_else(mistyped)).transpose()
    }

    /// An attribute, or its default.
    pub fn get_or<T: FromAttribute<'a>>(&self, name: &str, default: T) -> Result<T> {
        Ok(self.get(name)?.unwrap_or(default))
    }

    /// An attribute that must be there.
    pub fn require<T: FromAttribute<'a>>(&self, name: &str) -> Result<T> {
        self.get(name)?.ok_or_else(|| error!(Invalid, "attribute {name} is missing"))
    }

    /// An attribute that is off by default.
    pub fn flag(&self, name: &str) -> Result<bool> {
        self.get_or(name, false)
    }

    /// Refuses an attribute that switches on something that is not implemented.
    pub fn refuse_flag(&self, name: &str) -> Result<()> {
        ensure!(!self.flag(name)?, Unsupported, "attribute {name} is not supported");
        Ok(())
    }

    /// An attribute that names an element type, unless it is omitted or 0.
    pub fn dtype(&self, name: &str) -> Result<Option<DType>> {
        self.get(name)?.filter(|&code| code != 0).map(dtype_of).transpose()
    }

    /// What a string attribute stands for. The first choice is the default.
    pub fn choice<T: Copy>(&self, name: &str, choices: &[(&str, T)]) -> Result<T> {
        let given = self.get_or(name, choices[0].0)?;
        if let Some(&(_, meaning)) = choices.iter().find(|(word, _)| *word == given) {
            return Ok(meaning);
        }
        let words = choices.iter().map(|(word, _)| word).join(", ");
        bail!(Unsupported, "attribute {name} is {given:?}, and not one of: {words}")
    }

    /// The 4-bit integers in a constant of bytes, as a vector that all specialisations share.
    pub fn unpacked(&self, pairs: &Constant) -> Result<Constant> {
        let fresh = Constant::new(DType::U8, &[2 * pairs.bytes()], Origin::Nibbles(pairs.clone()))?;
        let mut unpacked = self.program.unpacked.lock().unwrap_or_else(PoisonError::into_inner);
        Ok(unpacked.entry(pairs.clone()).or_insert(fresh).clone())
    }
}
