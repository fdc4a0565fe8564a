//! The builder's attention, its masks, and rotary embeddings.

use graphc_frontend::emit::{iota, shape_of};
use graphc_frontend::formula::{compute, of};
use graphc_ir::{Attention, DType, Op, Result, RowFunction};

use super::{Builder, Value, dim};
use crate::Extent;

/// Attention.
impl Builder {
    /// `softmax(scale · q · kᵀ + mask) · v`, of f32 `q [B, H, S, D]`, `k [B, G, T, D]` and
    /// `v [B, G, T, E]`, as `[B, H, S, E]`. Each key head serves `H / G` adjacent query heads.
    ///
    /// The mask broadcasts to `[B, H, S, T]`. One of f32 is added. One of bools says which keys
    /// each query sees, and a query that sees none gets the mean of the values.
    ///
    /// For a KV cache, take the earlier keys as an input, [`concat`](Self::concat) the new ones
    /// along axis 2, and make that an output too; likewise the values. With
    /// [`Options::carry`](crate::Options::carry), a [`State`](crate::State) appends to it in place.
    pub fn attention(
        &mut self,
        q: Value,
        k: Value,
        v: Value,
        mask: Option<Value>,
        scale: f32,
    ) -> Result<Value> {
        let operands = Vec::from_iter([q, k, v].into_iter().chain(mask));
        let node = self.attempt("attention", &operands, |graph, operands| {
            let mut operands = operands.to_vec();
            let [batch, heads, queries, _] = shape_of(graph, operands[0])?;
            let [_, _, keys, _] = shape_of(graph, operands[1])?;
            if let Some(mask) = operands.get_mut(3) {
                *mask = graph.with_rank(*mask, 4)?;
                *mask = graph.aligned_to(*mask, &[batch, heads, queries, keys])?;
                if graph.dtype(*mask) == DType::Bool {
                    // Minus infinity would give a query that is padding NaN, which spreads.
                    *mask = compute(graph, of(*mask).select(0.0, f64::from(f32::MIN)))?;
                }
            }
            let attention = Attention::new(scale);
            graph.add_unified(Op::Attention(attention), &operands)
        })?;
        Ok(self.value(node))
    }

    /// The bools `[queries, keys]` that let each query see its own key and those before it, or only
    /// the last `window` of these. The last query's own key is the last one.
    pub fn causal_mask(
        &mut self,
        queries: impl Into<Extent>,
        keys: impl Into<Extent>,
        window: Option<usize>,
    ) -> Result<Value> {
        self.apply("causal_mask", [], |graph, []| {
            let (queries, keys) = (dim(graph, queries), dim(graph, keys));
            let key = iota(graph, &keys, 1, 2)?;
            let own = of(iota(graph, &queries, 0, 2)?) + (keys - queries);
            let own = compute(graph, own)?;
            let is_near = window.map(|window| of(key).above(of(own) - window));
            compute(graph, is_near.into_iter().fold(of(key).at_most(own), |all, more| all & more))
        })
    }

    /// The rotary embedding `x · cos + concat(−x₂, x₁) · sin`, where `x₁` and `x₂` are the halves of
    /// the last axis of the f32 `x`. `cos` and `sin` have that axis too, and broadcast to `x`.
    pub fn rotary(&mut self, x: Value, cos: Value, sin: Value) -> Result<Value> {
        self.apply("rotary", [x, cos, sin], |graph, [x, cos, sin]| {
            let shape = graph.shape(x);
            let operands = [x, graph.aligned_to(cos, &shape)?, graph.aligned_to(sin, &shape)?];
            graph.add(Op::Row(RowFunction::Rotary), &operands)
        })
    }
}
