//! The ops that find the kept rows of a batch, in each run.

use graphc_ir::Function::{Abs, And, Less, LessEqual, Not, Or, Select};
use graphc_ir::{Builder, DType, Dim, Graph, Op, Reduction, Result, Symbol, Value};

use super::analysis::{Reason, Rows};
use super::keys::{Keys, Verdict};

pub(super) type Fetch<'a> = &'a mut dyn FnMut(&mut Builder, Value) -> Result<Value>;

/// The kept rows of a batch.
#[derive(Clone)]
pub(super) struct Kept {
    /// The number of each in the whole batch, in order.
    pub rows: Value,
    /// As a ragged attention takes them.
    pub spans: Value,
}

impl Kept {
    /// `fetch` gives the whole of a cheap value of `graph`.
    pub fn build(
        graph: &Graph,
        b: &mut Builder,
        extents @ [batch, length]: &[Dim; 2],
        reasons: &[Reason],
        fetch: Fetch,
    ) -> Result<Self> {
        let is_wanted = wanted(graph, b, extents, reasons, fetch)?;
        // Holes stay, so that a sequence's rows keep their distances and their place in the mask.
        let positions = b.iota(length, 1, 2)?;
        let mut edge = |reduction, otherwise: &Dim| {
            let otherwise = b.extent(otherwise, DType::I64)?;
            let candidates = b.map(Select, &[is_wanted, positions, otherwise])?;
            b.reduce(reduction, candidates, &[1])
        };
        let (first, last) = (edge(Reduction::Min, length)?, edge(Reduction::Max, &(-1).into())?);
        let bounds =
            [b.map(LessEqual, &[first, positions])?, b.map(LessEqual, &[positions, last])?];
        let is_kept = b.map(And, &bounds)?;

        let ones = b.cast(is_kept, DType::I64)?;
        let counts = b.reduce(Reduction::Sum, ones, &[1])?;
        let ends = b.add(Op::Scan { reduction: Reduction::Sum, axis: 0 }, &[counts])?;
        let total = b.reduce(Reduction::Sum, counts, &[0])?;
        let total = b.reshape(total, &[])?;
        let taken = b.graph().extents().symbols();
        let mut names = (0..).map(|primes| Symbol::from(format!("tokens{}", "_".repeat(primes))));
        let symbol = names.find(|name| !taken.contains_key(name)).expect("there is no end to them");
        let hint = b.graph().extents().hint(&(batch * length));
        let tokens = b.extents().declare(symbol.clone(), hint);
        b.add(Op::Bind(symbol), &[total])?;
        Ok(Self { rows: b.positions_of(is_kept, &tokens)?, spans: b.concat(&[ends, first], 1)? })
    }
}

/// Whether there is a reason for each row.
fn wanted(
    graph: &Graph,
    b: &mut Builder,
    extents: &[Dim; 2],
    reasons: &[Reason],
    fetch: Fetch,
) -> Result<Value> {
    let (mut wanted, mut blind, mut masks) = (Vec::new(), Vec::new(), Vec::<Vec<&Keys>>::new());
    for reason in reasons {
        match reason {
            Reason::Mask(mask, grid, truth) => {
                let mask = fetch(b, *mask)?;
                let (flat, _) = grid.flatten(b, mask)?;
                let mask = b.reshape(flat, extents)?;
                let mask = b.cast(mask, DType::Bool)?;
                wanted.push(if *truth { mask } else { b.map(Not, &[mask])? });
            }
            Reason::Among((rows, own)) => {
                let rows = numbers(b, rows, own, fetch)?;
                let marks = b.scalar(DType::Bool, 1.0)?;
                let marks = b.broadcast(marks, &b.shape(rows))?;
                let marks = b.spread(marks, rows, &own.iter().product())?;
                wanted.push(b.reshape(marks, own)?);
            }
            Reason::NotFinite(input) => {
                let input = fetch(b, *input)?;
                let magnitudes = b.map(Abs, &[input])?;
                let greatest =
                    b.reduce(Reduction::Max, magnitudes, &Vec::from_iter(0..b.rank(input)))?;
                let greatest = b.reshape(greatest, &[])?;
                let is_finite = b.map_with(Less, greatest, f64::INFINITY)?;
                wanted.push(b.map(Not, &[is_finite])?);
            }
            Reason::Keys(keys) => match masks.iter_mut().find(|alike| alike[0].is_like(keys)) {
                Some(alike) => alike.push(keys),
                None => masks.push(vec![keys]),
            },
        }
    }
    for alike in masks {
        let Verdict { is_read, is_blind } = Keys::verdict(&alike, graph, b, fetch)?;
        wanted.push(is_read);
        blind.push(is_blind);
    }

    let is_wanted = any(b, &wanted)?;
    let is_wanted = b.broadcast(is_wanted, extents)?;
    if blind.is_empty() {
        return Ok(is_wanted);
    }
    // A kept query reads only kept keys, unless it is blind. Then its whole sequence is kept.
    let is_blind = any(b, &blind)?;
    let reads_all = b.map(And, &[is_wanted, is_blind])?;
    let reads_all = b.cast(reads_all, DType::I64)?;
    let reads_all = b.reduce(Reduction::Sum, reads_all, &[1])?;
    let reads_all = b.cast(reads_all, DType::Bool)?;
    b.map(Or, &[is_wanted, reads_all])
}

fn any(b: &mut Builder, conditions: &[Value]) -> Result<Value> {
    conditions[1..].iter().try_fold(conditions[0], |so_far, &next| b.map(Or, &[so_far, next]))
}

/// The numbers of some rows that are known before the kept ones are, as a vector.
pub(super) fn numbers(
    b: &mut Builder,
    rows: &Rows,
    extents: &[Dim; 2],
    fetch: Fetch,
) -> Result<Value> {
    let all = b.add(Op::Iota(extents.iter().product()), &[])?;
    match rows {
        Rows::Span(span) => b.slice(all, vec![span.clone()]),
        Rows::Listed(indices) => {
            let indices = fetch(b, *indices)?;
            let flat = b.reshape(indices, &[b.graph()[indices].ty.elements()])?;
            // This checks them, and counts negative ones from the end.
            b.add(Op::Gather { axis: 0 }, &[all, flat])
        }
        Rows::Kept => unreachable!("they are no reason to keep themselves"),
    }
}
