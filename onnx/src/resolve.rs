//! From decoded messages to a program: names become slots, and functions are inlined.

use std::collections::BTreeMap;
use std::sync::Arc;

use foldhash::HashMap;
use graphc_ir::{Constant, Limits, Result, bail, ensure, error};
use itertools::Itertools;
use prost::bytes::Bytes;

use crate::operators::{self, NEWEST_OPSET};
use crate::ports::{defaulted_inputs, free_inputs};
use crate::program::{ABSENT, Attribute, Node, OnnxProgram, OperatorId, Slot, Subgraph};
use crate::proto::{self, AttributeKind, text};
use crate::schedule;
use crate::tensors::TensorReader;

/// The program of a model, whose main graph is `graph`.
pub fn resolve(
    model: &proto::Model,
    graph: &proto::Graph,
    tensors: TensorReader,
    limits: &Limits,
) -> Result<OnnxProgram> {
    let functions = model.functions.iter().map(|f| ([&f.domain, &f.name, &f.overload], f));
    let mut resolver = Resolver {
        functions: functions.collect(),
        tensors,
        limits: *limits,
        constants: vec![None],
        nodes: 0,
        unsupported: BTreeMap::new(),
    };
    ensure!(!model.opset_import.is_empty(), Invalid, "it names no operator set: is it truncated?");
    let opset = standard_opset(&model.opset_import)?.unwrap_or(NEWEST_OPSET);
    let main = resolver.graph(graph, &Scope { opset, ..Scope::default() });
    if !resolver.unsupported.is_empty() {
        let list =
            resolver.unsupported.iter().map(|(name, node)| format!("{name} (node {node:?})"));
        bail!(Unsupported, "unsupported operators: {}", { list }.join(", "));
    }
    Ok(OnnxProgram {
        placeholders: crate::ports::placeholders(graph),
        main: main?,
        constants: resolver.constants,
        unpacked: Default::default(),
    })
}

fn standard_opset(imports: &[proto::OperatorSet]) -> Result<Option<i64>> {
    let standard = imports.iter().find(|import| operators::is_standard(&import.domain));
    let version = standard.map(|import| import.version);
    if let Some(version) = version.filter(|version| !(1..=NEWEST_OPSET).contains(version)) {
        bail!(Unsupported, "opset {version} is not supported: the newest is {NEWEST_OPSET}");
    }
    Ok(version)
}

/// What the nodes of one graph or function call can refer to.
#[derive(Default)]
struct Scope<'a, 'outer> {
    names: HashMap<&'a [u8], Slot>,
    outer: Option<&'outer Scope<'a, 'outer>>,
    /// The attributes of the enclosing function call.
    arguments: &'outer [(&'a Bytes, &'a proto::Attribute)],
    opset: i64,
    depth: usize,
}

impl<'a> Scope<'a, '_> {
    fn slot(&self, name: &[u8]) -> Result<Slot> {
        if name.is_empty() {
            return Ok(ABSENT);
        }
        let mut scopes = std::iter::successors(Some(self), |scope| scope.outer);
        let slot = scopes.find_map(|scope| scope.names.get(name).copied());
        slot.ok_or_else(|| error!(Invalid, "nothing computes {:?}", text(name)))
    }

    fn slots<'n>(&self, names: impl IntoIterator<Item = &'n Bytes>) -> Result<Vec<Slot>> {
        names.into_iter().map(|name| self.slot(name)).collect()
    }

    /// A node's attributes by name, with references to the function's own followed.
    fn attributes(&self, node: &'a proto::Node) -> Vec<(&'a Bytes, &'a proto::Attribute)> {
        let follow = |attribute: &'a proto::Attribute| match &attribute.ref_attr_name {
            reference if reference.is_empty() => Some(attribute),
            reference => self.arguments.iter().find(|(name, _)| *name == reference).map(|x| x.1),
        };
        node.attribute.iter().filter_map(|own| Some((&own.name, follow(own)?))).collect()
    }
}

