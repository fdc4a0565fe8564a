//! Writing small models, and running them.

use std::collections::HashMap;

use graphc_frontend::{Bindings, Model};
use graphc_ir::{DType, Dim, Graph, Limits, Result, Sizes, Tensor, interpret};
use prost::Message;
use prost::bytes::Bytes;

use crate::proto::{self, AttributeKind};
use crate::tensors::dtype_of;

pub fn bytes(text: &str) -> Bytes {
    Bytes::copy_from_slice(text.as_bytes())
}

/// Names separated by spaces, with `_` for one that is omitted.
pub fn names(list: &str) -> Vec<Bytes> {
    list.split_whitespace().map(|name| bytes(if name == "_" { "" } else { name })).collect()
}

pub fn floats(shape: &[usize], elements: &[f32]) -> Tensor {
    Tensor::from_slice(shape, elements).unwrap()
}

pub fn integers(shape: &[usize], elements: &[i64]) -> Tensor {
    Tensor::from_slice(shape, elements).unwrap()
}

pub fn bytes_of(shape: &[usize], elements: &[u8]) -> Tensor {
    Tensor::from_slice(shape, elements).unwrap()
}

pub fn lengths(shape: &[usize], elements: &[i32]) -> Tensor {
    Tensor::from_slice(shape, elements).unwrap()
}

pub fn vector(elements: &[i64]) -> Tensor {
    integers(&[elements.len()], elements)
}

pub fn truth(holds: bool) -> Tensor {
    Tensor::from_slice(&[], &[holds]).unwrap()
}

/// `0, 1, 2, ..` as f32.
pub fn counting(shape: &[usize]) -> Tensor {
    Tensor::from_integers(DType::F32, shape, 0..).unwrap()
}

/// Multiples of ⅛ from −1 to 1, in no plain order.
pub fn mixed(shape: &[usize], seed: u32) -> Tensor {
    let element = |index: u32| f64::from((index * index + 7 * index + seed) % 17) / 8.0 - 1.0;
    Tensor::from_floats(DType::F32, shape, (0..).map(element)).unwrap()
}

#[track_caller]
pub fn assert_close(actual: &Tensor, expected: &Tensor) {
    let mut pairs = actual.to_floats().unwrap().into_iter().zip(expected.to_floats().unwrap());
    let is_close = actual.ty() == expected.ty() && pairs.all(|(a, b)| (a - b).abs() <= 1e-5);
    assert!(is_close, "{actual:?} is not {expected:?}");
}

fn code_of(dtype: DType) -> i32 {
    (1..17).find(|&code| dtype_of(code.into()).is_ok_and(|own| own == dtype)).unwrap()
}

pub fn stored(name: &str, tensor: &Tensor) -> proto::Tensor {
    proto::Tensor {
        name: bytes(name),
        dims: tensor.shape().iter().map(|&extent| extent as i64).collect(),
        data_type: code_of(tensor.dtype()),
        raw_data: Bytes::copy_from_slice(tensor.bytes()),
        ..Default::default()
    }
}

/// A node written as `outputs = Operator inputs`. The operator may start with `domain:`.
pub fn node(line: &str) -> proto::Node {
    let (outputs, call) = line.split_once(" = ").unwrap();
    let (operator, inputs) = call.split_once(' ').unwrap_or((call, ""));
    let (domain, operator) = operator.split_once(':').unwrap_or(("", operator));
    let (op_type, domain) = (bytes(operator), bytes(domain));
    proto::Node {
        input: names(inputs),
        output: names(outputs),
        op_type,
        domain,
        ..Default::default()
    }
}

impl proto::Node {
    pub fn with(mut self, name: &str, kind: AttributeKind, value: proto::Attribute) -> Self {
        self.attribute.push(proto::Attribute { name: bytes(name), kind: kind.into(), ..value });
        self
    }

    pub fn int(self, name: &str, int: i64) -> Self {
        self.with(
            name,
            AttributeKind::Int,
            proto::Attribute { int: Some(int), ..Default::default() },
        )
    }

    pub fn float(self, name: &str, float: f32) -> Self {
        let value = proto::Attribute { float: Some(float), ..Default::default() };
        self.with(name, AttributeKind::Float, value)
    }

    pub fn ints(self, name: &str, ints: &[i64]) -> Self {
        self.with(
            name,
            AttributeKind::Ints,
            proto::Attribute { ints: ints.into(), ..Default::default() },
        )
    }

    pub fn text(self, name: &str, text: &str) -> Self {
        let value = proto::Attribute { string: Some(bytes(text)), ..Default::default() };
        self.with(name, AttributeKind::String, value)
    }

    pub fn subgraph(self, name: &str, graph: proto::Graph) -> Self {
        let value = proto::Attribute { graph: Some(graph.into()), ..Default::default() };
        self.with(name, AttributeKind::Other, value)
    }
}

fn untyped(list: &str) -> Vec<proto::ValueInfo> {
    names(list).into_iter().map(|name| proto::ValueInfo { name, ty: None }).collect()
}

pub fn graph(nodes: impl IntoIterator<Item = proto::Node>, outputs: &str) -> proto::Graph {
    proto::Graph {
        node: nodes.into_iter().collect(),
        output: untyped(outputs),
        ..Default::default()
    }
}

