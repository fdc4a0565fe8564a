//! How the second operand of a product is packed: once if it is constant, and else in every run.

use graphc_ir::{DType, Dim, Function, Graph, Op, Origin, Recipe, Result, Type, Value};
use graphc_passes::Settings;
use graphc_passes::matching::byte_tile;
use graphc_plan::machine::{Encoding, Packing, Routine};
use graphc_plan::{Axis, Call, Cost, Matrices, Packed, Place, Rows, View, Weight, Work};

use crate::placement::seen_as;
use crate::step::Draft;
use crate::{Lowering, NARROW_WEIGHTS};

/// Whether a graph's weights come from memory in every run, so that narrowing them pays.
pub(crate) fn outgrow_cache(graph: &Graph, settings: &Settings) -> bool {
    let products = graph.values().filter(|&x| matches!(graph[x].op, Op::MatMul | Op::Conv { .. }));
    let weights = products.map(|x| &graph[graph[x].operands[1]]).filter(|w| w.is_constant);
    let bytes = weights
        .filter_map(|w| w.ty.elements().as_usize())
        .fold(0_usize, |sum, n| sum.saturating_add(4 * n));
    settings.runs(NARROW_WEIGHTS) && bytes > settings.target.caches.l3 / 2
}

/// The second operand of a product, as `[batch.., depth, columns]`.
pub(crate) enum Factor {
    /// The inputs of the pack kernel, and the rows that share a scale.
    Constant {
        sources: Vec<Matrices>,
        group: usize,
    },
    Computed(View),
}

/// Panels in memory.
pub(crate) struct Panels {
    /// Bytes, as `[batch.., columns, bytes of a column]`.
    pub bytes: View,
    /// For integers, `[batch.., 1, columns]`.
    pub column_sums: Option<View>,
    pub group: usize,
}

impl Factor {
    pub fn axes(&self) -> &[Axis] {
        match self {
            Self::Constant { sources, .. } => &sources[0].axes,
            Self::Computed(view) => &view.axes,
        }
    }
}

fn is_panel(view: &View, packing: &Packing) -> bool {
    view.dtype == DType::F32
        && matches!(&view.axes[..], [.., depth, columns] if depth.is_panel_of(columns, packing))
}

/// A constant seen through `arrange`. Views on it become strides, and so are never carried out;
/// nor are the casts, from one type to another, that the pack kernel `converts` by itself.
fn matrices(
    graph: &Graph,
    value: Value,
    converts: impl Fn(DType, DType) -> bool,
    arrange: impl Fn(&View) -> Option<View>,
) -> Matrices {
    let is_transparent = |x: Value| match graph[x].op {
        Op::Map(Function::Cast, to) => converts(graph[graph[x].operands[0]].ty.dtype, to),
        ref op => op.is_view(),
    };
    let chain = graph.ancestors([value], |x| !is_transparent(x));
    let from = |base: usize| {
        let dense = View::dense(0, graph[chain[base]].ty.dtype, graph.shape(chain[base]));
        let mut views = chain[base + 1..].iter().filter(|&&x| graph[x].op.is_view());
        let view = views.try_fold(dense, |view, &x| seen_as(graph, x, &view))?;
        let View { offset, axes, .. } = arrange(&view)?;
        Some(Matrices { recipe: Recipe::of(graph, chain[base]), offset, axes })
    };
    from(0).or_else(|| from(chain.len() - 1)).expect("dense views take any shape")
}

/// The 16-bit encoding that holds every element of a recipe's result, if one is known to.
fn narrow_encoding(recipe: &Recipe) -> Result<Option<Encoding>> {
    let encoding_of = |dtype: DType| match dtype {
        DType::BF16 => Some(Encoding::BF16),
        DType::F16 => Some(Encoding::F16),
        _ => None,
    };
    if recipe.ty().dtype != DType::F32 {
        return Ok(encoding_of(recipe.ty().dtype));
    }
    let mut common = None;
    for op in recipe.ops() {
        match op {
            // A zero, as padding is, suits either type.
            Op::Constant(zero) if zero.shape().is_empty() && zero.load()?.bytes() == [0; 4] => {}
            Op::Constant(constant) => {
                let own = constant.narrowest()?;
                if *common.get_or_insert(own) != own || own == DType::F32 {
                    return Ok(None);
                }
            }
            Op::Concat { .. } | Op::Pad(_) | Op::Map(Function::Cast, DType::F32) => {}
            _ if op.is_view() => {}
            _ => return Ok(None),
        }
    }
    Ok(common.and_then(encoding_of))
}

