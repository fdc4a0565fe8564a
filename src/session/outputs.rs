//! Where a run's results go.

use std::ops::Index;

use crate::{Tensor, TensorViewMut};

/// The results of a run, in the model's order.
#[derive(Clone, Debug, Default)]
pub struct Outputs(pub(crate) Vec<(String, Tensor)>);

impl Outputs {
    /// The output of this name.
    pub fn get(&self, name: &str) -> Option<&Tensor> {
        self.iter().find(|&(own, _)| own == name).map(|(_, tensor)| tensor)
    }

    /// Every output, with its name.
    pub fn iter(&self) -> impl ExactSizeIterator<Item = (&str, &Tensor)> {
        self.0.iter().map(|(name, tensor)| (name.as_str(), tensor))
    }

    /// Takes the outputs, with their names.
    pub fn into_vec(self) -> Vec<(String, Tensor)> {
        self.0
    }
}

impl Index<&str> for Outputs {
    type Output = Tensor;

    /// The output of this name. It panics if there is none.
    fn index(&self, name: &str) -> &Tensor {
        self.get(name).unwrap_or_else(|| panic!("there is no output {name:?}"))
    }
}

pub(super) enum Sink<'a, 'name, 'data> {
    /// With the names of those that are wanted, unless all are.
    New(&'a mut Outputs, Option<&'a [&'name str]>),
    Given(&'a mut [(&'name str, TensorViewMut<'data>)]),
}
