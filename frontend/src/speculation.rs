//! Sizes that only a run can tell, and the guesses that a graph is built on meanwhile.
//!
//! Such a size is a run-time symbol with a guessed hint. What the builder concludes from the hint
//! becomes guards, as for any symbol. If the data breaks one, the session *demotes* the symbol: the
//! graph then breaks there, and the next segment is built on the real size. A loop or a branch is
//! demoted likewise, to being unrolled or chosen.

use std::collections::{BTreeSet, HashMap, HashSet};

use graphc_heuristics::tuning::loops::USUAL_COUNT;
use graphc_ir::{DType, Dim, Extents, Function, Guard, Op, Result, Sizes, Symbol, Value, ensure};
use itertools::Itertools;

use crate::Tracer;
use crate::partial_evaluation::Known;

/// Each one traces the model or the body again.
pub(crate) const MOST_REPAIRS: usize = 16;

/// What has been learnt about a model's guesses.
#[derive(Clone, Debug, Default)]
pub struct Speculation {
    /// The run-time symbols, and the labels of the loops and branches, that are demoted.
    pub demoted: BTreeSet<Symbol>,
    /// Hints that suit the model better than the first guess.
    pub hints: Sizes,
}

/// Where in the model the tracer is, and the sizes from data that it has met.
#[derive(Clone, Debug, Default)]
pub(crate) struct Sites {
    /// The position of the current node in each enclosing one, and then a count of its names.
    path: Vec<usize>,
    /// The symbols that come from data, in this segment or an earlier one.
    pub from_data: BTreeSet<Symbol>,
    /// Those whose hints are guesses, in order.
    pub guessed: Vec<Symbol>,
    /// The index of each enclosing loop, as a value and as a symbol.
    pub trips: Vec<(Value, Symbol)>,
    /// The number of enclosing bodies.
    pub depth: usize,
    pub draws: i64,
    pub loose: HashSet<Value>,
    extremes: HashMap<(Function, Dim, Dim), Dim>,
}

/// A state of the tracer that it can go back to.
pub(crate) struct Mark {
    pub len: usize,
    pub extents: Extents,
    sites: Sites,
    known: HashMap<Value, Known>,
    stated_casts: HashSet<Value>,
    label: Option<Symbol>,
}

impl Sites {
    pub fn new(from_data: BTreeSet<Symbol>) -> Self {
        Self { path: vec![0], from_data, ..Self::default() }
    }

    /// A name that this very place in the model gets in every segment.
    pub fn next_name(&mut self, kind: &str) -> Symbol {
        let name = format!("{kind} {}", self.path.iter().join("."));
        self.advance();
        name.into()
    }

    fn advance(&mut self) {
        self.path.last_mut().into_iter().for_each(|count| *count += 1);
    }
}

impl Tracer {
    /// Begins one of the model's nodes.
    pub fn enter(&mut self, label: Symbol) {
        self.set_label(Some(label));
        self.sites.path.push(0);
    }

    /// Ends that node.
    pub fn leave(&mut self) {
        self.sites.path.pop();
        self.sites.advance();
    }

    pub(crate) fn mark(&self) -> Mark {
        Mark {
            len: self.graph().len(),
            extents: self.graph().extents().clone(),
            sites: self.sites.clone(),
            known: self.known.clone(),
            stated_casts: self.stated_casts.clone(),
            label: self.label().clone(),
        }
    }

    pub(crate) fn rewind(&mut self, mark: &Mark) {
        self.builder.rewind(mark.len, mark.extents.clone());
        self.set_label(mark.label.clone());
        self.sites.clone_from(&mark.sites);
        self.known.clone_from(&mark.known);
        self.stated_casts.clone_from(&mark.stated_casts);
    }

    /// As [`rewind`](Self::rewind), but the names and draws that were used stay so.
    pub(crate) fn close(&mut self, mark: &Mark) {
        let (path, draws) = (std::mem::take(&mut self.sites.path), self.sites.draws);
        self.rewind(mark);
        (self.sites.path, self.sites.draws) = (path, draws);
    }

    /// What `build` gives, which makes the current node a loop or a branch. If that is demoted or
    /// can't be done, nothing is left of the attempt, and the caller unrolls or chooses instead.
    pub fn speculate<T>(
        &mut self,
        mut build: impl FnMut(&mut Self) -> Result<T>,
    ) -> Result<Option<T>> {
        let demoted = &self.earlier.speculation.demoted;
        if self.label().as_ref().is_some_and(|label| demoted.contains(label)) {
            return Ok(None);
        }
        let mark = self.mark();
        for _ in 0..MOST_REPAIRS {
            match build(self) {
                Ok(built) => return Ok(Some(built)),
                Err(error) if self.has_graph_break() => return Err(error),
                Err(error) => tracing::debug!("a body can't be traced on its own: {error}"),
            }
            let is_repaired = self.repair(mark.sites.guessed.len());
            self.rewind(&mark);
            if !is_repaired {
                break;
            }
        }
        Ok(None)
    }

    /// After a failure, finds a better hint for one of the guesses from position `first` on: the
    /// size that it was found to differ from. It says whether there is one.
    pub(crate) fn repair(&mut self, first: usize) -> bool {
        let (extents, hints) =
            (self.builder.graph().extents(), &mut self.earlier.speculation.hints);
        let solve = |symbol: &Symbol| {
            let solutions = extents.guards().iter().filter_map(|guard| {
                let Guard::NonZero(dim) = guard else { return None };
                let at = |size: i64| {
                    extents.hint(&dim.substitute(&[(symbol.clone(), size.into())].into()))
                };
                let size = at(0).checked_div(at(0).checked_sub(at(1))?)?;
                (size > 0 && at(size) == 0).then_some(size)
            });
            // Any size that is not 1 has been compared with 1, for broadcasting.
            Some((symbol.clone(), solutions.max()?))
        };
        let untried =
            self.sites.guessed[first..].iter().filter(|&symbol| !hints.contains_key(symbol));
        let repair = untried.rev().find_map(solve);
        hints.extend(repair.clone());
        repair.is_some()
    }

