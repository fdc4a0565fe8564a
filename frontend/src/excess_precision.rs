//! Excess precision: values of type f16 and bf16 are kept in f32 between ops.
//!
//! Rounding after every op would overflow where a model only passes through a large value, as a
//! norm's squares do. A value is rounded only where the model can tell:
//!
//! - as an output, or as the operand of a bitcast;
//! - by a stated cast that another stated cast reads, or that is applied to constant floats;
//! - as it joins a stored tensor that is an output again, as a KV cache is.

use std::collections::{HashMap, HashSet};

use graphc_ir::{Body, Builder, DType, Function, Graph, Op, Replacements, Result, Value};

/// Rewrites `graph` so that only casts and movement ops touch 16-bit floats. `stated_casts` are
/// the model's own, as opposed to those that a front end adds around an f32 op.
pub(crate) fn widen(graph: Graph, stated_casts: &HashSet<Value>) -> Result<Graph> {
    if !graph.values().any(|value| graph[value].ty.dtype.is_half()) {
        return Ok(graph);
    }
    let mut widener = Widener {
        graph: &graph,
        rounding_casts: rounding_casts(&graph, stated_casts),
        returned: graph.outputs().iter().map(|&(_, output)| viewed(&graph, output)).collect(),
        wide: HashMap::new(),
        unrounded: HashSet::new(),
    };
    let both = graph.rebuild(|b, value, narrow| widener.rewrite(b, value, narrow))?;
    both.rebuild(|b, value, replaced| b.copy(&both, value, replaced))
}

/// [Widens](widen) a body that was not traced, and so states all its casts, and those within it.
pub(crate) fn widen_body(body: &Body) -> Result<Body> {
    let graph = body.rebuild(|b, value, replaced| match body.control(value) {
        Some(control) => {
            let op = Op::Control(Box::new(control.map_bodies(widen_body)?));
            b.add(op, &replaced.of(&body[value].operands))
        }
        None => b.copy(body, value, replaced),
    })?;
    let casts = graph.values().filter(|&x| matches!(graph[x].op, Op::Map(Function::Cast, _)));
    let casts = casts.collect();
    widen(graph, &casts).map(Body::from)
}

/// The type in which a value passes to another segment or to a body, with its excess precision.
pub(crate) fn boundary_type(dtype: DType) -> DType {
    if dtype.is_half() { DType::F32 } else { dtype }
}

/// The value that `value` is a view of, or itself.
fn viewed(graph: &Graph, mut value: Value) -> Value {
    while graph[value].op.is_view() {
        value = graph[value].operands[0];
    }
    value
}

fn rounding_casts(graph: &Graph, stated_casts: &HashSet<Value>) -> HashSet<Value> {
    let operand = |&cast: &Value| graph[cast].operands[0];
    let are_read = stated_casts.iter().map(|cast| viewed(graph, operand(cast)));
    let of_constants = stated_casts
        .iter()
        .filter(|cast| graph[**cast].is_constant && graph[operand(cast)].ty.dtype.is_float());
    are_read.filter(|x| stated_casts.contains(x)).chain(of_constants.copied()).collect()
}

/// Builds each 16-bit value in both its forms. Whichever nothing reads is dead.
struct Widener<'a> {
    graph: &'a Graph,
    rounding_casts: HashSet<Value>,
    /// The outputs, seen through views.
    returned: HashSet<Value>,
    /// The f32 form of each 16-bit value that has one so far.
    wide: HashMap<Value, Value>,
    /// The values whose f32 form may hold more than their own type can.
    unrounded: HashSet<Value>,
}

impl Widener<'_> {
    /// Builds `value`, and returns the form of its own type.
    fn rewrite(&mut self, b: &mut Builder, value: Value, narrow: &Replacements) -> Result<Value> {
        let (graph, node) = (self.graph, &self.graph[value]);
        let dtype = node.ty.dtype;
        let is_rounded = |x: &Value| !self.unrounded.contains(x);
        let stays_narrow = match node.op {
            Op::Map(Function::Bitcast, _) | Op::Append | Op::Control(_) | Op::Result(..) => true,
            Op::Concat { .. } | Op::Scatter { combine: None } if self.returned.contains(&value) => {
                is_rounded(&node.operands[0])
            }
            // A table or a cache is not widened whole for the sake of a part.
            Op::Reshape(_) | Op::Transpose(_) | Op::Broadcast(_) => false,
            ref op => op.is_movement() && node.operands.iter().all(is_rounded),
        };
        let has_halves = node.operands.iter().chain([&value]).any(|&x| graph[x].ty.dtype.is_half());
        if stays_narrow || !has_halves {
            return b.copy(graph, value, narrow);
        }
        let is_unrounded = !node.op.is_view() || !is_rounded(&node.operands[0]);

        let operands = node.operands.iter().map(|&x| self.widened(b, x, narrow));
        let operands = operands.collect::<Result<Vec<_>>>()?;
        let wide_type = if dtype.is_half() { DType::F32 } else { dtype };
        let (wide, own) = match node.op {
            Op::Map(Function::Cast, _) if !dtype.is_half() => return b.cast(operands[0], dtype),
            // An f64 is rounded once, and not by way of f32.
            Op::Map(Function::Cast, _) => {
                (b.cast(operands[0], wide_type)?, b.cast(operands[0], dtype)?)
            }
            ref op if op.is_view() => {
                (b.add(op.clone(), &operands)?, b.copy(graph, value, narrow)?)
            }
            ref op => {
                let op = if let Op::Map(f, _) = *op { Op::Map(f, wide_type) } else { op.clone() };
                let wide = b.add(op, &operands)?;
                (wide, b.cast(wide, dtype)?)
            }
        };
        if dtype.is_half() && !self.rounding_casts.contains(&value) {
            self.wide.insert(value, wide);
            self.unrounded.extend(is_unrounded.then_some(value));
        }
        Ok(own)
    }

    /// What `value` became, as f32 if it has 16 bits.
    fn widened(&mut self, b: &mut Builder, value: Value, narrow: &Replacements) -> Result<Value> {
        if !self.graph[value].ty.dtype.is_half() {
            return Ok(narrow[value]);
        }
        if let Some(&wide) = self.wide.get(&value) {
            return Ok(wide);
        }
        let wide = b.cast(narrow[value], DType::F32)?;
        self.wide.insert(value, wide);
        Ok(wide)
    }
}
