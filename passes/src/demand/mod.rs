//! `demand`: computes only the rows that somebody reads.
//!
//! | module | job |
//! |---|---|
//! | `reads` | writes what the caller reads into the graph, so that the analysis needs no options |
//! | `rows` | where a value's rows lie, and how they pass through each op |
//! | `analysis` | gives each value the part of it that is read |
//! | `origins` | the ops that read only part of an operand |
//! | `keys`, `score_bound` | which keys an attention reads |
//! | `kept` | builds the ops that find the kept rows in each run |
//! | `rewrite` | builds the graph on those rows |

mod analysis;
mod kept;
mod keys;
mod origins;
mod reads;
mod rewrite;
mod rows;
mod score_bound;

use graphc_ir::{Graph, Result};
pub use reads::Reads;

use self::analysis::Analysis;
use crate::Context;

pub(crate) fn run(graph: &Graph, context: &mut Context) -> Result<Graph> {
    // A body would have to find its rows again in every trip.
    if context.is_in_body {
        return Ok(graph.clone());
    }
    let analysis = Analysis::of(graph, context);
    match analysis.parts.iter().any(Option::is_some) {
        true => rewrite::run(graph, &analysis),
        false => Ok(graph.clone()),
    }
}
