//! Steps for matmuls and convs.

use graphc_ir::{Dim, Op, Result, Value};
use graphc_plan::{Axis, Cost, Operand, Product, View, Work, coalesce};
use itertools::Itertools;

use crate::Lowering;
use crate::instructions::slide;
use crate::placement::has_adjacent_columns;
use crate::program::{Ends, effort_per_element};
use crate::roles::Patch;
use crate::step::Draft;
use crate::tiling::{Size, cost};
use crate::weights::Panels;

/// The tiles in a run of pixels that is worth a pass over the weights.
const LEAST_RUN_TILES: usize = 4;

impl Lowering<'_, '_> {
    /// The step for `root` and the other `members`, which are maps over its shape.
    pub(crate) fn product(
        &mut self,
        members: &[Value],
        root: Value,
        patch: Option<Patch>,
    ) -> Result<()> {
        let (node, domain) = (&self.graph[root], self.graph.shape(root));
        let (factor, encoding) = self.factor(root)?;
        let [.., depth, columns] = factor.axes() else { unreachable!("matrices have two axes") };
        let (depth, columns) = (depth.extent.clone(), columns.extent.clone());
        let rows = self.typical(&domain[..domain.len() - 1].iter().product());
        let size = Size { rows, depth: self.typical(&depth), columns: self.typical(&columns) };
        let tile = self.choose_tile(root, encoding, size)?;
        let widening = self.widening(tile, &domain[..domain.len() - 1]);
        let panels = self.pack(root, factor, tile.tile().packing)?;

        let mut draft = Draft::default();
        let sums = self.bind_factors(root, &panels, tile.tile().packing.interleave, &mut draft)?;
        let mut chain = self.chain(root, members, &tile.tile(), &mut draft)?;
        if let Some(&zero) = node.operands.get(2) {
            chain.epilogue.row_zero = Some(self.bind(&mut draft, zero, domain)?);
        }
        let rest: Vec<_> = members.iter().copied().filter(|x| !chain.covered.contains(x)).collect();
        let instructions = self.select(&rest, domain, &mut draft)?;
        // A home that splits a conv's pixels into short runs would make for short tiles, and for
        // a pass over the weights for each run.
        let weights_fit = size.depth.saturating_mul(size.columns) / 8 * encoding.bits()
            <= self.context.settings.target.caches.l2 / 2;
        let accepts = |home: &View| {
            let runs = coalesce(&[&home.axes[..home.axes.len() - 1]]).remove(0);
            let is_long =
                runs[runs.len() - 1].extent.as_usize() >= Some(LEAST_RUN_TILES * tile.tile().rows);
            has_adjacent_columns(home)
                && (node.op == Op::MatMul
                    || patch.is_some()
                    || runs.len() == 1
                    || (is_long && weights_fit))
        };
        self.bind_all(&mut draft, &instructions, members, domain, accepts)?;
        if let Some(Patch { base, .. }) = patch {
            let base = self.view(base)?;
            self.copy(root, &base, &draft.results[0].1)?;
        }
        if let Op::Conv { groups, .. } = node.op {
            draft.operands[2..].iter_mut().for_each(|operand| split_columns(operand, groups));
        }
        if chain.epilogue.row_zero.is_some() {
            chain.epilogue.column_sums = sums.map(|sums| draft.read(&sums));
        }

        let (outer, rows) = arrange(&mut draft.operands);
        let ends = Ends { given: chain.covered.last().copied(), wanted: None };
        let (program, output) = self.assemble(instructions, &draft, domain, ends)?;
        let size = Size { rows: self.typical(&rows), ..size };
        let (block_rows, block_depth) =
            self.choose_blocking(root, &draft.operands[0], &tile.tile(), panels.group, size);
        let cost = match patch {
            // Usually it only reads the predicate.
            Some(_) => Cost {
                arithmetic: None,
                effort: outer.iter().product::<Dim>() * &rows * Cost::PER_CYCLE,
            },
            None => {
                cost(tile.tile(), &outer, [&rows, &depth, &columns], effort_per_element(&program))
            }
        };
        let product = Product {
            row_blocks: self.row_blocks(&outer, &rows, block_rows, size, &tile.tile()),
            outer,
            rows,
            columns,
            tile,
            widening,
            group: panels.group,
            block_rows,
            block_depth,
            predicate: patch.map(|patch| draft.bound[&patch.predicate]),
            epilogue: chain.epilogue,
            output: output.expect("a value was given"),
            program,
        };
        self.push(root, members, draft, Work::Product(Box::new(product)), cost);
        Ok(())
    }

