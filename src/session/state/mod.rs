//! State, such as a KV cache: tensors that one run writes and the next reads.

mod batch;
mod tensor;

use graphc_ir::{Result, ensure, error};

pub(super) use self::tensor::{Layout, StateTensor};
use super::call::SessionCall;
use super::outputs::Sink;
use super::{Outputs, Session, Watcher};
use crate::{Tensor, TensorView, TensorViewMut};

/// The tensors that [`Options::carry`](crate::Options::carry) names, such as a decoder's KV cache.
///
/// A run through a state takes only the other inputs, and gives only the other outputs. An output
/// that is its input with more elements after it is appended in place. A run that fails leaves the
/// state as it was. States are independent: a session can serve many, and a clone is a branch,
/// which shares the pages of a KV cache that the two have in common.
///
/// A tensor starts as zeros. An axis that grows starts empty, and any other has the size that the
/// run's inputs give it.
#[derive(Clone, Debug)]
pub struct State {
    session: Session,
    /// In the order of the session's pairs.
    tensors: Vec<Option<StateTensor>>,
    /// Whether the last thing that happened to it was a run that succeeded.
    can_undo: bool,
}

impl State {
    pub(super) fn new(session: Session) -> Self {
        Self {
            tensors: vec![None; session.0.signature.state_pairs.len()],
            session,
            can_undo: false,
        }
    }

    /// As [`Session::run`].
    pub fn run(&mut self, inputs: &[(&str, TensorView)]) -> Result<Outputs> {
        self.run_watched(inputs, None)
    }

    /// As [`Session::run_only`].
    pub fn run_only(&mut self, names: &[&str], inputs: &[(&str, TensorView)]) -> Result<Outputs> {
        let mut outputs = Outputs::default();
        self.call(inputs, Some(Sink::New(&mut outputs, Some(names))), None)?;
        Ok(outputs)
    }

    pub(crate) fn run_watched(
        &mut self,
        inputs: &[(&str, TensorView)],
        watcher: Option<&mut dyn Watcher>,
    ) -> Result<Outputs> {
        let mut outputs = Outputs::default();
        self.call(inputs, Some(Sink::New(&mut outputs, None)), watcher)?;
        Ok(outputs)
    }

    /// As [`Session::run_into`], but it also allocates when a tensor of the state outgrows its
    /// capacity or its last page.
    pub fn run_into(
        &mut self,
        inputs: &[(&str, TensorView)],
        outputs: &mut [(&str, TensorViewMut)],
    ) -> Result<()> {
        self.watch(inputs, Some(outputs), None)
    }

    fn call(
        &mut self,
        inputs: &[(&str, TensorView)],
        sink: Option<Sink>,
        watcher: Option<&mut dyn Watcher>,
    ) -> Result<()> {
        self.can_undo = false;
        let runs = sink.is_some();
        SessionCall { session: &self.session.0, inputs, state: Some(&mut self.tensors) }
            .run(sink, watcher)?;
        self.can_undo = runs;
        Ok(())
    }

    /// Compiles what the next run, on these inputs, would need. The state stays as it is.
    pub fn prepare(&mut self, inputs: &[(&str, TensorView)]) -> Result<()> {
        self.call(inputs, None, None)
    }

    /// As [`Session::watch`].
    pub(crate) fn watch(
        &mut self,
        inputs: &[(&str, TensorView)],
        outputs: Option<&mut [(&str, TensorViewMut)]>,
        watcher: Option<&mut dyn Watcher>,
    ) -> Result<()> {
        self.call(inputs, outputs.map(Sink::Given), watcher)
    }

    pub(crate) fn session(&self) -> &Session {
        &self.session
    }

    /// Takes back the last run, for a caller that fails after it. Once the state has been used
    /// again, this does nothing.
    #[doc(hidden)]
    pub fn undo(&mut self) {
        if std::mem::take(&mut self.can_undo) {
            for tensor in &mut self.tensors {
                tensor.iter_mut().for_each(StateTensor::undo);
                tensor.take_if(|tensor| tensor.is_provisional);
            }
        }
    }

    /// Cuts each tensor back to its first `length` positions, if it has more. It fails, and changes
    /// nothing, if one has no axis that grows.
    pub fn truncate(&mut self, length: usize) -> Result<()> {
        let (signature, mut cut) = (&self.session.0.signature, self.tensors.clone());
        for (tensor, &(input, _)) in cut.iter_mut().zip(&signature.state_pairs) {
            let Some(tensor) = tensor else { continue };
            let axis = tensor.growing_axis().or_else(|| signature.growing_axis(input));
            let (name, axis) = (&signature.input_names.list[input], axis.unwrap_or(usize::MAX));
            ensure!(
                axis < tensor.shape.len(),
                Input,
                "{name:?} does not grow, and so can't be cut back"
            );
            tensor.truncate(axis, length)?;
        }
        (self.tensors, self.can_undo) = (cut, false);
        Ok(())
    }

    /// Forgets every tensor.
    pub fn reset(&mut self) {
        self.tensors.fill(None);
        self.can_undo = false;
    }

    fn pair(&self, input: &str) -> Result<usize> {
        let signature = &self.session.0.signature;
        let position = signature.input_names.position(input)?;
        let pair = signature.state_pairs.iter().position(|&(input, _)| input == position);
        pair.ok_or_else(|| error!(Input, "input {input:?} is not carried"))
    }

    /// A copy of what the next run will get as this input, unless it has no value yet.
    pub fn get(&self, input: &str) -> Result<Option<Tensor>> {
        self.tensors[self.pair(input)?].as_ref().map(|tensor| tensor.dense()).transpose()
    }

    /// Sets what the next run will get as this input.
    pub fn set(&mut self, input: &str, tensor: TensorView) -> Result<()> {
        let pair = self.pair(input)?;
        self.tensors[pair] = Some(StateTensor::new(Tensor(tensor.copied()?)));
        self.can_undo = false;
        Ok(())
    }
}

#[cfg(test)]
mod tests {
    use crate::{Model, Options, Session, TensorView};

    #[test]
    fn a_failed_run_gives_no_value_to_the_unset_part_of_a_state() {
        let source = "gir 1
            dim n = 2
            input set : f32[1]
            input unset : f32[n]
            input index : i64[n]
            %picked = gather(%set, %index, axis=0)
            %sum = add(%unset, %picked)
            output same = %set
            output sum = %sum";
        let options = Options::new().carry("same", "set").carry("sum", "unset");
        let session = Session::new(&Model::from_gir(source).unwrap(), &options).unwrap();
        let mut state = session.new_state();
        state.set("set", TensorView::new(&[1], &[5.0_f32]).unwrap()).unwrap();

        assert!(state.run(&[("index", TensorView::new(&[3], &[9_i64; 3]).unwrap())]).is_err());
        assert!(state.get("unset").unwrap().is_none());
        state.run(&[("index", TensorView::new(&[2], &[0_i64; 2]).unwrap())]).unwrap();
        assert_eq!(state.get("unset").unwrap().unwrap().as_slice::<f32>().unwrap(), [5.0; 2]);
    }
}
