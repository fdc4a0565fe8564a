//! The choices that decide how fast a product runs: its tile, and how it is cut into blocks.

use graphc_heuristics::{Question, Topic};
use graphc_ir::{DType, Dim, Result, Value, error};
use graphc_plan::machine::{Encoding, Kernel, Routine, Stage, Tile};
use graphc_plan::{Cost, Operand, Widening};
use itertools::Itertools;

use crate::Lowering;

/// The rows of a block from which widening a panel once beats widening it in every tile.
const WIDEN_FROM_ROWS: usize = 24;

/// The typical sizes of one of a step's matrix products.
#[derive(Clone, Copy)]
pub(crate) struct Size {
    pub rows: usize,
    pub depth: usize,
    pub columns: usize,
}

impl Lowering<'_, '_> {
    /// The tiles of the best instruction set that has any for these operands.
    pub(crate) fn tiles(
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

    pub(crate) fn choose_tile(
        &mut self,
        root: Value,
        encoding: Encoding,
        size: Size,
    ) -> Result<Kernel> {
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

    pub(crate) fn widening(&self, narrow: Kernel, rows: &[Dim]) -> Option<Widening> {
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
    pub(crate) fn choose_blocking(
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
    pub(crate) fn row_blocks(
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

/// The cost of `outer` matrix products, with an effort of `per_result` on each of their sums.
pub(crate) fn cost(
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
