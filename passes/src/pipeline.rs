//! The order of the graph passes.

use graphc_ir::{Graph, Result};

use crate::Context;

/// A rewrite of a whole graph into one with the same meaning.
#[derive(Clone, Copy)]
pub struct Pass {
    /// What `--disable` and `--after` call it.
    pub name: &'static str,
    /// One line on what it does.
    pub summary: &'static str,
    /// Whether lowering depends on it, so that it can't be switched off.
    pub is_required: bool,
    /// The rewrite.
    pub run: fn(&Graph, &mut Context) -> Result<Graph>,
}

/// The passes in the order in which they run. One may come more than once.
pub const PASSES: &[Pass] = &[];

/// Runs the passes that are switched on, and shows each one's result to `observe`.
pub fn optimise(
    mut graph: Graph,
    context: &mut Context,
    mut observe: impl FnMut(&Pass, &Graph) -> Result<()>,
) -> Result<Graph> {
    for pass in PASSES {
        if pass.is_required || context.settings.runs(pass.name) {
            let _span = tracing::debug_span!("pass", pass.name).entered();
            graph = (pass.run)(&graph, context).map_err(|error| error.within(pass.name))?;
            if cfg!(debug_assertions) {
                graph.verify().map_err(|error| error.within(pass.name))?;
            }
            observe(pass, &graph)?;
        }
    }
    Ok(graph)
}
