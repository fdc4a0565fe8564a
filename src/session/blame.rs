//! Telling a model that is broken from inputs whose sizes don't suit it.

use std::collections::{BTreeSet, HashMap};

use graphc_ir::{Error, ErrorKind, Graph, Op, Sizes, Symbol, error, interpret};
use itertools::Itertools;

use super::SessionInner;
use super::cache::Request;
use super::compiled::specialise;

/// How often a size is doubled in search of one that the model takes.
const DOUBLINGS: u32 = 6;

/// Blames `cause`, which `request` ended in, on an input if its size is why and another would do.
pub(super) fn blame(session: &SessionInner, request: &Request, cause: Error) -> Error {
    let may_be_a_size = matches!(cause.kind(), ErrorKind::Invalid | ErrorKind::Input);
    if !may_be_a_size || suits_with(session, request, &[], 0) {
        return cause;
    }
    let (signature, sizes) = (&session.signature, request.sizes);
    if let Some(clash) = request.inputs.iter().find_map(|&input| signature.clash(input, sizes)) {
        return error!(Input, "{clash}: {cause}");
    }
    let axes = request.inputs.iter().flat_map(|&input| {
        signature.symbolic_axes(input, sizes).map(move |(axis, symbol)| (input, axis, symbol))
    });
    let axes = axes.collect_vec();

    // Equal extents change together, since a model may need them equal without saying so.
    let groups = axes.iter().into_group_map_by(|&&(.., symbol)| sizes[symbol]);
    for (size, group) in groups.into_iter().sorted().rev() {
        let symbols = group.iter().map(|&&(.., symbol)| symbol).collect_vec();
        let suits = |other| suits_with(session, request, &symbols, other);
        let Some(bound) = nearby(size, suits) else { continue };
        let (beyond, side) = if bound < size { (bound - 1, "most") } else { (bound + 1, "least") };
        let (input, axis, _) = *group[0];
        let name = &signature.input_names.list[input];
        let fact = format!("input {name:?} has the size {size} along axis {axis}");
        return match suits(beyond) {
            true => error!(Input, "{fact}, and the model takes at {side} {bound}: {cause}"),
            false => error!(Input, "{fact}, which the model can't take, unlike {bound}: {cause}"),
        };
    }

    // A model that has run on other sizes is not broken.
    let has_run = session.cache.compilations() > 0 && request.progress.previous.is_none();
    if !has_run || cause.kind() == ErrorKind::Input {
        return cause;
    }
    const MOST_LISTED: usize = 8;
    let listed = axes.iter().unique_by(|&&(.., symbol)| symbol).take(MOST_LISTED);
    let listed = listed.map(|&(input, _, symbol)| {
        format!("{symbol} = {} in {:?}", sizes[symbol], signature.input_names.list[input])
    });
    error!(Input, "the inputs' sizes don't suit the model ({}): {cause}", { listed }.join(", "))
}

/// Whether the model takes `request`, once `symbols` have this `size`.
fn suits_with(session: &SessionInner, request: &Request, symbols: &[&Symbol], size: i64) -> bool {
    let mut sizes = request.sizes.clone();
    sizes.extend(symbols.iter().map(|&symbol| (symbol.clone(), size)));
    specialise(session, &Request { sizes: &sizes, ..*request }, &BTreeSet::new())
        .is_ok_and(|segment| has_valid_constant_indices(&segment.graph))
}

/// Whether the indices that follow from shapes alone, such as positions, lie in their tables.
fn has_valid_constant_indices(graph: &Graph) -> bool {
    graph.live_values().into_iter().all(|value| {
        let node = &graph[value];
        let (&Op::Gather { axis }, &[table, indices]) = (&node.op, &node.operands[..]) else {
            return true;
        };
        if !graph[indices].is_constant || node.ty.elements() == 0 {
            return true;
        }
        let extent = graph.shape(table)[axis].constant_term();
        interpret::run_from(graph, HashMap::new(), &[indices], &Sizes::new())
            .and_then(|indices| indices[0].to_integers())
            .is_ok_and(|indices| indices.iter().all(|index| (-extent..extent).contains(index)))
    })
}

/// A size that suits, and whose neighbour on the side of `unsuitable` does not.
fn nearby(unsuitable: i64, suits: impl Fn(i64) -> bool) -> Option<i64> {
    let smaller = std::iter::successors(Some(unsuitable - 1), |size| Some(size / 2));
    let larger = (1..=DOUBLINGS).map(|shift| unsuitable.max(1).saturating_mul(1 << shift));
    let mut good = smaller.take_while(|&size| size > 0).chain(larger).find(|&size| suits(size))?;
    let mut bad = unsuitable;
    while good.abs_diff(bad) > 1 {
        let middle = good.midpoint(bad);
        *(if suits(middle) { &mut good } else { &mut bad }) = middle;
    }
    Some(good)
}
