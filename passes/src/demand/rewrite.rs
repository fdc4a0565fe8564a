//! Building the graph that computes only the parts which the analysis found.

use graphc_ir::{Builder, Dim, Function, Graph, Op, Replacements, Result, Span, Value};
use rustc_hash::FxHashMap;

use super::analysis::{Analysis, Part, Rows, Selection};
use super::kept::{Kept, numbers};
use super::rows::Grid;
use crate::views;

pub(super) fn run(graph: &Graph, analysis: &Analysis) -> Result<Graph> {
    let mut made = Made::default();
    graph.rebuild_with_other_types(|b, value, replaced| {
        Rewriter { graph, analysis, replaced, current: value, made: &mut made }.node(b)
    })
}

/// What is built once, for all who need it.
#[derive(Default)]
struct Made {
    /// Cheap values that were needed before their turn.
    early: FxHashMap<Value, Value>,
    kept: FxHashMap<[Dim; 2], Kept>,
    listed: FxHashMap<Selection, Value>,
    spread: FxHashMap<Value, Value>,
    packed: FxHashMap<(Value, Grid, Selection), Value>,
}

struct Rewriter<'a> {
    graph: &'a Graph,
    analysis: &'a Analysis,
    replaced: &'a Replacements,
    current: Value,
    made: &'a mut Made,
}

