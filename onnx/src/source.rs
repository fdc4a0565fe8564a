//! A program as the source of a model: replayed through the table of operators.

use graphc_frontend::{Source, Tracer};
use graphc_ir::{Constant, Result, Value, bail};

use crate::call::{Call, Item};
use crate::operator::Import;
use crate::operators;
use crate::program::OnnxProgram;
use crate::replay::Replay;

impl Source for OnnxProgram {
    fn build(&self, tracer: &mut Tracer, inputs: &[Option<Value>]) -> Result<Vec<Value>> {
        Replay::main(self, tracer, inputs, dispatch)
    }

    /// Converters often write one name for several extents, and other runtimes ignore names.
    fn binds_names(&self) -> bool {
        false
    }

    fn placeholder(&self, symbol: &str) -> Option<&str> {
        self.placeholders.get(symbol).map(String::as_str)
    }

    fn ops(&self) -> Vec<String> {
        self.main.all_nodes().iter().map(|node| node.operator.name.to_owned()).collect()
    }

    fn weights(&self) -> Vec<&Constant> {
        self.constants.iter().flatten().collect()
    }
}

fn dispatch(replay: &mut Replay, call: &Call) -> Result<Vec<Item>> {
    let has_sequence = call.items.iter().any(|input| matches!(input, Item::Sequence(_)));
    match operators::get(call.node.operator).import {
        Import::Items(import) => import(replay, call),
        Import::One(_) | Import::Many(_) if has_sequence => bail!(Invalid, "it takes no sequence"),
        Import::One(import) => Ok(vec![Item::Tensor(import(replay.tracer, call)?)]),
        Import::Many(import) => {
            Ok(import(replay.tracer, call)?.into_iter().map(Item::Tensor).collect())
        }
    }
}
