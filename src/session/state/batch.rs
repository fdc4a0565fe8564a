//! Running several states in one call.

use std::sync::Arc;

use graphc_ir::{Result, ensure};

use super::State;
use crate::session::call::{SessionCall, run_together};
use crate::session::outputs::Sink;
use crate::{Outputs, Session, TensorView};

impl Session {
    /// Runs each of several states on its inputs, and reads the weights only once for them all.
    ///
    /// Each gets the very results that [`State::run`] would give it, whatever its length, and states
    /// may join or leave between calls. If one fails, all are left as they were.
    pub fn run_batch(
        &self,
        steps: &mut [(&mut State, &[(&str, TensorView)])],
    ) -> Result<Vec<Outputs>> {
        let are_own = steps.iter().all(|(state, _)| Arc::ptr_eq(&state.session.0, &self.0));
        ensure!(are_own, Input, "a state belongs to another session");
        let mut outputs = vec![Outputs::default(); steps.len()];
        let calls = steps.iter_mut().zip(&mut outputs).map(|((state, inputs), outputs)| {
            let call = SessionCall { session: &self.0, inputs, state: Some(&mut state.tensors) };
            (call, Sink::New(outputs, None))
        });
        let have_run = run_together(calls.collect());
        for (index, (state, _)) in steps.iter_mut().enumerate() {
            state.can_undo = have_run[index];
        }

        // The others run alone, which finds what is wrong or else gets past it.
        let mut rest = steps.iter_mut().zip(&mut outputs).filter(|((state, _), _)| !state.can_undo);
        let outcome = rest.try_for_each(|((state, inputs), outputs)| {
            state.call(inputs, Some(Sink::New(outputs, None)), None)
        });
        if outcome.is_err() {
            steps.iter_mut().for_each(|(state, _)| state.undo());
        }
        outcome.map(|()| outputs)
    }
}