impl<'a> Rewriter<'a> {
    fn part(&self, value: Value) -> Option<&'a Part> {
        self.analysis.parts[value.index()].as_ref()
    }

    fn node(&mut self, b: &mut Builder) -> Result<Value> {
        let (graph, value) = (self.graph, self.current);
        let node = &graph[value];
        if let Some(&early) = self.made.early.get(&value) {
            return Ok(early);
        }
        // The nodes that convert operands stand for no node of the model.
        let label = b.label().clone();
        b.set_label(None);
        let (op, operands) = match self.part(value) {
            Some(part) if matches!(node.op, Op::Attention(_)) => self.attention(b, part)?,
            Some(part) => {
                let grids = part.grid.in_operands(graph, value).expect("rows pass through it");
                let operands = node.operands.iter().zip(grids).map(|(&x, grid)| match grid {
                    Some(grid) => self.packed(b, x, grid, &part.selection()),
                    None => self.whole(b, x),
                });
                let operands = operands.collect::<Result<_>>()?;
                let shape = part.grid.packed(&node.ty.shape, &self.count(b, &part.selection())?);
                (part.grid.packed_op(&node.op, shape), operands)
            }
            None if node.operands.iter().all(|&x| self.part(x).is_none()) => {
                b.set_label(label);
                return b.copy(graph, value, self.replaced);
            }
            None => self.whole_node(b)?,
        };
        b.set_label(label);
        b.add(op, &operands)
    }

    /// The current node, which is computed whole though an operand is not.
    fn whole_node(&mut self, b: &mut Builder) -> Result<(Op, Vec<Value>)> {
        let node = &self.graph[self.current];
        let first = vec![self.replaced[node.operands[0]]];
        if let (Op::Gather { .. }, Some(_)) = (&node.op, self.part(node.operands[0])) {
            // An empty gather takes any index, which the gathers of its operands might not.
            b.extents().at_most(&Dim::ONE, &self.graph[node.operands[0]].ty.elements());
        }
        Ok(match (&node.op, self.part(node.operands[0])) {
            (Op::RangeEnd(_), _) => (node.op.clone(), first),
            (Op::Slice(spans), Some(Part { grid, rows: Rows::Span(span) })) => {
                let mut spans = spans.clone();
                spans[grid.position.axis] = Span::whole(&span.count);
                (Op::Slice(spans), first)
            }
            (Op::Gather { .. }, Some(Part { rows: Rows::Listed(_), .. })) => {
                (Op::Reshape(node.ty.shape.clone()), first)
            }
            (op, _) => {
                let operands = node.operands.iter().map(|&operand| self.whole(b, operand));
                (op.clone(), operands.collect::<Result<_>>()?)
            }
        })
    }

    /// The current node, on a span of its queries or else on the kept rows.
    fn attention(&mut self, b: &mut Builder, part: &Part) -> Result<(Op, Vec<Value>)> {
        let node = &self.graph[self.current];
        let (Op::Attention(mut attributes), selection) = (node.op.clone(), part.selection()) else {
            unreachable!("it is attention")
        };
        let mut operands = vec![self.packed(b, node.operands[0], part.grid.clone(), &selection)?];
        if let Rows::Span(span) = &part.rows {
            for &operand in &node.operands[1..] {
                operands.push(self.whole(b, operand)?);
            }
            if let Some(mask) = operands.get_mut(3) {
                *mask = mask_of_queries(b, *mask, span, DEEPEST_MASK)?;
            }
            attributes.causal.iter_mut().for_each(|it| it.offset = &it.offset + &span.start);
        } else {
            for &operand in &node.operands[1..3] {
                operands.push(self.packed(b, operand, part.grid.clone(), &selection)?);
            }
            operands.extend([self.whole(b, node.operands[3])?, self.kept(b, &selection.1)?.spans]);
        }
        Ok((Op::Attention(attributes), operands))
    }

    /// `value` in its own shape. Rows that were not computed are zeros, which nobody reads.
    fn whole(&mut self, b: &mut Builder, value: Value) -> Result<Value> {
        let Some(part) = self.part(value) else { return Ok(self.replaced[value]) };
        if !self.made.spread.contains_key(&value) {
            let rows = self.numbers(b, &part.selection())?;
            let whole = part.grid.spread(b, self.replaced[value], rows, self.graph.shape(value))?;
            self.made.spread.insert(value, whole);
        }
        Ok(self.made.spread[&value])
    }

    /// Some rows of `value`, packed.
    fn packed(
        &mut self,
        b: &mut Builder,
        value: Value,
        grid: Grid,
        selection: &Selection,
    ) -> Result<Value> {
        if self.part(value).is_some_and(|own| own.grid == grid && own.selection() == *selection) {
            return Ok(self.replaced[value]);
        }
        let key = (value, grid.clone(), selection.clone());
        if !self.made.packed.contains_key(&key) {
            let whole = self.whole(b, value)?;
            let (flat, axis) = grid.flatten(b, whole)?;
            let packed = match selection {
                (Rows::Span(span), _) => b.slice_axis(flat, axis, span.clone())?,
                (_, extents) => {
                    let mut rows = self.numbers(b, selection)?;
                    if grid.extents() != *extents {
                        let length = b.extent(&extents[1], b.dtype(rows))?;
                        rows = b.map(Function::Rem, &[rows, length])?;
                    }
                    b.add(Op::Gather { axis }, &[flat, rows])?
                }
            };
            let shape = grid.packed(self.graph.shape(value), &b.shape(packed)[axis]);
            self.made.packed.insert(key.clone(), b.reshape(packed, &shape)?);
        }
        Ok(self.made.packed[&key])
    }

    fn count(&mut self, b: &mut Builder, selection: &Selection) -> Result<Dim> {
        match &selection.0 {
            Rows::Span(span) => Ok(span.count.clone()),
            _ => self.numbers(b, selection).map(|rows| b.shape(rows).remove(0)),
        }
    }

    /// The number of each selected row, as a vector.
    fn numbers(
        &mut self,
        b: &mut Builder,
        selection @ (rows, extents): &Selection,
    ) -> Result<Value> {
        if *rows == Rows::Kept {
            return Ok(self.kept(b, extents)?.rows);
        }
        if !self.made.listed.contains_key(selection) {
            let numbers = numbers(b, rows, extents, &mut |b, x| self.cheap(b, x))?;
            self.made.listed.insert(selection.clone(), numbers);
        }
        Ok(self.made.listed[selection])
    }

    fn kept(&mut self, b: &mut Builder, extents: &[Dim; 2]) -> Result<Kept> {
        if !self.made.kept.contains_key(extents) {
            let reasons = &self.analysis.reasons[extents];
            let kept = Kept::build(self.graph, b, extents, reasons, &mut |b, x| self.cheap(b, x))?;
            self.made.kept.insert(extents.clone(), kept);
        }
        Ok(self.made.kept[extents].clone())
    }

    /// A cheap value, even if its turn has not come.
    fn cheap(&mut self, b: &mut Builder, value: Value) -> Result<Value> {
        let Self { graph, replaced, current, .. } = *self;
        let find = |early: &FxHashMap<_, _>, x: Value| match graph[x].op {
            Op::Input(..) => Some(replaced[x]),
            _ => early.get(&x).copied().or_else(|| (x < current).then(|| replaced[x])),
        };
        let early = &mut self.made.early;
        for x in graph.ancestors([value], |x| find(early, x).is_some()) {
            if find(early, x).is_none() {
                let operands = graph[x].operands.iter().filter_map(|&operand| find(early, operand));
                early.insert(x, b.add(graph[x].op.clone(), &operands.collect::<Vec<_>>())?);
            }
        }
        Ok(find(early, value).expect("it has been built"))
    }
}

const DEEPEST_MASK: usize = 6;

/// A span of a mask's rows. Its maps are done again, since a view would have it all stored.
fn mask_of_queries(b: &mut Builder, mask: Value, span: &Span, depth: usize) -> Result<Value> {
    let node = b.graph()[mask].clone();
    match node.op {
        _ if node.ty.shape.get(2).is_none_or(|queries| *queries == 1) => Ok(mask),
        Op::Map(..) if depth > 0 => {
            let operands = node.operands.iter().map(|&x| mask_of_queries(b, x, span, depth - 1));
            let operands = operands.collect::<Result<Vec<_>>>()?;
            b.add(node.op, &operands)
        }
        _ => {
            let mut spans = Vec::from_iter(node.ty.shape.iter().map(Span::whole));
            spans[2] = span.clone();
            views::slice(b, mask, spans)
        }
    }
}
