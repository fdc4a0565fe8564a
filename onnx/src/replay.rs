//! Building a program's nodes, once for each specialisation.

use std::rc::Rc;

use foldhash::HashMap;
use graphc_ir::{Builder, Dim, Result, Source, Value, bail, ensure};

use crate::call::Call;
use crate::operators::Import;
use crate::program::{ABSENT, Block, Node, Program, Slot};

/// What a slot holds. An optional value is just what is in it.
#[derive(Clone, Debug, Default)]
pub enum Item {
    #[default]
    Nothing,
    Tensor(Value),
    Sequence(Rc<[Value]>),
}

impl Item {
    /// The tensor that this must be.
    pub fn tensor(&self) -> Result<Value> {
        match self {
            Self::Tensor(value) => Ok(*value),
            Self::Sequence(_) => bail!(Invalid, "a sequence stands where a tensor is needed"),
            Self::Nothing => bail!(Invalid, "a tensor that is needed is missing"),
        }
    }
}

/// The state of one specialisation.
pub struct Replay<'a> {
    pub builder: &'a mut Builder,
    program: &'a Program,
    slots: Vec<Item>,
    /// Counts nodes and blocks, since a loop of them may add nothing to the graph.
    steps: usize,
    /// What attention has found out about the lengths that some values describe, for a count of queries.
    pub total_lengths: HashMap<([Option<Value>; 3], Dim), (Dim, bool)>,
}

impl Source for Program {
    fn build(&self, builder: &mut Builder, inputs: &[Option<Value>]) -> Result<Vec<Value>> {
        let slots = vec![Item::Nothing; self.constants.len()];
        let mut replay =
            Replay { builder, program: self, slots, steps: 0, total_lengths: HashMap::default() };
        let inputs = inputs.iter().map(|input| input.map_or(Item::Nothing, Item::Tensor));
        replay.bind(&self.main, inputs.collect())?;
        for node in &self.main.nodes {
            replay.node(node)?;
            replay.offer_to_next_stage(node)?;
        }
        replay.read_all(&self.main.outputs)?.iter().map(Item::tensor).collect()
    }

    /// Converters often write one name for several extents, and other runtimes ignore names.
    fn binds_names(&self) -> bool {
        false
    }
}

impl Replay<'_> {
    /// Builds a subgraph on `inputs`, and returns its outputs.
    pub fn block(&mut self, block: &Block, inputs: Vec<Item>) -> Result<Vec<Item>> {
        self.bind(block, inputs)?;
        block.nodes.iter().try_for_each(|node| self.node(node))?;
        self.read_all(&block.outputs)
    }

    fn bind(&mut self, block: &Block, inputs: Vec<Item>) -> Result<()> {
        let most = self.builder.graph().limits().nodes;
        self.steps += block.nodes.len().max(1);
        ensure!(self.steps <= most, Limit, "the graph has more than {most} nodes");
        let (wanted, given) = (block.inputs.len(), inputs.len());
        ensure!(wanted == given, Invalid, "its graph takes {wanted} input(s), not {given}");
        block.inputs.iter().zip(inputs).for_each(|(&slot, item)| self.slots[slot] = item);
        Ok(())
    }

    fn read_all(&mut self, slots: &[Slot]) -> Result<Vec<Item>> {
        let mut read = |slot: Slot| {
            if let (Item::Nothing, Some(constant)) =
                (&self.slots[slot], &self.program.constants[slot])
            {
                self.slots[slot] = Item::Tensor(self.builder.constant(constant.clone())?);
            }
            Ok(self.slots[slot].clone())
        };
        slots.iter().map(|&slot| read(slot)).collect()
    }

    fn node(&mut self, node: &Node) -> Result<()> {
        self.builder.set_label(Some(node.label.clone()));
        self.import(node).map_err(|error| error.within(node))
    }

    fn import(&mut self, node: &Node) -> Result<()> {
        let inputs = self.read_all(&node.inputs)?;
        let call = Call::new(self.program, node, &inputs);
        let has_sequence = inputs.iter().any(|input| matches!(input, Item::Sequence(_)));
        let results = match node.operator.import {
            Import::Items(import) => import(self, &call)?,
            _ if has_sequence => bail!(Invalid, "it takes no sequence"),
            Import::One(import) => vec![Item::Tensor(import(self.builder, &call)?)],
            Import::Many(import) => {
                import(self.builder, &call)?.into_iter().map(Item::Tensor).collect()
            }
        };
        let count = results.len();
        let mut rest = node.outputs.iter().skip(count);
        ensure!(rest.all(|&slot| slot == ABSENT), Unsupported, "only {count} output(s) can be had");
        for (&slot, result) in node.outputs.iter().zip(results).filter(|&(&slot, _)| slot != ABSENT)
        {
            self.slots[slot] = result;
        }
        Ok(())
    }

    /// Saves a later stage from computing again what the node computed.
    fn offer_to_next_stage(&mut self, node: &Node) -> Result<()> {
        for &slot in &node.outputs {
            if let Item::Tensor(value) = &mut self.slots[slot]
                && !self.builder.graph()[*value].is_constant
            {
                *value = self.builder.checkpoint(&slot.to_string(), *value)?;
            }
        }
        let computed =
            node.last_reads.iter().filter(|&&slot| self.program.constants[slot].is_none());
        computed.for_each(|slot| self.builder.release(&slot.to_string()));
        Ok(())
    }
}
