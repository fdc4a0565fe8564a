//! `dce`: drops the nodes that no output depends on.

use graphc_ir::{Graph, Result};

use crate::Context;

pub(crate) fn run(graph: &Graph, _: &mut Context) -> Result<Graph> {
    graph.rebuild(|builder, value, replaced| builder.copy(graph, value, replaced))
}
