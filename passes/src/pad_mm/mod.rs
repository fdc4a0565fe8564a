//! `pad-mm`: pads matmuls, so that they fill whole tiles and their rows start on cache lines.
//!
//! Views are free, so `slice(pad(x))` is `x` with a longer row stride, and the producer of `x`
//! writes straight into it. Elementwise ops after a padded matmul move before its slice, where
//! they still fuse with it. [`choice`] says what can be padded; this file pads it.

mod choice;

use std::collections::{BTreeMap, HashMap};

use graphc_ir::{Builder, Dim, Graph, Op, Result, Shape, Span, Value};

use self::choice::{Matmul, Padding};
use crate::matching::is_single;
use crate::{Context, GemmSelector};

/// What a node is to a padded matmul.
enum PadRole {
    Matmul(Padding),
    /// An elementwise op on `previous`, which is the matmul or an earlier such op.
    Epilogue {
        previous: Value,
    },
}

pub(crate) fn run(graph: &Graph, context: &mut Context) -> Result<Graph> {
    let (mut roles, mut strides) = (BTreeMap::new(), HashMap::new());
    let formats = GemmSelector::new(graph, context.settings);
    for value in graph.computed_values() {
        let Some(matmul) = Matmul::find(graph, value, &strides, &formats)? else {
            continue;
        };
        let padding = matmul.choose(context);
        if padding == Padding::default() {
            continue;
        }
        let mut previous = value;
        for &next in &matmul.epilogue {
            if roles.contains_key(&next) {
                break;
            }
            roles.insert(next, PadRole::Epilogue { previous });
            previous = next;
        }
        strides.extend(padding.result_stride.map(|stride| (previous, stride)));
        roles.insert(value, PadRole::Matmul(padding));
    }
    if roles.is_empty() {
        return Ok(graph.clone());
    }

    let mut padder = Padder::default();
    let padded = graph.rebuild(|b, value, replaced| {
        let node = &graph[value];
        let operands = replaced.of(&node.operands);
        let whole = match roles.get(&value) {
            Some(PadRole::Matmul(padding)) => padder.matmul(b, operands, padding)?,
            Some(&PadRole::Epilogue { previous }) => {
                padder.map(b, &node.op, &operands, replaced[previous])?
            }
            None => return b.copy(graph, value, replaced),
        };
        let whole = with_stride(b, whole, strides.get(&value).copied())?;
        padder.corner(b, whole, &node.ty.shape)
    })?;
    // This drops the slices within epilogues, and lets matmuls of one operand share its pad.
    crate::cse::run(&padded, context)
}

#[derive(Default)]
struct Padder {
    /// For each slice that this pass has made, what it is the first corner of.
    wholes: HashMap<Value, Value>,
}

impl Padder {
    fn corner(&mut self, b: &mut Builder, whole: Value, shape: &[Dim]) -> Result<Value> {
        let corner = b.slice(whole, shape.iter().map(Span::whole).collect())?;
        if corner != whole {
            self.wholes.insert(corner, whole);
        }
        Ok(corner)
    }

    /// What `x` was cut from, if that is large enough for `shape`.
    fn whole(&self, b: &Builder, x: Value, shape: &[Dim]) -> Option<Value> {
        let is_large_enough = |whole: &Value| {
            let mut extents = b.graph().shape(*whole).iter().zip(shape);
            extents.all(|(own, wanted)| (own - wanted).is_surely_non_negative())
        };
        self.wholes.get(&x).copied().filter(is_large_enough)
    }

    /// `x` in a larger shape, with anything in the new elements. This cancels a slice if it can.
    fn extend(&mut self, b: &mut Builder, x: Value, shape: &[Dim]) -> Result<Value> {
        if b.graph().shape(x) == shape {
            return Ok(x);
        }
        if let Some(whole) = self.whole(b, x, shape) {
            return self.corner(b, whole, shape);
        }
        // Ones are safe to divide by.
        let one = b.scalar(b.dtype(x), 1.0)?;
        pad_to(b, x, shape, one)
    }

