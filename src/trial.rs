//! A run that graphc's own command can watch and repeat, whether or not it goes through a state.

use graphc_ir::Result;

use crate::explain::Explanation;
use crate::session::Watcher;
use crate::{Outputs, Session, State, TensorView, TensorViewMut};

/// A session and its inputs. If it carries some of those, they start a state.
pub struct Trial<'a> {
    session: &'a Session,
    state: Option<State>,
    inputs: Vec<(&'a str, TensorView<'a>)>,
}

#[allow(missing_docs)]
impl<'a> Trial<'a> {
    pub fn new(session: &'a Session, inputs: &[(&'a str, TensorView<'a>)]) -> Result<Self> {
        let is_carried = |&(name, _): &(&str, _)| session.carried().any(|(_, input)| input == name);
        let (carried, inputs): (Vec<_>, _) = inputs.iter().copied().partition(is_carried);
        let mut state = session.carried().next().map(|_| session.new_state());
        if let Some(state) = &mut state {
            carried.into_iter().try_for_each(|(name, tensor)| state.set(name, tensor))?;
        }
        Ok(Self { session, state, inputs })
    }

    /// Every output of a run, with the carried ones in their places among the others.
    pub fn run(&mut self, watcher: Option<&mut dyn Watcher>) -> Result<Outputs> {
        let Some(state) = &mut self.state else {
            return self.session.run_watched(&self.inputs, watcher);
        };
        let mut outputs = state.run_watched(&self.inputs, watcher)?;
        for (output, input) in self.session.carried() {
            outputs.0.extend(state.get(input)?.map(|tensor| (output.to_owned(), tensor)));
        }
        state.undo();
        let ports = &self.session.0.model.0.ir.outputs;
        outputs.0.sort_by_cached_key(|(name, _)| ports.iter().position(|port| port.name == *name));
        Ok(outputs)
    }

    /// Runs into `outputs`, none of which is carried. Without them, the last segment is compiled
    /// and shown but not run.
    pub fn run_into(
        &mut self,
        outputs: Option<&mut [(&str, TensorViewMut)]>,
        watcher: Option<&mut dyn Watcher>,
    ) -> Result<()> {
        let Some(state) = &mut self.state else {
            return self.session.watch(&self.inputs, outputs, watcher);
        };
        state.watch(&self.inputs, outputs, watcher)?;
        state.undo();
        Ok(())
    }

    pub fn explain(&mut self) -> Result<Explanation> {
        let mut report = Explanation::new(self.session);
        self.run_into(None, Some(&mut report)).map(|()| report)
    }
}
