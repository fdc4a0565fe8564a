//! State, such as a KV cache: tensors that one run writes and the next reads.

use std::mem::swap;

use graphc_heuristics::tuning::memory::LEAST_CAPACITY;
use graphc_ir::{DType, Result, byte_count, error};

use super::call::SessionCall;
use super::outputs::Sink;
use super::{Outputs, Session, Watcher};
use crate::{Tensor, TensorView, TensorViewMut};

/// The capacity of a growing axis of this length. Equal lengths must have equal capacities.
pub(super) fn capacity_for(length: usize) -> usize {
    length.max(LEAST_CAPACITY).next_power_of_two()
}

/// One tensor of a state.
#[derive(Clone, Debug)]
pub(super) struct StateTensor {
    pub dtype: DType,
    pub shape: Vec<usize>,
    /// Whether it is the zeros that the current run started from. If that fails, they are dropped.
    pub is_provisional: bool,
    /// The axis that grows in place, and its capacity.
    growth: Option<(usize, usize)>,
    storage: Tensor,
    /// Receives the next value, unless that is appended.
    spare: Option<Tensor>,
    /// What it was before the last run: its type, its shape, and whether it was provisional.
    previous: (DType, Vec<usize>, bool),
}

impl StateTensor {
    pub fn new(tensor: Tensor) -> Self {
        Self {
            dtype: tensor.dtype(),
            shape: tensor.shape().to_vec(),
            is_provisional: false,
            previous: (tensor.dtype(), tensor.shape().to_vec(), false),
            growth: None,
            storage: tensor,
            spare: None,
        }
    }

    pub fn provisional(dtype: DType, shape: &[usize]) -> Result<Self> {
        Ok(Self { is_provisional: true, ..Self::new(Tensor::zeros(dtype, shape)?) })
    }

    /// The elements in a tensor of their own, which is dense but for the spare capacity of
    /// `growth`.
    fn laid_out(&self, growth: Option<(usize, usize)>) -> Result<Tensor> {
        let padded = |growth: Option<(usize, usize)>| {
            let mut shape = self.shape.clone();
            growth.into_iter().for_each(|(axis, capacity)| shape[axis] = capacity);
            shape
        };
        if let (Some((old, _)), Some((new, _))) = (self.growth, growth)
            && old != new
        {
            return Self::new(self.laid_out(None)?).laid_out(growth);
        }
        let axis = self.growth.or(growth).map_or(0, |(axis, _)| axis);
        let run_bytes =
            |shape: &[usize]| byte_count(self.dtype, &shape[axis..]).map(|bytes| bytes.max(1));
        let (from, to) = (run_bytes(&padded(self.growth))?, run_bytes(&padded(growth))?);
        let used = byte_count(self.dtype, &self.shape[axis..])?;
        let tensor = graphc_ir::Tensor::build(self.dtype, &padded(growth), |bytes| {
            let runs = bytes.chunks_mut(to).zip(self.storage.0.bytes().chunks(from));
            runs.for_each(|(new, old)| new[..used].copy_from_slice(&old[..used]));
            Ok(())
        });
        tensor.map(Tensor)
    }

    pub fn lay_out(&mut self, growth: Option<(usize, usize)>) -> Result<()> {
        if self.growth != growth {
            (self.storage, self.growth) = (self.laid_out(growth)?, growth);
        }
        Ok(())
    }

    /// Its memory. That is the tensor itself only if it has no spare capacity.
    pub fn view(&self) -> TensorView<'_> {
        self.storage.view()
    }

    /// The address to write its next value to: its own if that is appended.
    pub fn next_address(&mut self, dtype: DType, shape: &[usize]) -> Result<usize> {
        let target = match (self.growth, &mut self.spare) {
            (Some(_), _) => &mut self.storage,
            (None, Some(spare)) if (spare.dtype(), spare.shape()) == (dtype, shape) => spare,
            (None, spare) => spare.insert(Tensor::zeros(dtype, shape)?),
        };
        Ok(target.view_mut()?.bytes.as_mut_ptr().expose_provenance())
    }

    /// Adopts the value that was written to [`next_address`](Self::next_address).
    pub fn advance(&mut self, dtype: DType, shape: &[usize]) {
        let (next_dtype, next_shape, is_provisional) = &mut self.previous;
        (*next_dtype, *is_provisional) = (dtype, false);
        shape.clone_into(next_shape);
        self.swap();
    }

    /// Exchanges its value with the previous one. A run overwrites none of that one's elements.
    fn swap(&mut self) {
        if let (None, Some(spare)) = (self.growth, &mut self.spare) {
            swap(&mut self.storage, spare);
        }
        let (dtype, shape, is_provisional) = &mut self.previous;
        swap(&mut self.dtype, dtype);
        swap(&mut self.shape, shape);
        swap(&mut self.is_provisional, is_provisional);
    }
}

/// The tensors that [`Options::carry`](crate::Options::carry) names, such as a decoder's KV cache.
///
/// A run through a state takes only the other inputs, and gives only the other outputs. An output
/// that is its input with more elements after it is appended in place. A run that fails leaves the
/// state as it was. States are independent: a session can serve many, and a clone is a branch.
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
        self.call(inputs, Sink::New(&mut outputs, Some(names)), None)?;
        Ok(outputs)
    }

    pub(crate) fn run_watched(
        &mut self,
        inputs: &[(&str, TensorView)],
        watcher: Option<&mut dyn Watcher>,
    ) -> Result<Outputs> {
        let mut outputs = Outputs::default();
        self.call(inputs, Sink::New(&mut outputs, None), watcher)?;
        Ok(outputs)
    }

    /// As [`Session::run_into`], but it also allocates when a tensor of the state outgrows its
    /// capacity.
    pub fn run_into(
        &mut self,
        inputs: &[(&str, TensorView)],
        outputs: &mut [(&str, TensorViewMut)],
    ) -> Result<()> {
        self.call(inputs, Sink::Given(outputs), None)
    }

    fn call(
        &mut self,
        inputs: &[(&str, TensorView)],
        sink: Sink,
        watcher: Option<&mut dyn Watcher>,
    ) -> Result<()> {
        self.can_undo = false;
        SessionCall { session: &self.session.0, inputs, state: Some(&mut self.tensors) }
            .run(Some(sink), watcher)?;
        self.can_undo = true;
        Ok(())
    }

    /// Compiles what the next run, on these inputs, would need. The state stays as it is.
    pub fn prepare(&mut self, inputs: &[(&str, TensorView)]) -> Result<()> {
        self.watch(inputs, None)
    }

    /// As [`prepare`](Self::prepare), and shows each segment to `watcher`.
    pub(crate) fn watch(
        &mut self,
        inputs: &[(&str, TensorView)],
        watcher: Option<&mut dyn Watcher>,
    ) -> Result<()> {
        self.can_undo = false;
        SessionCall { session: &self.session.0, inputs, state: Some(&mut self.tensors) }
            .run(None, watcher)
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
                tensor.iter_mut().for_each(StateTensor::swap);
                tensor.take_if(|tensor| tensor.is_provisional);
            }
        }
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
        self.tensors[self.pair(input)?].as_ref().map(|tensor| tensor.laid_out(None)).transpose()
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