    /// `x`, which broadcasts to a shape that has become `to`, extended to broadcast to that.
    fn extend_broadcast(&mut self, b: &mut Builder, x: Value, to: &[Dim]) -> Result<Value> {
        let extents = b.graph().shape(x).iter().zip(to);
        let shape: Shape =
            extents.map(|(own, to)| if *own == 1 { own } else { to }).cloned().collect();
        self.extend(b, x, &shape)
    }

    fn map(
        &mut self,
        b: &mut Builder,
        op: &Op,
        operands: &[Value],
        result: Value,
    ) -> Result<Value> {
        let whole = self.wholes.get(&result).copied().unwrap_or(result);
        let shape = b.shape(whole);
        let extend =
            |&x: &Value| if x == result { Ok(whole) } else { self.extend_broadcast(b, x, &shape) };
        let operands = operands.iter().map(extend).collect::<Result<Vec<_>>>()?;
        b.add(op.clone(), &operands)
    }

    fn matmul(
        &mut self,
        b: &mut Builder,
        mut operands: Vec<Value>,
        padding: &Padding,
    ) -> Result<Value> {
        let Padding { rows, mut k, columns, operand_strides, .. } = *padding;
        let shapes = |b: &Builder, k| {
            [(operands[0], [rows, k]), (operands[1], [k, columns])].map(|(x, extra)| {
                let mut shape = b.shape(x);
                let matrix = shape.iter_mut().rev().zip(extra.into_iter().rev());
                matrix.for_each(|(extent, extra)| *extent = &*extent + extra);
                shape
            })
        };
        let is_cut = self.whole(b, operands[0], &shapes(b, k)[0]).is_some();
        // Whatever lies beyond a slice vanishes when multiplied by an integer zero. A float there
        // may be NaN, so such rows are read where they are, and K is not padded.
        if is_cut && (b.dtype(operands[0]).is_float() || !has_neutral(b.graph(), &operands, 1)) {
            k = 0;
        }
        for (side, shape) in shapes(b, k).iter().enumerate() {
            let x = operands[side];
            let keeps_k = k == 0 && self.whole(b, x, shape).is_some();
            operands[side] = if keeps_k || (side == 0 && is_cut) {
                self.extend(b, x, shape)?
            } else {
                let mut allocated = shape.clone();
                if let Some(stride) = operand_strides[side] {
                    allocated[shape.len() - 1] = stride.into();
                }
                if b.graph().shape(x) == allocated {
                    continue;
                }
                let fill = neutral(b, &operands, side)?;
                let whole = pad_to(b, x, &allocated, fill)?;
                self.corner(b, whole, shape)?
            };
            if let Some(&zero) = operands.get(side + 2) {
                operands[side + 2] = self.extend_broadcast(b, zero, shape)?;
            }
        }
        b.add(Op::MatMul, &operands)
    }
}

/// Whether one element, repeated, adds nothing to the accumulators when it pads this side of a
/// matmul.
fn has_neutral(graph: &Graph, operands: &[Value], side: usize) -> bool {
    let dtype = graph[operands[side]].ty.dtype;
    let is_an_element =
        |&zero: &Value| graph[zero].ty.dtype == dtype && is_single(graph.shape(zero));
    operands.get(side + 2).is_none_or(is_an_element)
}

/// That element. Without one, the other side's does the job and any will do here.
fn neutral(b: &mut Builder, operands: &[Value], side: usize) -> Result<Value> {
    match operands.get(side + 2).filter(|_| has_neutral(b.graph(), operands, side)) {
        Some(&zero) => b.reshape(zero, &[]),
        None => b.scalar(b.dtype(operands[side]), 0.0),
    }
}

fn pad_to(b: &mut Builder, x: Value, shape: &[Dim], fill: Value) -> Result<Value> {
    let extents = b.graph().shape(x).iter().zip(shape);
    let widths = extents.map(|(own, wanted)| (Dim::ZERO, wanted - own)).collect();
    b.pad(x, widths, fill)
}

/// `x` at the start of rows of `stride` elements.
fn with_stride(b: &mut Builder, x: Value, stride: Option<usize>) -> Result<Value> {
    let mut shape = b.shape(x);
    let (Some(stride), Some(last)) = (stride, shape.last_mut()) else { return Ok(x) };
    *last = stride.into();
    let zero = b.scalar(b.dtype(x), 0.0)?;
    pad_to(b, x, &shape, zero)
}
