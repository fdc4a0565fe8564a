//! Finding size hints at which a set of guards holds.
//!
//! A declared model has no real sizes yet. Its ops state what they need, and the hints are only a
//! witness that some sizes meet it all.

use std::collections::BTreeSet;

use itertools::Itertools;

use crate::{Guard, Sizes, Symbol};

/// Bounds the search. A real model needs a step for each symbol that must change.
const MOST_STEPS: usize = 256;
/// Sizes up to this one are tried in turn, which finds multiples. Beyond it, powers of two are.
const MOST_SCANNED: i64 = 1024;

/// Hints that meet `guards` and `new`, of which few differ from `hints`.
pub(crate) fn hints_for(guards: &BTreeSet<Guard>, new: &Guard, hints: &Sizes) -> Option<Sizes> {
    let guards = [new].into_iter().chain(guards).collect();
    let mut search = Search { guards, hints: hints.clone(), moved: Vec::new(), steps: 0 };
    search.mend().then_some(search.hints)
}

struct Search<'a> {
    guards: Vec<&'a Guard>,
    hints: Sizes,
    /// A symbol moves once on each path, so that every path ends.
    moved: Vec<Symbol>,
    steps: usize,
}

impl Search<'_> {
    fn mend(&mut self) -> bool {
        let Some(&broken) = self.guards.iter().find(|guard| !guard.holds(&self.hints)) else {
            return true;
        };
        for symbol in broken.dim().symbols().into_iter().rev() {
            let Some(&old) = self.hints.get(&symbol).filter(|_| !self.moved.contains(&symbol))
            else {
                continue;
            };
            self.moved.push(symbol.clone());
            for size in self.candidates(broken, &symbol) {
                self.steps += 1;
                self.hints.insert(symbol.clone(), size);
                if self.steps <= MOST_STEPS && self.mend() {
                    return true;
                }
            }
            self.moved.pop();
            self.hints.insert(symbol, old);
            if self.steps > MOST_STEPS {
                break;
            }
        }
        false
    }

    /// Sizes that mend `broken`, and then small ones, which leave room for other symbols to.
    fn candidates(&self, broken: &Guard, symbol: &Symbol) -> Vec<i64> {
        let mut sizes: Sizes = (broken.dim().symbols().into_iter())
            .filter_map(|own| Some((own.clone(), *self.hints.get(&own)?)))
            .collect();
        let mut at = |size| {
            sizes.insert(symbol.clone(), size);
            (broken.dim().evaluate(&sizes), broken.holds(&sizes))
        };
        let root = (at(0).0.zip(at(1).0))
            .and_then(|(first, second)| first.checked_div(first.checked_sub(second)?));
        let scanned = (2..=MOST_SCANNED).chain((11..32).map(|power| 1 << power));
        let mending = root.filter(|&root| root > 1).into_iter().chain(scanned);
        let mending = mending.filter(|&size| at(size).1).take(2).collect_vec();
        // An equality that holds only of empty tensors is a mistake.
        let least = matches!(broken, Guard::NonNegative(_)).then_some(0);
        mending.into_iter().chain([1]).chain(least).unique().collect()
    }
}
