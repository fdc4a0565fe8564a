//! `cse`: computes equal nodes once.

use std::collections::hash_map::Entry;

use graphc_ir::{Graph, Result};
use rustc_hash::FxHashMap;

use crate::Context;

pub(crate) fn run(graph: &Graph, _: &mut Context) -> Result<Graph> {
    let mut seen = FxHashMap::default();
    graph.rebuild(|builder, value, replaced| {
        let node = &graph[value];
        Ok(match seen.entry((&node.op, replaced.of(&node.operands))) {
            Entry::Occupied(earlier) => *earlier.get(),
            Entry::Vacant(first) => *first.insert(builder.copy(graph, value, replaced)?),
        })
    })
}