impl Lowering<'_, '_> {
    /// The second operand of `product`, and the encoding to pack it in.
    pub(crate) fn factor(&mut self, product: Value) -> Result<(Factor, Encoding)> {
        let (graph, node) = (self.graph, &self.graph[product]);
        let (activations, w) = (graph[node.operands[0]].ty.dtype, node.operands[1]);
        let arrange = |view: &View| match node.op {
            Op::Conv { groups, .. } => {
                let shape = view.shape();
                let flat =
                    [groups.into(), shape[0].div_floor(groups as i64), shape[1..].iter().product()];
                Some(view.reshaped(&flat)?.transposed(&[0, 2, 1]))
            }
            _ => Some(view.clone()),
        };
        let usual = match activations {
            DType::F32 => Encoding::F32,
            DType::BF16 => Encoding::BF16,
            DType::U8 => byte_tile(graph, w, &self.context.settings.target)?.packing.encoding,
            _ if graph[w].ty.dtype == DType::I16 => Encoding::I16,
            _ => Encoding::I8,
        };
        if !graph[w].is_constant {
            let view = self.view_that(w, |view| arrange(view).is_some())?;
            return Ok((Factor::Computed(arrange(&view).expect("it was checked")), usual));
        }
        if let Some(scaled) = self.scaled_factor(product) {
            return Ok(scaled);
        }
        let converts = |from: DType, to| match to {
            DType::F32 => from.is_half(),
            DType::BF16 => usual == Encoding::BF16 && matches!(from, DType::F16 | DType::F32),
            _ => false,
        };
        let source = matrices(graph, w, converts, arrange);
        let narrow = if usual == Encoding::F32 && self.narrows_weights {
            narrow_encoding(&source.recipe)?
        } else {
            None
        };
        let segment =
            &graph.shape(w)[graph[w].ty.rank() - if node.op == Op::MatMul { 2 } else { 1 }];
        let has_whole_steps = |&encoding: &Encoding| {
            let mut tiles = self.tiles(DType::F32, encoding, None).into_iter();
            tiles.all(|tile| segment.div_exact(&tile.tile().packing.interleave.into()).is_some())
        };
        let encoding = narrow.filter(has_whole_steps).unwrap_or(usual);
        Ok((Factor::Constant { sources: vec![source], group: 1 }, encoding))
    }

    /// Constant weights that can stay quantised: `reshape(dequantize(q [G, g, N]))`, with scales
    /// that don't vary within a group.
    fn scaled_factor(&self, product: Value) -> Option<(Factor, Encoding)> {
        let (graph, node) = (self.graph, &self.graph[product]);
        let w = node.operands[1];
        let whole = if let Op::Reshape(_) = graph[w].op { graph[w].operands[0] } else { w };
        let (Op::MatMul, Op::Map(Function::Dequantize, _), [depth, columns]) =
            (&node.op, &graph[whole].op, graph.shape(w))
        else {
            return None;
        };
        let &[q, scale, zero] = &graph[whole].operands[..] else { return None };
        let (groups, group) = match graph.shape(whole) {
            [groups, group, last] if last == columns => (groups.clone(), group.as_usize()?),
            [_, last] if last == columns => (Dim::ONE, depth.as_usize()?),
            _ => return None,
        };
        let is_per_group =
            |x: Value| graph.shape(x).iter().rev().nth(1).is_none_or(|extent| *extent == 1);
        if graph[node.operands[0]].ty.dtype != DType::F32
            || graph[q].ty != Type::new(graph[q].ty.dtype, graph.shape(whole))
            || graph[q].ty.dtype.size() != 1
            || !is_per_group(scale)
            || !is_per_group(zero)
        {
            return None;
        }

        let per_group = [groups, Dim::ONE, columns.clone()];
        let as_typed = |_, _| false;
        let side = |x| {
            matrices(graph, x, as_typed, |view| {
                view.broadcast(&per_group).reshaped(&[per_group[0].clone(), columns.clone()])
            })
        };
        let q = matrices(graph, q, as_typed, |view| view.reshaped(graph.shape(w)));
        let is_nibbles = |op: &Op| match op {
            Op::Constant(constant) => matches!(constant.origin(), Origin::Nibbles(_)),
            _ => op.is_view() || matches!(op, Op::Concat { .. }),
        };
        let encoding =
            if q.recipe.ops().all(is_nibbles) { Encoding::Scaled4 } else { Encoding::Scaled8 };
        let mut tiles = self
            .context
            .settings
            .target
            .tiles()
            .filter(|(_, tile)| tile.packing.encoding == encoding);
        // Smaller groups would take more room with their scales than plain floats do.
        (group >= 4 && tiles.all(|(_, tile)| group % tile.packing.interleave == 0)).then(|| {
            (Factor::Constant { sources: vec![q, side(scale), side(zero)], group }, encoding)
        })
    }

