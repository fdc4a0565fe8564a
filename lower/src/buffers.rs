//! The buffers of a plan that is being made.

use graphc_ir::{DType, Dim, Extents};
use graphc_plan::{Buffer, BufferId, InPlace, Storage, View, Weight};
use rustc_hash::FxHashMap;

#[derive(Default)]
pub(crate) struct Buffers {
    /// The graph's extents, and the capacities of the outputs that grow.
    pub extents: Extents,
    pub in_place: Vec<InPlace>,
    pub list: Vec<Buffer>,
    pub weights: Vec<Weight>,
    of_weights: FxHashMap<Weight, BufferId>,
}

impl Buffers {
    pub fn new(extents: Extents) -> Self {
        Self { extents, ..Self::default() }
    }

    /// A dense tensor in a new buffer.
    pub fn add(&mut self, storage: Storage, dtype: DType, shape: &[Dim]) -> View {
        self.list.push(Buffer { storage, bytes: shape.iter().product::<Dim>() * dtype.size() });
        View::dense(self.list.len() - 1, dtype, shape)
    }

    /// A dense tensor in the arena, whose slot is yet to be chosen.
    pub fn allocate(&mut self, dtype: DType, shape: &[Dim]) -> View {
        self.add(Storage::Arena(0), dtype, shape)
    }

    /// The one buffer of a weight.
    pub fn weight(&mut self, weight: Weight) -> BufferId {
        *self.of_weights.entry(weight).or_insert_with_key(|weight| {
            let storage = Storage::Weight(self.weights.len());
            self.weights.push(weight.clone());
            self.list.push(Buffer { storage, bytes: weight.bytes().into() });
            self.list.len() - 1
        })
    }
}
