//! One tensor of a state, in the layout that the last run wanted.

use std::mem::swap;

use graphc_heuristics::tuning::memory::LEAST_CAPACITY;
use graphc_ir::{DType, Result, byte_count};
use graphc_plan::{PageFormat, Update};
use graphc_runtime::{Journal, Pages};

use crate::{Tensor, TensorView};

/// The axis of a KV cache's positions.
const PAGED_AXIS: usize = 2;

/// How a run finds a tensor, and leaves its next value.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(in crate::session) enum Layout {
    /// The next value goes elsewhere.
    Dense,
    /// It is dense, and the next value overwrites some of it.
    Scattered,
    /// It is dense but for the spare capacity of this axis.
    Grown {
        axis: usize,
        capacity: usize,
    },
    Paged(PageFormat),
}

impl Layout {
    /// The one for an update that gives this shape. Equal lengths must have equal capacities.
    pub fn of(update: &Update, shape: &[usize]) -> Self {
        match *update {
            Update::Paged(format) => Self::Paged(format),
            Update::Grown { axis, .. } => {
                Self::Grown { axis, capacity: shape[axis].max(LEAST_CAPACITY).next_power_of_two() }
            }
            Update::Scattered => Self::Scattered,
        }
    }

    fn growth(self) -> Option<(usize, usize)> {
        if let Self::Grown { axis, capacity } = self { Some((axis, capacity)) } else { None }
    }
}

#[derive(Clone, Debug)]
pub(in crate::session) struct StateTensor {
    pub dtype: DType,
    pub shape: Vec<usize>,
    /// Whether it is the zeros that the current run started from. If that fails, they are dropped.
    pub is_provisional: bool,
    /// What the last run has overwritten.
    pub journal: Journal,
    layout: Layout,
    /// Empty if there are pages.
    storage: Tensor,
    pages: Option<Pages>,
    /// Receives the next value of a dense one.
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
            journal: Journal::default(),
            previous: (tensor.dtype(), tensor.shape().to_vec(), false),
            layout: Layout::Dense,
            storage: tensor,
            pages: None,
            spare: None,
        }
    }

    pub fn provisional(dtype: DType, shape: &[usize]) -> Result<Self> {
        Ok(Self { is_provisional: true, ..Self::new(Tensor::zeros(dtype, shape)?) })
    }

    /// Its value.
    pub fn dense(&self) -> Result<Tensor> {
        match (&self.pages, self.layout) {
            (Some(pages), _) => pages.to_tensor(self.dtype, &self.shape).map(Tensor),
            (None, Layout::Grown { axis, .. }) => self.regrown(axis, self.shape[axis]),
            (None, _) => Ok(self.storage.clone()),
        }
    }

    /// The elements in new memory with this capacity along `axis`, which alone may have any to spare.
    fn regrown(&self, axis: usize, capacity: usize) -> Result<Tensor> {
        let mut shape = self.shape.clone();
        let used = byte_count(self.dtype, &shape[axis..])?;
        shape[axis] = capacity;
        let run_bytes =
            |shape: &[usize]| byte_count(self.dtype, &shape[axis..]).map(|bytes| bytes.max(1));
        let (from, to) = (run_bytes(self.storage.shape())?, run_bytes(&shape)?);
        let tensor = graphc_ir::Tensor::build(self.dtype, &shape, |bytes| {
            let runs = bytes.chunks_mut(to).zip(self.storage.0.bytes().chunks(from));
            runs.for_each(|(new, old)| new[..used].copy_from_slice(&old[..used]));
            Ok(())
        });
        tensor.map(Tensor)
    }

    pub fn lay_out(&mut self, layout: Layout) -> Result<()> {
        if self.layout == layout {
            return Ok(());
        }
        let axes = [self.layout, layout].map(|layout| layout.growth().map(|(axis, _)| axis));
        if axes[0].is_none() || axes[0] != axes[1] {
            (self.storage, self.pages, self.layout) = (self.dense()?, None, Layout::Dense);
        }
        match layout {
            Layout::Dense | Layout::Scattered => {}
            Layout::Grown { axis, capacity } => self.storage = self.regrown(axis, capacity)?,
            Layout::Paged(format) => {
                let (pages, empty) =
                    (Pages::new(format, &self.storage.0)?, Tensor::zeros(self.dtype, &[0])?);
                (self.pages, self.storage, self.spare) = (Some(pages), empty, None);
            }
        }
        self.layout = layout;
        Ok(())
    }

    /// Its memory. That is the tensor itself only if it is dense.
    pub fn view(&self) -> TensorView<'_> {
        self.storage.view()
    }

    /// The bytes of the pages that this shape needs, if it has pages.
    pub fn paged_bytes(&self, shape: &[usize]) -> Option<u128> {
        Some(self.pages.as_ref()?.bytes_for(shape[PAGED_AXIS]))
    }

    /// The address to write its next value to.
    pub fn next_address(&mut self, dtype: DType, shape: &[usize]) -> Result<usize> {
        if let Some(pages) = &mut self.pages {
            return pages.reserve(self.shape[PAGED_AXIS], shape[PAGED_AXIS]);
        }
        let target = match (self.layout, &mut self.spare) {
            (Layout::Dense, Some(spare)) if (spare.dtype(), spare.shape()) == (dtype, shape) => {
                spare
            }
            (Layout::Dense, spare) => spare.insert(Tensor::zeros(dtype, shape)?),
            _ => &mut self.storage,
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

    /// Goes back to its value before that.
    pub fn undo(&mut self) {
        self.swap();
        self.restore();
    }

    /// Puts back what the last run has overwritten.
    pub fn restore(&mut self) {
        if !self.journal.is_empty() {
            // This allocates only if a branch has been made since.
            let view = self.storage.view_mut().expect("there is no memory to take a run back");
            self.journal.restore(view.bytes);
            self.journal.clear();
        }
    }

    fn swap(&mut self) {
        if let (Layout::Dense, Some(spare)) = (self.layout, &mut self.spare) {
            swap(&mut self.storage, spare);
        }
        let (dtype, shape, is_provisional) = &mut self.previous;
        swap(&mut self.dtype, dtype);
        swap(&mut self.shape, shape);
        swap(&mut self.is_provisional, is_provisional);
    }

    /// The axis along which the last run appended to it.
    pub fn growing_axis(&self) -> Option<usize> {
        self.pages.as_ref().map(|_| PAGED_AXIS).or(self.layout.growth().map(|(axis, _)| axis))
    }

    /// Keeps at most `length` elements along the axis that grows.
    pub fn truncate(&mut self, axis: usize, length: usize) -> Result<()> {
        let (whole, length) = (self.shape[axis], length.min(self.shape[axis]));
        self.shape[axis] = length;
        if let Some(pages) = &mut self.pages {
            pages.truncate(length);
        } else if self.layout.growth().is_none() && length < whole {
            self.storage = self.regrown(axis, length)?;
        }
        Ok(())
    }
}
