//! Putting a step together.

use std::collections::HashMap;

use graphc_heuristics::{Question, Topic};
use graphc_ir::{Dim, Result, Value};
use graphc_plan::{Address, Axis, Cost, Nest, Operand, Step, View, Work};

use crate::Lowering;

/// The heuristic judges only the typical call. With open extents, the others use threads from
/// this size, or from wherever that judgement shows the line to be.
const THREADS_FROM_CYCLES: i64 = 8000;

/// The operands of a step that is being made.
#[derive(Default)]
pub(crate) struct Draft {
    pub operands: Vec<Operand>,
    addresses: Vec<Address>,
    /// The operand that holds each value, for those that are in memory.
    pub bound: HashMap<Value, usize>,
    pub results: Vec<(Value, View)>,
}

impl Draft {
    /// Adds an operand that is read, and that reaches along further axes.
    pub fn read_reaching(&mut self, view: &View, reach: Vec<Axis>) -> usize {
        self.operands.push(Operand {
            dtype: view.dtype,
            axes: view.axes.clone(),
            reach,
            is_written: false,
        });
        self.addresses
            .push(Address { buffer: view.buffer, offset: &view.offset * view.dtype.size() });
        self.operands.len() - 1
    }

    pub fn read(&mut self, view: &View) -> usize {
        self.read_reaching(view, Vec::new())
    }

    pub fn write(&mut self, view: &View) -> usize {
        let operand = self.read(view);
        self.operands[operand].is_written = true;
        operand
    }

    /// Adds the operand that `value` is computed into, over the loops of `domain`.
    pub fn write_result(&mut self, value: Value, view: View, domain: &[Dim]) -> usize {
        let operand = self.write(&view.broadcast(domain));
        self.bound.insert(value, operand);
        self.results.push((value, view));
        operand
    }
}

impl Lowering<'_, '_> {
    /// Adds the operand that holds `value`, over the loops of `domain`, unless there is one.
    pub(crate) fn bind(
        &mut self,
        draft: &mut Draft,
        value: Value,
        domain: &[Dim],
    ) -> Result<usize> {
        if !draft.bound.contains_key(&value) {
            let operand = draft.read(&self.view(value)?.broadcast(domain));
            draft.bound.insert(value, operand);
        }
        Ok(draft.bound[&value])
    }

    /// Appends the step that carries out `nodes`, on behalf of `owner`.
    pub(crate) fn push(
        &mut self,
        owner: Value,
        nodes: &[Value],
        draft: Draft,
        work: Work,
        cost: Cost,
    ) {
        let nest = Nest { operands: draft.operands, work };
        let threads_from = self.threads_from(owner, &nest, &cost);
        self.plan.steps.push(Step {
            nest,
            addresses: draft.addresses,
            cost,
            threads_from,
            nodes: nodes.to_vec(),
            results: draft.results,
            label: self.graph[owner].label.clone(),
        });
    }

    /// The typical rows, depth and columns of a step. Only a product has a depth.
    fn outline(&self, nest: &Nest, cost: &Cost) -> [i64; 3] {
        let typical = |dim: &Dim| self.plan.extents.typical(dim).max(1);
        match (&nest.work, &cost.arithmetic) {
            (Work::Product(product), Some((operations, _))) => {
                let m = typical(&(product.outer.iter().product::<Dim>() * &product.rows));
                let n = typical(&product.columns);
                [m, typical(operations) / 2 / m / n, n]
            }
            (Work::Rows(rows), _) => {
                let (columns, rows) = rows.extents.split_last().expect("they are arranged");
                [typical(&rows.iter().product()), 0, typical(columns)]
            }
            // As if each unit were a row whose elements take a cycle each.
            _ => {
                let units = typical(&nest.units());
                [units, 0, typical(&cost.effort) / Cost::PER_CYCLE / units]
            }
        }
    }

    fn threads_from(&mut self, owner: Value, nest: &Nest, cost: &Cost) -> i64 {
        let threads = self.context.settings.threads;
        let is_scatter = nest
            .program()
            .iter()
            .flat_map(|program| &program.calls)
            .any(|call| call.indexed.is_some_and(|by| nest.operands[by.operand].is_written));
        if threads == 1 || is_scatter || nest.units() == 1 {
            return i64::MAX;
        }
        let effort = self.plan.extents.typical(&cost.effort);
        let [m, k, n] = self.outline(nest, cost);
        let bits = cost.arithmetic.as_ref().map_or(0, |(_, dtype)| 8 * dtype.size() as i64);
        let features = [
            ("cycles", effort / Cost::PER_CYCLE),
            ("units", self.plan.extents.typical(&nest.units())),
            ("threads", threads as i64),
            ("m", m),
            ("k", k),
            ("n", n),
            ("activation_bits", bits),
        ];
        let question = Question::new(Topic::Threads, features, ["one", "all"]);
        let usual = THREADS_FROM_CYCLES * Cost::PER_CYCLE;
        match self.context.ask(&self.graph[owner], question) {
            0 => usual.max(effort.saturating_add(1)),
            _ => usual.min(effort),
        }
    }
}