impl proto::Graph {
    /// Adds an input whose dimensions are numbers or names, separated by spaces.
    pub fn input(mut self, name: &str, dtype: DType, dims: &str) -> Self {
        let dimension = |dim: Bytes| match proto::text(&dim).parse() {
            Ok(value) => proto::Dimension { value: Some(value), param: Bytes::new() },
            Err(_) => proto::Dimension { value: None, param: dim },
        };
        let shape = Some(proto::Shape { dim: names(dims).into_iter().map(dimension).collect() });
        let tensor = Some(proto::TensorType { elem_type: code_of(dtype), shape });
        let ty = Some(proto::Type { tensor, optional: None });
        self.input.push(proto::ValueInfo { name: bytes(name), ty });
        self
    }

    /// Adds a subgraph's inputs.
    pub fn parameters(self, list: &str) -> Self {
        Self { input: untyped(list), ..self }
    }

    pub fn constant(mut self, name: &str, tensor: Tensor) -> Self {
        self.initializer.push(stored(name, &tensor));
        self
    }

    pub fn in_opset(self, version: i64) -> proto::Model {
        let opset_import = vec![proto::OperatorSet { domain: Bytes::new(), version }];
        proto::Model { graph: Some(self), opset_import, ..Default::default() }
    }

    pub fn model(self) -> proto::Model {
        self.in_opset(23)
    }
}

impl proto::Model {
    pub fn load(&self) -> Result<Model> {
        crate::from_bytes(&self.encode_to_vec(), None, &Limits::default())
    }

    pub fn run(&self, inputs: &[Tensor]) -> Result<Vec<Tensor>> {
        Ok(run(&self.load()?, inputs)?.outputs)
    }
}

/// What a run gave, and the graph of each of its segments.
pub struct Outcome {
    pub outputs: Vec<Tensor>,
    pub segments: Vec<Graph>,
}

/// Runs a model segment by segment, with its declared dimensions symbolic.
pub fn run(model: &Model, inputs: &[Tensor]) -> Result<Outcome> {
    run_within(model, inputs, Limits::default())
}

pub fn run_within(model: &Model, inputs: &[Tensor], limits: Limits) -> Result<Outcome> {
    let (mut bindings, mut given) = (Bindings::default(), HashMap::new());
    bindings.limits = limits;
    for (port, tensor) in model.inputs.iter().zip(inputs) {
        let mut shape = tensor.ty().shape;
        for (declared, own) in port.shape.iter().flatten().zip(&mut shape) {
            if let Some(symbol) = declared.as_symbol() {
                bindings.size_hints.insert(symbol.clone(), own.constant_term());
                *own = declared.clone();
            }
        }
        bindings.shapes.push(shape);
        given.insert(port.name.clone(), tensor.clone());
    }
    bindings.omitted.extend(inputs.len()..model.inputs.len());
    let mut segments = Vec::new();
    loop {
        let segment = model.specialise(&bindings)?;
        segment.graph.verify()?;
        let inputs: Vec<_> =
            segment.graph.inputs().iter().map(|(name, _)| given[name].clone()).collect();
        let outputs = interpret::run_binding(&segment.graph, &inputs, &mut bindings.size_hints)?;
        segments.push(segment.graph.clone());
        let Some(graph_break) = segment.graph_break else {
            return Ok(Outcome { outputs, segments });
        };
        let (earlier, (contents, sizes)) =
            (&mut bindings.earlier, graph_break.resolve(outputs[0].clone())?);
        earlier.contents.insert(graph_break.name, contents);
        earlier
            .extents
            .extend(sizes.iter().map(|(own, _)| (own.clone(), Dim::symbol(own.clone()))));
        earlier.defined.extend(segment.graph.extents().run_time().iter().cloned());
        earlier.speculation = segment.speculation;
        bindings.size_hints.extend(sizes);
        for ((name, _), tensor) in segment.graph.outputs().iter().zip(outputs).skip(1) {
            bindings.earlier.live_values.insert(name.clone());
            given.insert(name.clone(), tensor);
        }
    }
}

/// Whether a graph's guards let it serve these sizes.
pub fn serves(graph: &Graph, sizes: &[(&str, i64)]) -> bool {
    let sizes: Sizes = sizes.iter().map(|&(name, size)| (name.into(), size)).collect();
    graph.extents().guards().iter().all(|guard| guard.holds(&sizes))
}

/// The outputs of one node whose inputs are these constants.
pub fn try_apply(opset: i64, node: proto::Node, inputs: &[Tensor]) -> Result<Vec<Tensor>> {
    let outputs = node.output.iter().map(|name| proto::ValueInfo { name: name.clone(), ty: None });
    let named = node.input.iter().filter(|name| !name.is_empty()).zip(inputs);
    let initializer = named.map(|(name, tensor)| stored(&proto::text(name), tensor)).collect();
    let output = outputs.collect();
    proto::Graph { node: vec![node], initializer, output, ..Default::default() }
        .in_opset(opset)
        .run(&[])
}

/// The first output of one node whose inputs are these constants.
#[track_caller]
pub fn apply(node: proto::Node, inputs: &[Tensor]) -> Tensor {
    try_apply(23, node, inputs).unwrap().remove(0)
}

#[track_caller]
pub fn assert_refused<T>(outcome: Result<T>, phrases: &[&str]) {
    let message = outcome.map(drop).expect_err("it should be refused").to_string();
    assert!(phrases.iter().all(|phrase| message.contains(phrase)), "{message} lacks {phrases:?}");
}

/// A function in the domain `local`.
pub fn function(
    name: &str,
    inputs: &str,
    nodes: impl IntoIterator<Item = proto::Node>,
    outputs: &str,
) -> proto::Function {
    proto::Function {
        name: bytes(name),
        domain: bytes("local"),
        input: names(inputs),
        node: nodes.into_iter().collect(),
        output: names(outputs),
        ..Default::default()
    }
}