    /// A size hint for a count that nothing is known of, but that it is at most `most`.
    pub fn guess(&self, most: Option<&Dim>) -> i64 {
        let most = most.map(|most| self.graph().extents().hint(most).max(0));
        match most {
            // A loop usually takes its data a little at a time.
            Some(most) if self.sites.depth == 0 => most,
            _ => most.map_or(USUAL_COUNT, |most| most.min(USUAL_COUNT)),
        }
    }

    /// The value of `count`, an integer of rank 0 that is not negative, as an extent. It needs no
    /// graph break, and is built on `guess` if it depends on data.
    pub fn count(&mut self, count: Value, guess: i64) -> Result<Dim> {
        let ty = &self.graph()[count].ty;
        ensure!(ty.dtype.is_integer() && ty.rank() == 0, Invalid, "a count is needed, not {ty}");
        let count = self.cast(count, DType::I64)?;
        if !self.depends_on_data(count) {
            return Ok(self.integers(count)?.remove(0));
        }
        let symbol = self.sites.next_name("size");
        self.bind(symbol, count, guess)
    }

    /// Makes `symbol` the value of `size`, an i64 of rank 0, unless an earlier segment has.
    pub(crate) fn bind(&mut self, symbol: Symbol, size: Value, guess: i64) -> Result<Dim> {
        if self.declare(&symbol, guess) {
            self.add(Op::Bind(symbol.clone()), &[size])?;
            self.break_if_demoted(std::slice::from_ref(&symbol))?;
        }
        Ok(Dim::symbol(symbol))
    }

    /// Declares a symbol that data will give, and says whether a node has yet to define it.
    pub(crate) fn declare(&mut self, symbol: &Symbol, guess: i64) -> bool {
        if self.sites.depth == 0 && self.earlier.defined.contains(symbol) {
            return false;
        }
        let hint = self.earlier.speculation.hints.get(symbol).copied().unwrap_or(guess);
        self.extents().declare(symbol.clone(), hint);
        self.sites.from_data.insert(symbol.clone());
        self.sites.guessed.push(symbol.clone());
        true
    }

    pub(crate) fn is_demoted(&self, symbol: &Symbol) -> bool {
        self.sites.depth == 0 && self.earlier.speculation.demoted.contains(symbol)
    }

    /// Ends the segment if one of the symbols that have just been defined is demoted.
    pub(crate) fn break_if_demoted(&mut self, symbols: &[Symbol]) -> Result<()> {
        match symbols.iter().find(|symbol| self.is_demoted(symbol)) {
            Some(symbol) => self.break_for_sizes(symbol),
            None => Ok(()),
        }
    }

    /// Whether `dim` involves a size that comes from data.
    pub(crate) fn is_from_data(&self, dim: &Dim) -> bool {
        dim.mentions(&|symbol| self.sites.from_data.contains(symbol))
    }

    /// The lesser of two extents. If data decides which, that is a new symbol and not a guard.
    pub fn min(&mut self, a: &Dim, b: &Dim) -> Result<Dim> {
        match a.is_surely_non_negative() && b.is_surely_non_negative() && self.may_cross(a, b) {
            true => self.extreme(Function::Min, a, b),
            false => Ok(self.extents().min(a, b)),
        }
    }

    /// The greater of two extents, as for [`min`](Self::min).
    pub fn max(&mut self, a: &Dim, b: &Dim) -> Result<Dim> {
        match (a.is_surely_non_negative() || b.is_surely_non_negative()) && self.may_cross(a, b) {
            true => self.extreme(Function::Max, a, b),
            false => Ok(self.extents().max(a, b)),
        }
    }

    fn may_cross(&self, a: &Dim, b: &Dim) -> bool {
        let gap = a - b;
        self.is_from_data(&gap)
            && !gap.is_surely_non_negative()
            && !(-&gap).is_surely_non_negative()
    }

    fn extreme(&mut self, function: Function, a: &Dim, b: &Dim) -> Result<Dim> {
        let key = (function, a.clone(), b.clone());
        if let Some(known) = self.sites.extremes.get(&key) {
            return Ok(known.clone());
        }
        let [x, y] = [a, b].map(|dim| self.graph().extents().hint(dim));
        let operands = [self.extent(a, DType::I64)?, self.extent(b, DType::I64)?];
        let (size, symbol) = (self.map(function, &operands)?, self.sites.next_name("size"));
        let extreme = self.bind_exactly(
            symbol,
            size,
            if function == Function::Min { x.min(y) } else { x.max(y) },
        )?;
        self.sites.extremes.insert(key, extreme.clone());
        Ok(extreme)
    }

    /// As [`bind`](Self::bind), for a `hint` that follows from the other symbols' and is no guess.
    pub(crate) fn bind_exactly(&mut self, symbol: Symbol, size: Value, hint: i64) -> Result<Dim> {
        let guesses = self.sites.guessed.len();
        let dim = self.bind(symbol, size, hint)?;
        self.sites.guessed.truncate(guesses);
        Ok(dim)
    }
}
