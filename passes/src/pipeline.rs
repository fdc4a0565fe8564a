//! The order of the graph passes.

use graphc_ir::{Graph, Op, Result};

use crate::Context;
use crate::winograd::compared_values;

/// A rewrite of a whole graph into one with the same meaning.
#[derive(Clone, Copy)]
pub struct Pass {
    /// What `--disable` and `--after` call it.
    pub name: &'static str,
    /// One line on what it does.
    pub summary: &'static str,
    /// Whether lowering depends on it, so that it can't be switched off.
    pub is_required: bool,
    /// The rewrite of one graph, without the bodies in it.
    pub run: fn(&Graph, &mut Context) -> Result<Graph>,
}

impl Pass {
    /// Rewrites the bodies in `graph`, and then `graph`.
    pub fn apply(&self, graph: &Graph, context: &mut Context) -> Result<Graph> {
        if graph.controls().next().is_none() {
            return (self.run)(graph, context);
        }
        let (compared, own) = (compared_values(graph, context), context.are_outputs_compared);
        let is_in_body = std::mem::replace(&mut context.is_in_body, true);
        let outer = graph.rebuild(|builder, value, replaced| {
            let Some(old) = graph.control(value) else {
                return builder.copy(graph, value, replaced);
            };
            context.are_outputs_compared =
                compared.contains(&value) || graph.is_discontinuous(value);
            let new = old.map_bodies(|body| self.apply(body, context).map(Into::into))?;
            let assumed: Vec<_> = old.outer_guards().collect();
            let added = Vec::from_iter(new.outer_guards().filter(|it| !assumed.contains(it)));
            // A body's hints need not be the sizes that it is given, so its rewrite may not suit those.
            if !self.is_required && !added.iter().all(|it| it.holds(graph.extents().symbols())) {
                return builder.copy(graph, value, replaced);
            }
            // What the rewrite assumes is better checked before the run than in it.
            for guard in added {
                builder.extents().assume(guard);
            }
            builder.add(Op::Control(Box::new(new)), &replaced.of(&graph[value].operands))
        })?;
        (context.are_outputs_compared, context.is_in_body) = (own, is_in_body);
        (self.run)(&outer, context)
    }

    const fn optional(
        name: &'static str,
        run: fn(&Graph, &mut Context) -> Result<Graph>,
        summary: &'static str,
    ) -> Self {
        Self { name, summary, is_required: false, run }
    }
}

const CSE: Pass = Pass::optional("cse", crate::cse::run, "computes equal nodes once");

/// The passes in the order in which they run. One may come more than once.
pub const PASSES: &[Pass] = &[
    Pass::optional("hoist", crate::loops::hoist, "computes before a loop what no trip changes"),
    Pass::optional("unroll", crate::loops::unroll, "writes out loops of few trips"),
    Pass::optional("fold", crate::fold::run, "evaluates small constants, and merges views"),
    CSE,
    Pass::optional(
        "row-quantization",
        crate::quantization::rows::run,
        "finds per-row quantisation",
    ),
    Pass::optional("recognise", crate::recognise::run, "finds norms, softmax, GELU and SiLU"),
    Pass::optional("simplify", crate::simplify::run, "applies exact scalar algebra"),
    Pass::optional("rotary", crate::rotary::run, "finds rotary embeddings"),
    Pass::optional("attention", crate::attention::run, "finds attention and its masks"),
    Pass::optional("causal", crate::attention::causal::run, "finds causality and windows in masks"),
    Pass::optional("sink-views", crate::sink_views::run, "moves views later, until they cancel"),
    Pass::optional(
        "fold-scales",
        crate::fold_scales::run,
        "gives a matmul or conv one scale and bias",
    ),
    Pass::optional(
        "quantize",
        crate::quantization::weights::run,
        "makes weight matmuls int8, if asked",
    ),
    Pass::optional(
        "scale-fusion",
        crate::quantization::scale_fusion::run,
        "computes on integers, and applies scales in the epilogue",
    ),
    Pass::optional(
        "quantize-activations",
        crate::quantization::activations::run,
        "gives quantised weights int8 activations, if asked",
    ),
    // Projections are merged only if their zero points and row scales are the very same nodes.
    CSE,
    Pass::optional("demand", crate::demand::run, "computes only the rows that are read"),
    Pass::optional(
        "merge-projections",
        crate::merge_projections::run,
        "makes one matmul of those that share an input",
    ),
    CSE,
    Pass::optional("dce", crate::dce::run, "drops what no output depends on"),
    Pass::optional(
        "split-taps",
        crate::split_taps::run,
        "fills the vectors of convs with few outputs",
    ),
    Pass::optional(
        "winograd",
        crate::winograd::run,
        "takes multiplications out of large 3×3 convs",
    ),
    Pass::optional(
        "im2col",
        crate::im2col::run,
        "makes matmuls of int8 convs, where that is faster",
    ),
    Pass::optional("pad-mm", crate::pad_mm::run, "pads matmuls to whole tiles and good strides"),
    Pass::optional("precision", crate::precision::run, "rounds the operands of GEMMs, on request"),
    Pass::optional("kv-cache", crate::kv_cache::run, "keeps a state's keys and values in pages"),
    Pass {
        is_required: true,
        ..Pass::optional("legalise", crate::legalise::run, "suits each op to the target's kernels")
    },
];

/// The parts of lowering that can be switched off like passes, with what they do.
pub const LOWERING_SWITCHES: [(&str, &str); 4] = [
    (
        EPILOGUE_FUSION,
        "applies elementwise ops to a GEMM's tiles while they are in registers or L1",
    ),
    (ELEMENTWISE_FUSION, "runs elementwise and row ops together, a block at a time"),
    (NARROW_WEIGHTS, "packs large models' weights as bf16 or f16 where that loses no bit"),
    (MEMORY_REUSE, "lets buffers that are never live together share memory"),
];
#[allow(missing_docs)]
pub const EPILOGUE_FUSION: &str = "epilogue-fusion";
#[allow(missing_docs)]
pub const ELEMENTWISE_FUSION: &str = "elementwise-fusion";
#[allow(missing_docs)]
pub const NARROW_WEIGHTS: &str = "narrow-weights";
#[allow(missing_docs)]
pub const MEMORY_REUSE: &str = "memory-reuse";

/// Runs those of `passes` that are switched on, and shows each one's result to `observe`.
pub fn optimise(
    mut graph: Graph,
    passes: &[Pass],
    context: &mut Context,
    mut observe: impl FnMut(&Pass, &Graph) -> Result<()>,
) -> Result<Graph> {
    for pass in passes {
        if pass.is_required || context.settings.runs(pass.name) {
            let _span = tracing::debug_span!("pass", pass.name).entered();
            graph = pass.apply(&graph, context).map_err(|error| error.within(pass.name))?;
            if cfg!(debug_assertions) {
                graph.verify().map_err(|error| error.within(pass.name))?;
            }
            observe(pass, &graph)?;
        }
    }
    Ok(graph)
}