struct Resolver<'a, 'folder> {
    /// By domain, name and overload.
    functions: HashMap<[&'a Bytes; 3], &'a proto::Function>,
    tensors: TensorReader<'folder>,
    limits: Limits,
    constants: Vec<Option<Constant>>,
    nodes: usize,
    /// For each operator that is lacking, the first node that uses it.
    unsupported: BTreeMap<String, Arc<str>>,
}

impl<'a> Resolver<'a, '_> {
    fn graph(&mut self, graph: &'a proto::Graph, outer: &Scope<'a, '_>) -> Result<Subgraph> {
        let first_own = self.constants.len();
        let mut scope = Scope {
            names: HashMap::default(),
            outer: Some(outer),
            depth: outer.depth + 1,
            ..*outer
        };
        let inputs = free_inputs(graph).map(|input| self.define(&mut scope, &input.name));
        let mut inputs = inputs.collect::<Result<Vec<_>>>()?;
        // Operators that are lacking say more than the strange tensors that come with them.
        let mut all_read = Ok(());
        let dense = graph.initializer.iter().map(|tensor| (tensor, None));
        let sparse = graph.sparse_initializer.iter().map(|tensor| (&tensor.values, Some(tensor)));
        for (tensor, sparse) in dense.chain(sparse) {
            let constant = match sparse {
                Some(sparse) => self.tensors.sparse(sparse),
                None => self.tensors.dense(tensor),
            };
            scope.names.insert(&tensor.name, self.constants.len());
            self.constants.push(constant.as_ref().ok().cloned());
            all_read = all_read.and(constant.map(drop));
        }
        if outer.depth == 0 {
            // Such an input shares its initialiser's slot, which holds the constant unless it is set.
            inputs.extend(scope.slots(defaulted_inputs(graph, &self.limits).map(|x| &x.name))?);
        }
        let mut nodes = Vec::with_capacity(graph.node.len());
        all_read.and(self.body(&graph.node, &mut scope, &mut nodes))?;
        let outputs = scope.slots(graph.output.iter().map(|output| &output.name))?;
        ensure!(!outputs.contains(&ABSENT), Invalid, "an output has no name");
        schedule::block(inputs, nodes, outputs, first_own)
    }

    fn define(&mut self, scope: &mut Scope<'a, '_>, name: &'a [u8]) -> Result<Slot> {
        let slot = self.constants.len();
        self.constants.push(None);
        let is_new = scope.names.insert(name, slot).is_none();
        ensure!(is_new, Invalid, "{:?} is defined twice", text(name));
        Ok(slot)
    }

    /// Appends the nodes of a graph or function, which may come in any order.
    fn body(
        &mut self,
        body: &'a [proto::Node],
        scope: &mut Scope<'a, '_>,
        nodes: &mut Vec<Node>,
    ) -> Result<()> {
        let Limits { nesting, nodes: most, .. } = self.limits;
        let levels = scope.depth - 1;
        ensure!(levels <= nesting, Limit, "subgraphs and functions nest more than {nesting} deep");
        self.nodes += body.iter().map(|node| weight(node, scope)).sum::<usize>();
        ensure!(self.nodes <= most, Limit, "the graph has more than {most} nodes");
        scope.names.reserve(body.len());
        for name in body.iter().flat_map(|node| &node.output).filter(|name| !name.is_empty()) {
            self.define(scope, name)?;
        }
        // Going on after an error completes the list of unsupported operators.
        let mut first_error = Ok(());
        for node in body {
            let place = || format!("{} node {:?}", text(&node.op_type), label(node));
            match self.node(node, scope, nodes).map_err(|error| error.within(place())) {
                Err(error) if error.kind() == graphc_ir::ErrorKind::Limit => return Err(error),
                outcome => first_error = first_error.and(outcome),
            }
        }
        first_error
    }

    fn node(
        &mut self,
        node: &'a proto::Node,
        scope: &Scope<'a, '_>,
        nodes: &mut Vec<Node>,
    ) -> Result<()> {
        if let Some(function) = self.functions.get(&[&node.domain, &node.op_type, &node.overload]) {
            return self.inline(function, node, scope, nodes);
        }
        let Some(operator) = operators::find(&node.domain, &node.op_type) else {
            return self.note_unsupported(node, scope);
        };
        let mut attributes = Vec::new();
        for (name, attribute) in scope.attributes(node).into_iter().filter(|x| !is_internal(x.0)) {
            let Some(name) = operators::get(operator).attribute_names().find(|known| name == known)
            else {
                bail!(Unsupported, "unknown attribute {}", text(name))
            };
            attributes.push((name, self.attribute(attribute, scope)?));
        }
        let (inputs, outputs) = (scope.slots(&node.input)?, scope.slots(&node.output)?);
        let most = operators::get(operator).most_inputs;
        let fits = inputs.iter().skip(most).all(|&slot| slot == ABSENT);
        ensure!(fits, Unsupported, "it has more than {most} input(s)");
        let node = Node { attributes, ..plain_node(operator, node, scope, inputs, outputs) };
        match (operator.name, &node.outputs[..]) {
            ("Constant", &[slot]) if slot != ABSENT => {
                self.constants[slot] = Some(node.constant_value()?);
            }
            _ => nodes.push(node),
        }
        Ok(())
    }

    fn note_unsupported(&mut self, node: &'a proto::Node, scope: &Scope<'a, '_>) -> Result<()> {
        let name = match operators::is_standard(&node.domain) {
            true => text(&node.op_type).into_owned(),
            false => format!("{}.{}", text(&node.domain), text(&node.op_type)),
        };
        self.unsupported.entry(name).or_insert_with(|| label(node));
        let mut subgraphs = node.attribute.iter().filter_map(|attribute| attribute.graph.as_ref());
        subgraphs.try_for_each(|graph| self.graph(graph, scope).map(drop))
    }

