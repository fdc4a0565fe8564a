//! `attention`: finds `softmax(q · kᵀ · scale + mask) · v`, so that the scores are never stored.

pub(crate) mod causal;
mod late_mask;
mod pattern;

use std::collections::BTreeMap;

use graphc_ir::{Attention, Builder, DType, Dim, Function, Graph, Op, Replacements, Result, Value};
use pattern::{Mask, MatmulOperand, Spelling};

use crate::matching::{is_non_negative, is_single, replace, unbroadcast};
use crate::views::Arrangement;
use crate::{Context, views};

pub(crate) fn run(graph: &Graph, context: &mut Context) -> Result<Graph> {
    let graph = &late_mask::run(graph)?;
    let mut matches = BTreeMap::new();
    for root in graph.computed_values() {
        let Some(spelling) = pattern::ending_in(graph, root) else { continue };
        match spelling.and_then(|spelling| Ok((Leading::of(graph, &spelling)?, spelling))) {
            Ok(found) => _ = matches.insert(root, found),
            Err(why) => context.refuse(&graph[root], "attention", why),
        }
    }
    replace(graph, &matches, |builder, root, (frame, spelling), replaced| {
        let result = build(builder, graph, frame, spelling, replaced)?;
        views::reshape(builder, result, graph.shape(root))
    })
}

/// How the leading axes of the scores become a batch and heads.
struct Leading {
    batch: Vec<Dim>,
    heads: Vec<Dim>,
}

impl Leading {
    /// The first split after which there is a constant number of heads, and each mask varies
    /// along all or none of the axes on either side.
    fn of(graph: &Graph, spelling: &Spelling) -> Result<Self, &'static str> {
        let leading = &spelling.scores[..spelling.scores.len() - 2];
        let splits = (usize::from(leading.len() > 1)..=leading.len()).map(|axis| {
            let (batch, heads) = leading.split_at(axis);
            Self { batch: batch.to_vec(), heads: heads.to_vec() }
        });
        let mut usable = splits.filter(|frame| {
            let [batch, heads] = frame.extents();
            let fits = |mask: &Mask| {
                frame.mask_shape(graph.shape(unbroadcast(graph, mask.operand()))).is_some()
            };
            heads.as_usize().is_some_and(|heads| heads > 0)
                && is_non_negative(graph, &batch)
                && spelling.masks.iter().all(fits)
        });
        usable.next().ok_or("its leading axes do not make a batch and a fixed number of heads")
    }

    fn extents(&self) -> [Dim; 2] {
        [&self.batch, &self.heads].map(|axes| axes.iter().product())
    }

    /// The four axes of a mask that broadcasts to the scores.
    fn mask_shape(&self, own: &[Dim]) -> Option<Vec<Dim>> {
        if own.is_empty() {
            return Some(vec![Dim::ONE; 4]);
        }
        let (batch, rest) = own.split_at(self.batch.len());
        let (heads, matrix) = rest.split_at(self.heads.len());
        let merged = |own: &[Dim], full: &[Dim]| {
            (is_single(own) || own == full).then(|| own.iter().product())
        };
        Some([&[merged(batch, &self.batch)?, merged(heads, &self.heads)?], matrix].concat())
    }

    /// An operand of one of the matmuls, unscaled and with four axes.
    fn operand(
        &self,
        builder: &mut Builder,
        graph: &Graph,
        operand: &MatmulOperand,
        replaced: &Replacements,
    ) -> Result<Value> {
        let mut x = replaced[operand.source];
        for &view in &operand.views {
            x = builder.add(graph[view].op.clone(), &[x])?;
        }
        let matmul = graph.shape(operand.matmul);
        let matrix = builder.shape(x).split_off(builder.rank(x) - 2);
        x = builder.with_rank(x, matmul.len())?;
        x = views::broadcast(builder, x, &[&matmul[..matmul.len() - 2], &matrix].concat())?;
        builder.reshape(x, &[&self.extents()[..], &matrix].concat())
    }

    /// All the masks as one. They are either all added or all replace scores.
    fn mask(
        &self,
        b: &mut Builder,
        masks: &[Mask],
        replaced: &Replacements,
    ) -> Result<Option<Value>> {
        let mut joined = None;
        for mask in masks {
            let operand = unbroadcast(b.graph(), replaced[mask.operand()]);
            let shape = self.mask_shape(b.graph().shape(operand));
            let operand = views::reshape(b, operand, &shape.expect("the frame fits every mask"))?;
            joined = Some(match (mask, joined) {
                (Mask::Added(_), None) => operand,
                (Mask::Added(_), Some(earlier)) => {
                    b.add(Op::Map(Function::Add, DType::F32), &[earlier, operand])?
                }
                (&Mask::Chosen { keeps_where, fill, .. }, earlier) => {
                    let kept = earlier.map_or_else(|| b.scalar(DType::F32, 0.0), Ok)?;
                    let fill = b.scalar(DType::F32, fill)?;
                    let [yes, no] = if keeps_where { [kept, fill] } else { [fill, kept] };
                    b.add(Op::Map(Function::Select, DType::F32), &[operand, yes, no])?
                }
            });
        }
        Ok(joined)
    }
}

fn build(
    builder: &mut Builder,
    graph: &Graph,
    frame: &Leading,
    spelling: &Spelling,
    replaced: &Replacements,
) -> Result<Value> {
    const HEAD_AXIS: usize = 1;
    let q = frame.operand(builder, graph, &spelling.queries, replaced)?;
    let transposed = frame.operand(builder, graph, &spelling.transposed_keys, replaced)?;
    let k = builder.transpose(transposed, &views::matrix_transposition(4))?;
    let v = frame.operand(builder, graph, &spelling.values, replaced)?;

    let [q, mut k, mut v] = [q, k, v].map(|x| Arrangement::of(builder.graph(), x));
    if k.repeats(HEAD_AXIS) == v.repeats(HEAD_AXIS) {
        k.drop_repeats(HEAD_AXIS);
        v.drop_repeats(HEAD_AXIS);
    }
    let mut operands = vec![q.build(builder)?, k.build(builder)?, v.build(builder)?];
    operands.extend(frame.mask(builder, &spelling.masks, replaced)?);
    let attention = Attention {
        scale: spelling.scale.into(),
        mask_replaces: matches!(spelling.masks.first(), Some(Mask::Chosen { .. })),
        zero_nan: spelling.zero_nan,
        causal: None,
    };
    builder.add(Op::Attention(attention), &operands)
}
