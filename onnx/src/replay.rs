//! Building a program's nodes, once for each specialisation.

use std::cell::Cell;
use std::rc::Rc;

use foldhash::HashMap;
use graphc_frontend::Tracer;
use graphc_ir::{Dim, Result, Value, ensure};

use crate::call::{Call, Item};
use crate::program::{ABSENT, Node, OnnxProgram, Slot, Subgraph};

/// The state of one specialisation.
pub struct Replay<'a> {
    pub tracer: &'a mut Tracer,
    program: &'a OnnxProgram,
    dispatch: Dispatch,
    slots: Vec<Item>,
    /// Counts nodes and blocks, since a loop of them may add nothing to the graph.
    steps: Rc<Cell<usize>>,
    pub total_lengths: TotalLengths,
}

/// Builds one node from its inputs, by whatever its operator's row says.
pub type Dispatch = fn(&mut Replay, &Call) -> Result<Vec<Item>>;

/// What attention has found out about the lengths that some values describe, for a count of queries.
type TotalLengths = HashMap<([Option<Value>; 3], Dim), (Dim, bool)>;

/// What the subgraphs of a node can see. Building one in it leaves the node's own replay untouched.
pub struct Scope<'a> {
    program: &'a OnnxProgram,
    dispatch: Dispatch,
    slots: Vec<Item>,
    steps: Rc<Cell<usize>>,
    total_lengths: TotalLengths,
}

impl Scope<'_> {
    /// Builds a subgraph on `inputs`, and returns its outputs.
    pub fn block(
        &self,
        tracer: &mut Tracer,
        block: &Subgraph,
        inputs: Vec<Item>,
    ) -> Result<Vec<Item>> {
        let Self { program, dispatch, .. } = *self;
        let (slots, total_lengths) = (self.slots.clone(), self.total_lengths.clone());
        Replay { tracer, program, dispatch, slots, steps: self.steps.clone(), total_lengths }
            .block(block, inputs)
    }
}

impl<'a> Replay<'a> {
    /// The scope of the current node.
    pub fn scope(&self) -> Scope<'a> {
        let Self { program, dispatch, .. } = *self;
        let (slots, total_lengths) = (self.slots.clone(), self.total_lengths.clone());
        Scope { program, dispatch, slots, steps: self.steps.clone(), total_lengths }
    }

    /// Builds the main graph of `program` on those of its inputs that are given.
    pub fn main(
        program: &OnnxProgram,
        tracer: &mut Tracer,
        inputs: &[Option<Value>],
        dispatch: Dispatch,
    ) -> Result<Vec<Value>> {
        let (slots, total_lengths) =
            (vec![Item::Nothing; program.constants.len()], HashMap::default());
        let mut replay =
            Replay { tracer, program, dispatch, slots, steps: Rc::default(), total_lengths };
        let inputs = inputs.iter().map(|input| input.map_or(Item::Nothing, Item::Tensor));
        replay.bind(&program.main, inputs.collect())?;
        for node in &program.main.nodes {
            replay.node(node)?;
            replay.offer_to_next_segment(node)?;
        }
        replay.read_all(&program.main.outputs)?.iter().map(Item::tensor).collect()
    }

    /// Builds a subgraph on `inputs`, and returns its outputs.
    pub fn block(&mut self, block: &Subgraph, inputs: Vec<Item>) -> Result<Vec<Item>> {
        self.bind(block, inputs)?;
        let label = self.tracer.label().clone();
        block.nodes.iter().try_for_each(|node| self.node(node))?;
        self.tracer.set_label(label);
        self.read_all(&block.outputs)
    }

    fn bind(&mut self, block: &Subgraph, inputs: Vec<Item>) -> Result<()> {
        let most = self.tracer.graph().limits().nodes;
        self.steps.update(|steps| steps + block.nodes.len().max(1));
        ensure!(self.steps.get() <= most, Limit, "the graph has more than {most} nodes");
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
                self.slots[slot] = Item::Tensor(self.tracer.constant(constant.clone())?);
            }
            Ok(self.slots[slot].clone())
        };
        slots.iter().map(|&slot| read(slot)).collect()
    }

    fn node(&mut self, node: &Node) -> Result<()> {
        self.tracer.enter(node.label.clone());
        self.import(node).map_err(|error| error.within(node))?;
        self.tracer.leave();
        Ok(())
    }

    fn import(&mut self, node: &Node) -> Result<()> {
        let inputs = self.read_all(&node.inputs)?;
        let call = Call::new(self.program, node, &inputs);
        let results = (self.dispatch)(self, &call)?;
        self.follow_loose_values(node, &inputs, &results)?;
        let count = results.len();
        let mut rest = node.outputs.iter().skip(count);
        ensure!(rest.all(|&slot| slot == ABSENT), Unsupported, "only {count} output(s) can be had");
        for (&slot, result) in node.outputs.iter().zip(results).filter(|&(&slot, _)| slot != ABSENT)
        {
            self.slots[slot] = result;
        }
        Ok(())
    }

    /// Sees that only operators which can't tell read a value [of uncertain rank](Tracer::is_loose).
    fn follow_loose_values(
        &mut self,
        node: &Node,
        inputs: &[Item],
        results: &[Item],
    ) -> Result<()> {
        let is_loose = |item: &Item| matches!(*item, Item::Tensor(x) if self.tracer.is_loose(x));
        if !inputs.iter().any(is_loose) {
            return Ok(());
        }
        let operands = Vec::from_iter(inputs.iter().filter_map(|item| item.tensor().ok()));
        match node.operator.name {
            // These read a condition, or give the very same values.
            "If" | "Identity" => {}
            "Cast" | "Not" | "And" | "Or" | "Xor" | "Add" | "Sub" | "Mul" | "Div" | "Min"
            | "Max" | "Less" | "Greater" | "Equal" | "Where" => {
                self.tracer.pass_on_looseness(&operands, results[0].tensor()?);
            }
            _ => self.tracer.check_firm(&operands)?,
        }
        Ok(())
    }

    /// Saves the segments after a graph break from computing again what the node computed.
    fn offer_to_next_segment(&mut self, node: &Node) -> Result<()> {
        for &slot in &node.outputs {
            if let Item::Tensor(value) = &mut self.slots[slot]
                && !self.tracer.graph()[*value].is_constant
            {
                *value = self.tracer.checkpoint(&slot.to_string(), *value)?;
            }
        }
        let computed =
            node.last_reads.iter().filter(|&&slot| self.program.constants[slot].is_none());
        computed.for_each(|slot| self.tracer.release(&slot.to_string()));
        Ok(())
    }
}
