//! Turns long functions of one byte, such as a quantised activation, into tables.

use std::collections::HashMap;

use graphc_heuristics::effort::is_costly;
use graphc_heuristics::tuning::rows::LEAST_LOOKED_UP;
use graphc_ir::{Builder, Extents, Graph, Limits, Op, Recipe, Result, Tensor, Value};
use graphc_passes::matching::{is_byte, is_single, small_constant, unbroadcast};
use graphc_plan::machine::Routine;

use super::{Instruction, Load};

const ENTRIES: usize = 256;

/// Maps from one byte to another, of whose results only the last is read elsewhere.
pub(super) struct Lookup {
    source: Value,
    /// In order.
    pub maps: Vec<Value>,
}

fn scalar(graph: &Graph, value: Value) -> Option<Tensor> {
    let value = unbroadcast(graph, value);
    small_constant(graph, value).filter(|_| is_single(graph.shape(value)))?.reshaped(&[]).ok()
}

/// The lookups among `members` that pay. No two share a map.
pub(super) fn find(graph: &Graph, members: &[Value]) -> Vec<Lookup> {
    // For each map, the earliest byte that it is a function of.
    let mut sources: HashMap<Value, Value> = HashMap::new();
    for &value in members.iter().filter(|&&x| matches!(graph[x].op, Op::Map(..))) {
        let varying = graph[value].operands.iter().filter(|&&x| scalar(graph, x).is_none());
        let mut origins = varying.map(|x| *sources.get(x).unwrap_or(x));
        if let Some(source) = origins.next()
            && origins.all(|other| other == source)
            && is_byte(graph[source].ty.dtype)
            && graph.shape(source) == graph.shape(value)
        {
            sources.insert(value, source);
        }
    }

    let mut lookups: Vec<Lookup> = Vec::new();
    for &last in members.iter().rev().filter(|&&x| is_byte(graph[x].ty.dtype)) {
        let is_taken = lookups.iter().any(|lookup| lookup.maps.contains(&last));
        let Some(&source) = sources.get(&last).filter(|_| !is_taken) else { continue };
        let mut maps = graph.ancestors([last], |x| !sources.contains_key(&x));
        maps.retain(|x| sources.contains_key(x));
        let is_inner =
            |&x: &Value| !graph.is_output(x) && graph.users(x).all(|user| maps.contains(&user));
        let is_slow =
            |&x: &Value| matches!(graph[x].op, Op::Map(function, _) if is_costly(function));
        if maps[..maps.len() - 1].iter().all(is_inner)
            && (maps.len() >= LEAST_LOOKED_UP || maps.iter().any(is_slow))
        {
            lookups.push(Lookup { source, maps });
        }
    }
    lookups
}

impl Lookup {
    pub fn result(&self) -> Value {
        self.maps[self.maps.len() - 1]
    }

    pub fn instruction(&self, graph: &Graph) -> Result<Instruction> {
        let load = Some(Load::Table(self.table(graph)?));
        Ok(Instruction { load, ..Instruction::new(Routine::Lookup, &[self.source], self.result()) })
    }

    /// The result for each pattern of the source's bits.
    fn table(&self, graph: &Graph) -> Result<Recipe> {
        let mut b = Builder::new(Extents::default(), Limits::default());
        let patterns = Tensor::build(graph[self.source].ty.dtype, &[ENTRIES], |bytes| {
            bytes.iter_mut().zip(0..=u8::MAX).for_each(|(byte, pattern)| *byte = pattern);
            Ok(())
        })?;
        let mut copies = HashMap::from([(self.source, b.constant(patterns)?)]);
        for &map in &self.maps {
            let copy = |&x: &Value| match scalar(graph, x) {
                Some(number) => b.constant(number),
                None => Ok(copies[&x]),
            };
            let operands = graph[map].operands.iter().map(copy).collect::<Result<Vec<_>>>()?;
            copies.insert(map, b.add(graph[map].op.clone(), &operands)?);
        }
        Ok(Recipe::of(b.graph(), copies[&self.result()]))
    }
}