    fn inline(
        &mut self,
        function: &'a proto::Function,
        call: &'a proto::Node,
        caller: &Scope<'a, '_>,
        nodes: &mut Vec<Node>,
    ) -> Result<()> {
        let fits =
            call.input.len() <= function.input.len() && call.output.len() <= function.output.len();
        ensure!(fits, Invalid, "it has more inputs or outputs than its function");
        let defaults = function.attribute_proto.iter().map(|default| (&default.name, default));
        let mut arguments = caller.attributes(call);
        for &(name, _) in arguments.iter().filter(|(name, _)| !is_internal(name)) {
            let is_known =
                function.attribute.contains(name) || defaults.clone().any(|(own, _)| own == name);
            ensure!(is_known, Invalid, "unknown attribute {}", text(name));
        }
        arguments.extend(defaults);

        let given = caller.slots(&call.input)?.into_iter().chain(std::iter::repeat(ABSENT));
        let mut scope = Scope {
            names: function.input.iter().map(|name| &name[..]).zip(given).collect(),
            outer: None,
            arguments: &arguments,
            opset: standard_opset(&function.opset_import)?.unwrap_or(caller.opset),
            depth: caller.depth + 1,
        };
        self.body(&function.node, &mut scope, nodes)?;
        for (inner, outer) in function.output.iter().zip(&call.output) {
            let (inner, outer) = (scope.slot(inner)?, caller.slot(outer)?);
            let identity = operators::find(b"", b"Identity").expect("it is supported");
            nodes.push(plain_node(identity, call, caller, vec![inner], vec![outer]));
        }
        self.nodes += function.input.len() + function.output.len();
        Ok(())
    }

    fn attribute(
        &mut self,
        given: &'a proto::Attribute,
        scope: &Scope<'a, '_>,
    ) -> Result<Attribute> {
        let owned = |bytes: &Bytes| text(bytes).into_owned();
        if let Some(tensor) = &given.tensor {
            return self.tensors.dense(tensor).map(Attribute::Tensor);
        } else if let Some(tensor) = &given.sparse_tensor {
            return self.tensors.sparse(tensor).map(Attribute::Tensor);
        } else if let Some(graph) = &given.graph {
            return self.graph(graph, scope).map(Attribute::Graph);
        }
        Ok(match kind_of(given) {
            AttributeKind::Int => Attribute::Int(given.int()),
            AttributeKind::Float => Attribute::Float(given.float()),
            AttributeKind::String => Attribute::Text(given.string.iter().map(owned).collect()),
            AttributeKind::Ints => Attribute::Ints(given.ints.clone()),
            AttributeKind::Floats => Attribute::Floats(given.floats.clone()),
            AttributeKind::Strings => Attribute::Texts(given.strings.iter().map(owned).collect()),
            AttributeKind::Other => Attribute::Other,
        })
    }
}

/// Whether an attribute is a tool's note to itself, which ONNX lets any node have.
fn is_internal(name: &[u8]) -> bool {
    name.starts_with(b"__")
}

/// How many nodes this one counts as. Long lists count too, since each call of a function copies them.
fn weight<'a>(node: &'a proto::Node, scope: &Scope<'a, '_>) -> usize {
    const ENTRIES_PER_NODE: usize = 256;
    let entries = |(_, attribute): (_, &proto::Attribute)| {
        let texts = attribute.strings.iter().chain(&attribute.string).map(|text| 1 + text.len());
        1 + attribute.ints.len() + attribute.floats.len() + texts.sum::<usize>()
    };
    let attributes: usize = scope.attributes(node).into_iter().map(entries).sum();
    1 + (attributes + node.input.len() + node.output.len() + node.name.len()) / ENTRIES_PER_NODE
}

/// The kind that an attribute declares. In old files, only the field that is set shows it.
fn kind_of(attribute: &proto::Attribute) -> AttributeKind {
    match attribute {
        _ if attribute.kind != 0 => attribute.kind(),
        proto::Attribute { int: Some(_), .. } => AttributeKind::Int,
        proto::Attribute { float: Some(_), .. } => AttributeKind::Float,
        proto::Attribute { string: Some(_), .. } => AttributeKind::String,
        _ if !attribute.floats.is_empty() => AttributeKind::Floats,
        _ if !attribute.strings.is_empty() => AttributeKind::Strings,
        _ => AttributeKind::Ints,
    }
}

fn label(node: &proto::Node) -> Arc<str> {
    match node.output.iter().find(|output| !output.is_empty()) {
        Some(output) if node.name.is_empty() => {
            format!("{} {}", text(&node.op_type), text(output)).into()
        }
        _ => text(&node.name).into(),
    }
}

fn plain_node(
    operator: OperatorId,
    source: &proto::Node,
    scope: &Scope,
    inputs: Vec<Slot>,
    outputs: Vec<Slot>,
) -> Node {
    let (attributes, last_reads) = Default::default();
    let (opset, label) = (scope.opset, label(source));
    Node { operator, opset, label, inputs, outputs, attributes, last_reads }
}
