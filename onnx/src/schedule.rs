//! Putting a graph's nodes in order, and dropping those that no output needs.

use foldhash::{HashMap, HashSet};
use graphc_ir::{Result, bail};

use crate::program::{ABSENT, Node, Slot, Subgraph};

/// The block that computes `outputs`. Slots below `first_own` belong to enclosing graphs.
pub fn block(
    inputs: Vec<Slot>,
    nodes: Vec<Node>,
    outputs: Vec<Slot>,
    first_own: Slot,
) -> Result<Subgraph> {
    let order = order(&nodes)?;
    let mut nodes: Vec<_> = nodes.into_iter().map(Some).collect();
    let mut needed: HashSet<_> = outputs.iter().copied().collect();
    let mut live = Vec::with_capacity(nodes.len());
    for mut node in order.into_iter().rev().filter_map(|index| nodes[index].take()) {
        for output in node.outputs.iter_mut().filter(|output| !needed.contains(*output)) {
            *output = ABSENT;
        }
        if node.outputs.iter().any(|&output| output != ABSENT) {
            node.last_reads = node.reads().filter(|&slot| needed.insert(slot)).collect();
            live.push(node);
        }
    }
    live.reverse();
    let captures = itertools::sorted(needed.into_iter().filter(|&slot| slot < first_own)).collect();
    Ok(Subgraph { inputs, nodes: live, outputs, captures })
}

/// The file's own order, except that a node is brought forward if an earlier one reads it.
fn order(nodes: &[Node]) -> Result<Vec<usize>> {
    #[derive(Clone, Copy, PartialEq)]
    enum Visit {
        Unseen,
        Waiting,
        Placed,
    }
    let producers: HashMap<_, _> = (nodes.iter().enumerate())
        .flat_map(|(index, node)| node.outputs.iter().map(move |&slot| (slot, index)))
        .collect();
    let mut states = vec![Visit::Unseen; nodes.len()];
    let mut order = Vec::with_capacity(nodes.len());
    let mut stack: Vec<_> = (0..nodes.len()).rev().collect();
    while let Some(index) = stack.pop() {
        match states[index] {
            Visit::Unseen => {
                states[index] = Visit::Waiting;
                stack.push(index);
                for &producer in nodes[index].reads().filter_map(|slot| producers.get(&slot)) {
                    match states[producer] {
                        Visit::Unseen => stack.push(producer),
                        Visit::Waiting => bail!(Invalid, "{} is part of a cycle", nodes[index]),
                        Visit::Placed => {}
                    }
                }
            }
            Visit::Waiting => {
                states[index] = Visit::Placed;
                order.push(index);
            }
            Visit::Placed => {}
        }
    }
    Ok(order)
}
