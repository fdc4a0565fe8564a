//! Einstein sums, as transposes and matmuls.

use graphc_frontend::Tracer;
use graphc_frontend::emit::{merge_axes, widen};
use graphc_frontend::formula::{compute, of};
use graphc_ir::{Dim, Reduction, Result, Span, Value, bail, ensure};
use itertools::Itertools;

use crate::call::Call;

/// The name of an axis. Those under an ellipsis sort first, as the implicit output needs.
#[derive(Clone, Copy, PartialEq, Eq, Hash, PartialOrd, Ord)]
enum Label {
    /// With its position counted from the ellipsis's end, so that broadcast axes match.
    Ellipsis(isize),
    Letter(char),
}

/// A tensor with a label for each axis.
struct Labelled {
    value: Value,
    labels: Vec<Label>,
}

/// The labels of a subscript. An ellipsis stands for `spare(letters)` axes.
fn parse(subscript: &str, spare: impl FnOnce(usize) -> usize) -> Result<Vec<Label>> {
    let (before, after) = subscript.split_once("...").unwrap_or((subscript, ""));
    let are_letters = before.chars().chain(after.chars()).all(|c| c.is_ascii_alphabetic());
    ensure!(are_letters, Invalid, "{subscript:?} is no subscript");
    let count = if before == subscript { 0 } else { spare(before.len() + after.len()) };
    let ellipsis = (-(count as isize)..0).map(Label::Ellipsis);
    Ok(before
        .chars()
        .map(Label::Letter)
        .chain(ellipsis)
        .chain(after.chars().map(Label::Letter))
        .collect())
}

impl Labelled {
    fn axis(&self, label: &Label) -> Option<usize> {
        self.labels.iter().position(|own| own == label)
    }

    fn extents(&self, b: &Tracer, labels: &[Label]) -> Vec<Dim> {
        let axes = labels.iter().filter_map(|label| self.axis(label));
        axes.map(|axis| b.graph().shape(self.value)[axis].clone()).collect()
    }

    /// The tensor with its axes in this order, and of extent 1 for the labels that it lacks.
    fn arranged(&self, b: &mut Tracer, labels: &[Label]) -> Result<Value> {
        let order = labels.iter().filter_map(|label| self.axis(label)).collect_vec();
        let own = b.shape(self.value);
        let extent = |label| self.axis(label).map_or(Dim::ONE, |axis| own[axis].clone());
        let value = b.transpose(self.value, &order)?;
        b.reshape(value, &labels.iter().map(extent).collect_vec())
    }

    /// Takes the diagonal wherever a label repeats.
    fn without_repeats(mut self, b: &mut Tracer) -> Result<Self> {
        while let Some((first, second)) = (0..self.labels.len())
            .tuple_combinations()
            .find(|&(i, j)| self.labels[i] == self.labels[j])
        {
            let shape = b.shape(self.value);
            let is_square = b.extents().equal(&shape[first], &shape[second]);
            ensure!(is_square, Invalid, "a label stands for axes of different extents");
            let side = b.extents().pin(&shape[first])?;
            let value = b.move_axis(self.value, second, first + 1)?;
            let value = merge_axes(b, value, first..first + 2)?;
            let diagonal = Span { start: Dim::ZERO, count: side.into(), step: side + 1 };
            self.value = b.slice_axis(value, first, diagonal)?;
            self.labels.remove(second);
        }
        Ok(self)
    }

    /// Sums over the axes whose labels are not to be kept.
    fn keeping(self, b: &mut Tracer, is_kept: impl Fn(&Label) -> bool) -> Result<Self> {
        let summed = self.labels.iter().positions(|label| !is_kept(label)).collect_vec();
        let labels = self.labels.iter().copied().filter(is_kept).collect_vec();
        let value = b.reduce(Reduction::Sum, self.value, &summed)?;
        Ok(Self { value: b.reshape(value, &self.extents(b, &labels))?, labels })
    }
}