    /// Adds the activations and the panels, and returns the column sums over the same loops.
    fn bind_factors(
        &mut self,
        root: Value,
        panels: &Panels,
        interleave: usize,
        draft: &mut Draft,
    ) -> Result<Option<View>> {
        let node = &self.graph[root];
        let (columns, leading) = node.ty.shape.split_last().expect("a product has axes");
        // Where a conv's channels are no whole step of the tile, a step runs on into the next pixel.
        let has_whole_steps = |view: &View| match (&node.op, &view.axes[..]) {
            (Op::Conv { .. }, [.., pixels, channels]) => {
                channels.extent.div_exact(&interleave.into()).is_some()
                    || pixels.stride == channels.extent
            }
            _ => true,
        };
        let suits = |view: &View| has_adjacent_columns(view) && has_whole_steps(view);
        let x = self.view_that(node.operands[0], suits)?;
        let (mut loops, mut columns) = (leading.to_vec(), columns.clone());
        if let Op::Conv { window, groups } = &node.op {
            let weights = self.graph.shape(node.operands[1]);
            let (positions, taps) =
                slide(&x, &weights[1..weights.len() - 1], window, &node.ty.shape);
            draft.read(&positions);
            let operand = &mut draft.operands[0];
            split_columns(operand, *groups);
            // Taps that follow each other in memory are one longer segment.
            let channels =
                Axis { stride: Dim::ONE, ..operand.axes.pop().expect("it has channels") };
            operand.reach = coalesce(&[&[taps, vec![channels]].concat()]).remove(0);
            let depth = operand.reach.pop_if(|axis| axis.is_adjacent());
            operand.axes.push(depth.unwrap_or(Axis::new(1, 0)));
            loops.insert(0, (*groups).into());
            columns = columns.div_floor(*groups as i64);
        } else {
            draft.read(&x.broadcast(&[leading, &x.shape()[leading.len()..]].concat()));
        }

        // The batch axes of the weights are the first loops, and they have no rows.
        let over_loops = |view: &View, inner: &[Axis]| {
            let batch = view.axes[..view.axes.len() - 2].iter().map(|axis| &axis.stride);
            let strides = batch.chain(std::iter::repeat(&Dim::ZERO));
            let axes = loops.iter().zip(strides).map(|(extent, stride)| Axis::new(extent, stride));
            view.with_axes(axes.chain(inner.iter().cloned()).collect())
        };
        let [.., column, bytes] = &panels.bytes.axes[..] else {
            unreachable!("panels have two axes")
        };
        draft.read_reaching(
            &over_loops(&panels.bytes, std::slice::from_ref(column)),
            vec![bytes.clone()],
        );
        Ok(panels.column_sums.as_ref().map(|sums| over_loops(sums, &[Axis::new(&columns, 1)])))
    }
}

/// Splits an operand's last axis among a conv's groups, which become its first axis.
fn split_columns(operand: &mut Operand, groups: usize) {
    let Axis { extent, stride } = operand.axes.pop().expect("it has channels");
    let per_group = extent.div_floor(groups as i64);
    operand.axes.insert(0, Axis::new(groups, &per_group * &stride));
    operand.axes.push(Axis::new(per_group, stride));
}

/// Joins the innermost loops that share their weights into rows. Returns the others and those.
///
/// Only the activations, which a tile reads through a pointer per row, may be uneven along them.
fn arrange(operands: &mut [Operand]) -> (Vec<Dim>, Dim) {
    let loops = operands[0].axes.len() - 1;
    let are_rows = |from: &usize| {
        operands[1].axes[*from..loops].iter().all(|axis| axis.stride == 0)
            && operands[1..].iter().all(|x| coalesce(&[&x.axes[*from..loops]])[0].len() == 1)
    };
    let first = (0..loops).find(are_rows).expect("the innermost loop always qualifies");
    let outer = coalesce(&operands.iter().map(|x| &x.axes[..first]).collect_vec());
    let extents = outer[0].iter().map(|axis| axis.extent.clone()).collect();
    let rows = operands[0].axes[first..loops].iter().map(|axis| &axis.extent).product();
    for (operand, outer) in operands.iter_mut().zip(outer) {
        let rows = coalesce(&[&operand.axes[first..loops]]).remove(0);
        operand.axes = [outer, rows, vec![operand.axes[loops].clone()]].concat();
    }
    (extents, rows)
}