    pub(crate) fn pack(
        &mut self,
        owner: Value,
        factor: Factor,
        packing: Packing,
    ) -> Result<Panels> {
        let extents: Vec<_> = factor.axes().iter().map(|axis| axis.extent.clone()).collect();
        let [batch @ .., depth, columns] = &extents[..] else {
            unreachable!("matrices have two axes")
        };
        let padded = columns.div_ceil(packing.lanes as i64) * packing.lanes;
        let panel_shape = |column_bytes: Dim| [batch, &[padded.clone(), column_bytes]].concat();
        let sums_shape = [batch, &[Dim::ONE, columns.clone()]].concat();
        match factor {
            Factor::Constant { sources, group } => {
                let kernel =
                    self.kernel(Routine::Pack { packing, from: sources[0].recipe.ty().dtype })?;
                let packed = Packed { kernel, packing, sources, group };
                let (shape, sums) =
                    (panel_shape(packed.column_bytes().into()), packed.sums_offset());
                let buffer = self.weight(Weight::Packed(packed));
                let column_sums = sums.map(|at| View {
                    offset: (at / 4).into(),
                    ..View::dense(buffer, DType::I32, &sums_shape)
                });
                Ok(Panels { bytes: View::dense(buffer, DType::U8, &shape), column_sums, group })
            }
            Factor::Computed(view) if is_panel(&view, &packing) => {
                let in_bytes = |axis: &Axis| Axis::new(&axis.extent, &axis.stride * 4);
                let mut axes: Vec<_> = view.axes[..batch.len()].iter().map(in_bytes).collect();
                axes.extend([Axis::new(columns, depth * 4), Axis::new(depth * 4, 1)]);
                let bytes = View { dtype: DType::U8, offset: &view.offset * 4, axes, ..view };
                Ok(Panels { bytes, column_sums: None, group: 1 })
            }
            Factor::Computed(view) => {
                let bytes =
                    self.allocate(DType::U8, &panel_shape(depth * (packing.encoding.bits() / 8)));
                let column_sums =
                    packing.encoding.is_integer().then(|| self.allocate(DType::I32, &sums_shape));
                let panels = Panels { bytes, column_sums, group: 1 };
                self.pack_in_every_run(owner, &view, packing, &panels)?;
                Ok(panels)
            }
        }
    }

    fn pack_in_every_run(
        &mut self,
        owner: Value,
        b: &View,
        packing: Packing,
        panels: &Panels,
    ) -> Result<()> {
        let (extents, rank) = (b.shape(), b.axes.len());
        // A block starts at its first column's bytes, and reaches over those of each column.
        let mut target = panels.bytes.clone();
        let reach = target.axes.split_off(rank - 1);
        target.axes[rank - 2].extent = extents[rank - 1].clone();
        target.axes.insert(rank - 2, Axis::new(&extents[rank - 2], 0));

        let mut draft = Draft::default();
        let (source, target) = (draft.read(b), draft.write(&target));
        draft.operands[target].reach = reach;
        let sums = panels.column_sums.as_ref().map(|sums| draft.write(&sums.broadcast(&extents)));
        let call = Call::new(
            self.kernel(Routine::Pack { packing, from: b.dtype })?,
            vec![Some(Place::Operand(source)), None, None],
            vec![Some(Place::Operand(target)), sums.map(Place::Operand)],
        );
        let cost = Cost { arithmetic: None, effort: extents.iter().product::<Dim>() * 32 };
        let program = Call { parameters: vec![1], ..call }.into();
        self.push(
            owner,
            &[],
            draft,
            Work::Rows(Rows { extents, block: [None, Some(packing.columns)], program }),
            cost,
        );
        Ok(())
    }

    /// A depthwise conv's weights `[C, kernel.., 1]` as a dense `[taps, C]`.
    pub(crate) fn taps_by_channels(&mut self, w: Value) -> Result<View> {
        let Type { dtype, ref shape } = self.graph[w].ty;
        let flat = [shape[0].clone(), shape[1..].iter().product()];
        let turned = [flat[1].clone(), flat[0].clone()];
        if self.graph[w].is_constant {
            let recipe = Recipe::of(self.graph, w)
                .then(Op::Reshape(flat.to_vec()), &flat)
                .then(Op::Transpose(vec![1, 0]), &turned);
            return Ok(View::dense(self.weight(Weight::Plain(recipe)), dtype, &turned));
        }
        let source = self.view_that(w, View::is_dense)?;
        let source = source.with_axes(View::dense(source.buffer, dtype, &flat).axes);
        let table = self.allocate(dtype, &turned);
        self.copy(w, &source.transposed(&[1, 0]), &table)?;
        Ok(table)
    }
}