/// The product of two terms, summed over every label that is not `needed` afterwards.
fn contract(b: &mut Tracer, left: Labelled, right: Labelled, needed: &[Label]) -> Result<Labelled> {
    let mut shared = Vec::new();
    for label in &left.labels {
        if let ([own], [other]) =
            (&left.extents(b, &[*label])[..], &right.extents(b, &[*label])[..])
        {
            // An axis that only broadcasts can't be a matmul's K, so each side sums it.
            let extents = b.extents();
            let differ = !extents.equal(own, other);
            let is_alone = differ && [own, other].iter().any(|n| extents.equal(n, &Dim::ONE));
            shared.extend((needed.contains(label) || !is_alone).then_some(*label));
        }
    }
    let is_kept = |label: &Label| needed.contains(label) || shared.contains(label);
    let (left, right) = (left.keeping(b, is_kept)?, right.keeping(b, is_kept)?);
    let (batch, inner): (Vec<_>, Vec<_>) = shared.iter().partition(|label| needed.contains(label));
    let own =
        |term: &Labelled| term.labels.iter().copied().filter(|x| !shared.contains(x)).collect_vec();
    let (rows, columns) = (own(&left), own(&right));
    let labels = [&batch[..], &rows, &columns].concat();
    if inner.is_empty() {
        let product = of(left.arranged(b, &labels)?) * right.arranged(b, &labels)?;
        return Ok(Labelled { value: compute(b, product)?, labels });
    }

    let mut matrices = |term: &Labelled, first: &[Label], second: &[Label]| {
        let value = term.arranged(b, &[&batch, first, second].concat())?;
        let value = merge_axes(b, value, batch.len()..batch.len() + first.len())?;
        merge_axes(b, value, batch.len() + 1..b.rank(value))
    };
    let operands = (matrices(&left, &rows, &inner)?, matrices(&right, &inner, &columns)?);
    let product = b.matmul(operands.0, operands.1)?;
    let product = b.cast(product, b.dtype(left.value))?;
    let shape =
        [&b.shape(product)[..batch.len()], &left.extents(b, &rows), &right.extents(b, &columns)]
            .concat();
    Ok(Labelled { value: b.reshape(product, &shape)?, labels })
}

/// The Einsum operator. Operands are multiplied from left to right.
pub fn einsum(b: &mut Tracer, call: &Call) -> Result<Value> {
    let (equation, inputs) =
        (call.require::<&str>("equation")?.replace(' ', ""), call.all_inputs()?);
    let (subscripts, result) =
        equation.split_once("->").map_or((&*equation, None), |(a, b)| (a, Some(b)));
    ensure!(subscripts.split(',').count() == inputs.len(), Invalid, "each input needs a subscript");
    let mut terms = Vec::new();
    for (subscript, &input) in subscripts.split(',').zip(&inputs) {
        let labels = parse(subscript, |letters| b.rank(input).saturating_sub(letters))?;
        ensure!(labels.len() == b.rank(input), Invalid, "{subscript:?} does not fit its input");
        terms.push(Labelled { value: widen(b, input)?, labels });
    }
    let mut uses = terms.iter().flat_map(|term| term.labels.iter().copied()).counts();
    let is_ellipsis = |label: &&Label| matches!(label, Label::Ellipsis(_));
    let output = match result {
        Some(subscript) => parse(subscript, |_| uses.keys().filter(is_ellipsis).count())?,
        None => uses.keys().filter(|x| is_ellipsis(x) || uses[x] == 1).copied().sorted().collect(),
    };
    if !output.iter().all_unique() || output.iter().any(|label| !uses.contains_key(label)) {
        bail!(Invalid, "the output's labels must differ, and each be an input's");
    }

    let mut total: Option<Labelled> = None;
    for term in terms {
        term.labels.iter().for_each(|label| *uses.entry(*label).or_default() -= 1);
        let needed = uses.keys().filter(|x| uses[x] > 0).chain(&output).copied().collect_vec();
        let term = term.without_repeats(b)?;
        total = Some(match total {
            Some(total) => contract(b, total, term, &needed)?,
            None => term.keeping(b, |label| needed.contains(label))?,
        });
    }
    let Some(total) = total else { bail!(Invalid, "it has no input") };
    let result = total.arranged(b, &output)?;
    b.cast(result, b.dtype(inputs[0]))
}
