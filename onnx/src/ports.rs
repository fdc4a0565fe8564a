//! A model's declared inputs and outputs.

use std::collections::BTreeMap;

use foldhash::HashSet;
use graphc_frontend::{Port, Presence};
use graphc_ir::{Dim, Limits, Result, bail, ensure};
use itertools::Itertools;

use crate::proto::{self, text};
use crate::tensors::dtype_of;

/// Each input of a graph, and whether an initialiser fills it.
fn listed_inputs(graph: &proto::Graph) -> impl Iterator<Item = (&proto::ValueInfo, bool)> {
    let sparse = graph.sparse_initializer.iter().map(|tensor| &tensor.values);
    let filled: HashSet<_> = graph.initializer.iter().chain(sparse).map(|x| &x.name[..]).collect();
    graph.input.iter().map(move |input| (input, filled.contains(&input.name[..])))
}

/// The inputs that no initialiser fills.
pub fn free_inputs(graph: &proto::Graph) -> impl Iterator<Item = &proto::ValueInfo> {
    listed_inputs(graph).filter(|(_, is_filled)| !is_filled).map(|(input, _)| input)
}

/// The inputs whose initialisers a caller may override: those of a type that can be given.
pub fn defaulted_inputs<'a>(
    graph: &'a proto::Graph,
    limits: &Limits,
) -> impl Iterator<Item = &'a proto::ValueInfo> {
    let filled = listed_inputs(graph).filter(|&(_, is_filled)| is_filled).map(|(info, _)| info);
    filled.filter(|info| input(info, limits).is_ok()).unique_by(|info| &info.name[..])
}

/// The model's inputs: the free ones, and then the defaulted ones.
pub fn inputs(graph: &proto::Graph, limits: &Limits) -> Result<Vec<Port>> {
    let defaulted = defaulted_inputs(graph, limits)
        .map(|info| Ok(Port { presence: Presence::Defaulted, ..input(info, limits)? }));
    free_inputs(graph).map(|info| input(info, limits)).chain(defaulted).collect()
}

fn input(info: &proto::ValueInfo, limits: &Limits) -> Result<Port> {
    let port = port(info, "input")?;
    let (name, rank) = (&port.name, port.shape.as_ref().map_or(0, Vec::len));
    ensure!(port.dtype.is_some(), Invalid, "input {name} has no element type");
    ensure!(rank <= limits.rank, Limit, "input {name} has more than {} axes", limits.rank);
    let is_optional = info.ty.as_ref().is_some_and(|ty| ty.optional.is_some());
    Ok(if is_optional { Port { presence: Presence::Optional, ..port } } else { port })
}

/// One of the model's outputs.
pub fn output(info: &proto::ValueInfo) -> Result<Port> {
    port(info, "output")
}

fn port(info: &proto::ValueInfo, role: &str) -> Result<Port> {
    let (name, presence) = (text(&info.name).into_owned(), Presence::Required);
    let Some(ty) = &info.ty else { return Ok(Port { name, dtype: None, shape: None, presence }) };
    let Some(proto::TensorType { elem_type, shape }) = tensor_type(ty) else {
        bail!(Unsupported, "{role} {name} is not a tensor")
    };
    let dtype = (*elem_type != 0).then(|| dtype_of((*elem_type).into())).transpose();
    let dtype = dtype.map_err(|error| error.within(format!("{role} {name}")))?;
    let shape = shape.as_ref().map(|shape| {
        shape.dim.iter().enumerate().map(|(axis, dim)| dimension(dim, &name, axis)).collect()
    });
    Ok(Port { name, dtype, shape, presence })
}

fn tensor_type(ty: &proto::Type) -> Option<&proto::TensorType> {
    ty.optional.as_ref().map_or(ty, |optional| &optional.element).tensor.as_ref()
}

/// Exporters write a dimension that they know nothing of in many ways. Each such one gets a
/// symbol of its own.
fn made_up_name(dim: &proto::Dimension, port: &str, axis: usize) -> Option<String> {
    let is_unnamed = matches!(&*text(&dim.param), "" | "?" | "*" | "-1" | "None" | "unk");
    (is_unnamed && !matches!(dim.value, Some(0..))).then(|| format!("{port}.{axis}"))
}

/// An expression is a name like any other: the graph says what it must equal.
fn dimension(dim: &proto::Dimension, port: &str, axis: usize) -> Dim {
    match (dim.value, made_up_name(dim, port, axis)) {
        (Some(extent @ 0..), _) => extent.into(),
        (_, Some(name)) => Dim::symbol(name),
        (_, None) => Dim::symbol(&*text(&dim.param)),
    }
}

/// What the graph's ports have in place of each symbol that is made up for them.
pub fn placeholders(graph: &proto::Graph) -> BTreeMap<String, String> {
    let mut found = BTreeMap::new();
    for info in graph.input.iter().chain(&graph.output) {
        let shape = info.ty.as_ref().and_then(tensor_type).and_then(|ty| ty.shape.as_ref());
        for (axis, dim) in shape.iter().flat_map(|shape| &shape.dim).enumerate() {
            let name = made_up_name(dim, &text(&info.name), axis);
            found.extend(name.map(|name| (name, text(&dim.param).into_owned())));
        }
    }
    found
}
