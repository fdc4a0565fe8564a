//! Equality saturation on small regions of a graph.

mod rules;
mod term;

use egg::{Id, RecExpr};
pub(crate) use rules::{Rule, calculated, pattern, rule, variable};
pub(crate) use term::{ENode, Head};

/// The equal forms of a region.
pub(crate) type Forms = egg::EGraph<ENode, ()>;

/// A region on its own. Leaves are numbered, so those of identical layers are equal.
pub(crate) type Expression = RecExpr<ENode>;

/// Applies `rules` until `is_enough`, nothing changes, or a limit is reached.
///
/// The limits count nodes and rounds, and never time, so the result is the same on every run.
pub(crate) fn saturate(
    forms: &mut Forms,
    rules: &[Rule],
    mut is_enough: impl FnMut(&Forms) -> bool,
) {
    const MOST_ROUNDS: usize = 10;
    const MOST_NODES: usize = 600;
    restore(forms);
    for _ in 0..MOST_ROUNDS {
        if is_enough(forms) || forms.total_size() > MOST_NODES {
            return;
        }
        let matches: Vec<_> =
            rules.iter().map(|rule| rule.search_with_limit(forms, MOST_NODES)).collect();
        let changes = rules.iter().zip(&matches).map(|(rule, at)| rule.apply(forms, at).len());
        let changes: usize = changes.sum();
        restore(forms);
        if changes == 0 {
            return;
        }
    }
}

/// Restores the invariants of `forms` after changes.
fn restore(forms: &mut Forms) {
    // egg times this for its log, and its real clock spins for up to 200 ms to calibrate itself.
    let (stopped, _) = quanta::Clock::mock();
    quanta::with_clock(&stopped, || forms.rebuild());
}

/// The number that a class is equal to, if there is one.
pub(crate) fn number_in(forms: &Forms, class: Id) -> Option<f64> {
    forms[class].iter().find_map(|term| term.head.as_number())
}
