//! Steps for attention.

use graphc_ir::{DType, Dim, Function, Result, Value, error};
use graphc_passes::Precision;
use graphc_plan::machine::{Encoding, Kernel, Routine, Stage, Tile};
use graphc_plan::{Attention, Axis, Work};

use crate::Lowering;
use crate::placement::has_adjacent_columns;
use crate::program::{Ends, effort_per_element};
use crate::step::Draft;
use crate::tiling::cost;

impl Lowering<'_, '_> {
    pub(crate) fn attention(
        &mut self,
        value: Value,
        attributes: graphc_ir::Attention,
    ) -> Result<()> {
        let (graph, node) = (self.graph, &self.graph[value]);
        let ([batch, heads, queries, depth], [_, groups, keys, width]) =
            (graph.shape(node.operands[0]), graph.shape(node.operands[2]))
        else {
            unreachable!("attention has four axes")
        };
        let mut draft = Draft::default();
        draft.read(&self.view_that(node.operands[0], has_adjacent_columns)?);
        draft.read(&self.view(node.operands[1])?);
        draft.read(&self.view(node.operands[2])?);
        let result = self.destination(value, has_adjacent_columns);
        draft.write_result(value, result, &node.ty.shape);

        let scores = [batch, heads, queries, keys].map(Dim::clone);
        let mask = node.operands.get(3).copied();
        let is_computed_here = |x: &Value| self.fusion.masks.contains(x);
        let mut nodes = graph.ancestors(mask, |x| !is_computed_here(&x));
        nodes.retain(is_computed_here);
        let instructions = self.select(&nodes, &scores, &mut draft)?;
        self.bind_all(&mut draft, &instructions, &nodes, &scores, |_| true)?;
        if let Some(stored) = mask.filter(|_| nodes.is_empty()) {
            self.bind(&mut draft, stored, &scores)?;
        }
        for (index, operand) in draft.operands.iter_mut().enumerate() {
            let Axis { extent, stride } = operand.axes[1].clone();
            let each = extent.div_exact(groups).expect("the key heads divide the query heads");
            operand
                .axes
                .splice(1..2, [Axis::new(groups, &stride * &each), Axis::new(each, stride)]);
            // With one query, the heads that share their keys make the rows of a tile.
            if *queries == 1 && !matches!(index, 1 | 2) {
                operand.axes.swap(2, 3);
            }
        }
        let (program, mask) =
            self.assemble(instructions, &draft, &scores, Ends { given: None, wanted: mask })?;

        let tile = self.attention_tile(depth)?;
        let is_narrow = tile.tile().activations == DType::BF16;
        let cast =
            Routine::Map { function: Function::Cast, subject: DType::F32, result: DType::BF16 };
        // Taller blocks reuse keys and values that don't fit L2; shorter ones keep scores in L1.
        let fits_l2 = 4 * self.typical(&(keys * (depth + width)))
            <= self.context.settings.target.caches.l2 * 3 / 4;
        let attention = Attention {
            attributes,
            block_rows: tile.tile().rows * if fits_l2 { 2 } else { 8 },
            tile,
            pack: self.kernel(Routine::Pack { packing: tile.tile().packing, from: DType::F32 })?,
            narrow: if is_narrow {
                Some((self.kernel(cast)?, self.kernel(Routine::Copy { size: 4 })?))
            } else {
                None
            },
            weights: self.kernel(Routine::AttentionWeights)?,
            live_keys: self.kernel(Routine::LiveKeys)?,
            mask,
            program,
        };
        let per_score = 64 + effort_per_element(&attention.program);
        let cost = cost(tile.tile(), &scores[..2], [queries, &(depth + width), keys], per_score);
        nodes.push(value);
        self.push(value, &nodes, draft, Work::Attention(Box::new(attention)), cost);
        Ok(())
    }

    fn attention_tile(&self, depth: &Dim) -> Result<Kernel> {
        let settings = self.context.settings;
        let suits =
            |tile: Tile| depth.as_usize().is_some_and(|depth| depth % tile.packing.interleave == 0);
        let narrows =
            settings.precision == Precision::Bf16 && settings.target.bf16_tile().is_some_and(suits);
        let (dtype, encoding) =
            if narrows { (DType::BF16, Encoding::BF16) } else { (DType::F32, Encoding::F32) };
        (self.tiles(dtype, encoding, Some(Stage::RowScale)).first().copied())
            .ok_or_else(|| error!(Internal, "no tile suits attention"))
    }
}
