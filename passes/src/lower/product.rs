//! Steps for matmuls and convs.

use graphc_heuristics::{Question, Topic};
use graphc_ir::machine::{Encoding, Kernel, Routine, Stage, Tile};
use graphc_ir::plan::{Axis, Cost, Operand, Product, View, Widening, Work, coalesce};
use graphc_ir::{DType, Dim, Op, Result, Value, error};
use itertools::Itertools;

use super::Lowering;
use super::fusion::Group;
use super::instructions::slide;
use super::placement::has_adjacent_columns;
use super::program::{Ends, effort_per_element};
use super::step::Draft;
use super::weights::Panels;

/// The rows of a block from which widening a panel once beats widening it in every tile.
const WIDEN_FROM_ROWS: usize = 24;

/// The tiles in a run of pixels that is worth a pass over the weights.
const LEAST_RUN_TILES: usize = 4;

/// The typical sizes of one of a step's matrix products.
#[derive(Clone, Copy)]
struct Size {
    rows: usize,
    depth: usize,
    columns: usize,
}

impl Lowering<'_, '_> {
    pub(super) fn product(&mut self, group: &Group, root: Value) -> Result<()> {
        let (graph, Group { members, domain, .. }) = (self.graph, group);
        let node = &graph[root];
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
        let instructions = self.select(&rest, &mut draft)?;
        // A home that splits a conv's pixels into short runs would make for short tiles, and for
        // a pass over the weights for each run.
        let weights_fit = size.depth.saturating_mul(size.columns) / 8 * encoding.bits()
            <= self.context.settings.target.caches.l2 / 2;
        let accepts = |home: &View| {
            let runs = coalesce(&[&home.axes[..home.axes.len() - 1]]).remove(0);
            let is_long =
                runs[runs.len() - 1].extent.as_usize() >= Some(LEAST_RUN_TILES * tile.tile().rows);
            has_adjacent_columns(home)
                && (node.op == Op::MatMul || runs.len() == 1 || (is_long && weights_fit))
        };
        self.bind_all(&mut draft, &instructions, members, domain, accepts)?;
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
        let cost =
            cost(tile.tile(), &outer, [&rows, &depth, &columns], effort_per_element(&program));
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

    /// The tiles of the best instruction set that has any for these operands.
    pub(super) fn tiles(
        &self,
        activations: DType,
        encoding: Encoding,
        needs: Option<Stage>,
    ) -> Vec<Kernel> {
        let accepts = |tile: &Tile| {
            (tile.activations, tile.packing.encoding) == (activations, encoding)
                && needs.is_none_or(|stage| tile.stages.contains(&stage))
        };
        let tiles = self.context.settings.target.tiles().filter(|(_, tile)| accepts(tile));
        let mut tiles = tiles.max_set_by_key(|&(isa, _)| isa);
        tiles.sort_by_key(|(_, tile)| std::cmp::Reverse(tile.packing.columns));
        tiles.into_iter().map(|(isa, tile)| Kernel { isa, routine: Routine::Tile(tile) }).collect()
    }

    fn choose_tile(&mut self, root: Value, encoding: Encoding, size: Size) -> Result<Kernel> {
        let node = &self.graph[root];
        let activations = self.graph[node.operands[0]].ty.dtype;
        let tiles = self.tiles(activations, encoding, node.operands.get(2).map(|_| Stage::RowZero));
        let first = tiles
            .first()
            .ok_or_else(|| error!(Internal, "no tile takes {activations} by {encoding}"))?;
        let names = tiles
            .iter()
            .map(|kernel| format!("{}x{}", kernel.tile().rows, kernel.tile().packing.columns));
        let question = Question::new(Topic::GemmTile, self.features(size, &first.tile()), names);
        Ok(tiles[self.context.ask(node, question)])
    }

    fn features(
        &self,
        Size { rows, depth, columns }: Size,
        tile: &Tile,
    ) -> Vec<(&'static str, i64)> {
        let features = [
            ("m", rows),
            ("k", depth),
            ("n", columns),
            ("activation_bits", 8 * tile.activations.size()),
            ("weight_bits", tile.packing.encoding.bits()),
            ("lanes", tile.packing.lanes),
            ("panel", tile.packing.columns),
            ("l2", self.context.settings.target.caches.l2),
            // Neither tiles nor blocks change the order of a sum.
            ("threads", self.context.settings.threads),
        ];
        features.map(|(name, value)| (name, i64::try_from(value).unwrap_or(i64::MAX))).to_vec()
    }

    fn widening(&self, narrow: Kernel, rows: &[Dim]) -> Option<Widening> {
        let Tile { activations, packing, stages, .. } = narrow.tile();
        let has_few_rows =
            rows.iter().product::<Dim>().as_usize().is_some_and(|rows| rows < WIDEN_FROM_ROWS);
        if activations != DType::F32 || packing.encoding == Encoding::F32 || has_few_rows {
            return None;
        }
        let suits = |wide: &Kernel| {
            wide.tile().packing == packing.widened()
                && stages.iter().all(|stage| wide.tile().stages.contains(stage))
        };
        let tile = self.tiles(DType::F32, Encoding::F32, None).into_iter().find(suits)?;
        let target = &self.context.settings.target;
        let kernel = target.find(Routine::Widen { packing })?;
        let decodes_for_free = target.has_spare_pipes && narrow.tile().rows == tile.tile().rows;
        (!decodes_for_free).then_some(Widening { kernel, tile, from_rows: WIDEN_FROM_ROWS })
    }

    /// The most rows of a block, and the depth of a piece if a panel is to be cut.
    fn choose_blocking(
        &mut self,
        root: Value,
        x: &Operand,
        tile: &Tile,
        group: usize,
        size: Size,
    ) -> (usize, Option<usize>) {
        let segment = self.typical(&x.axes[x.axes.len() - 1].extent).max(1);
        let unit = group
            .max(tile.packing.interleave)
            .max(16)
            .next_multiple_of(group * tile.packing.interleave);
        // Heights beyond the first that holds every row would all be the same.
        let heights = [96, 384, 1536].into_iter().take_while_inclusive(|&rows| rows < size.rows);
        let blockings = itertools::iproduct!(heights, [None, Some(1024), Some(512), Some(256)]);
        let blockings = blockings
            .filter(|&(_, depth)| depth.is_none_or(|depth| depth < size.depth))
            .collect_vec();
        let names = blockings.iter().map(|&(rows, depth)| match depth {
            Some(depth) => format!("{rows}x{depth}"),
            None => format!("{rows}xall"),
        });
        let question = Question::new(Topic::GemmBlocking, self.features(size, tile), names);
        let (rows, depth) = blockings[self.context.ask(&self.graph[root], question)];
        (rows, depth.map(|depth| segment.div_ceil(segment.div_ceil(depth)).next_multiple_of(unit)))
    }

    /// Threads share out the panels if there are enough, and otherwise the rows.
    fn row_blocks(
        &self,
        outer: &[Dim],
        rows: &Dim,
        block_rows: usize,
        size: Size,
        tile: &Tile,
    ) -> Dim {
        let threads = self.context.settings.threads;
        let panels = self
            .typical(&outer.iter().product())
            .saturating_mul(size.columns.div_ceil(tile.packing.columns));
        let shares_evenly =
            size.columns.is_multiple_of(tile.packing.columns * threads) || panels >= 8 * threads;
        let has_few_rows = size.rows < 2 * tile.rows * threads && panels >= threads;
        let ways =
            if has_few_rows || (shares_evenly && size.columns >= size.rows) { 1 } else { threads };
        rows.div_ceil((block_rows * ways) as i64) * ways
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

pub(super) fn cost(
    tile: Tile,
    outer: &[Dim],
    [rows, depth, columns]: [&Dim; 3],
    per_result: i64,
) -> Cost {
    let weights = outer.iter().product::<Dim>() * depth * columns;
    let results = outer.iter().product::<Dim>() * rows * columns;
    // Two vectors of products a cycle, and about 16 bytes of weights.
    let per_product =
        (Cost::PER_CYCLE as usize * tile.activations.size() / 8 / tile.packing.lanes).max(1);
    let effort = &weights * rows * per_product
        + &weights * tile.packing.encoding.bits()
        + results * (per_result + 8);
    Cost { arithmetic: Some((weights * rows * 2, tile.activations)), effort }
}
