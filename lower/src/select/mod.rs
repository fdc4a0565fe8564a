//! Instruction selection: the kernels that compute each group, in terms of the graph's values.

mod combine;
mod epilogue;
mod instructions;
mod lookups;
mod weights;

use graphc_heuristics::tuning::gemm::{LEAST_RUN_TILES, keeps_weights};
use graphc_heuristics::{Question, Topic};
use graphc_ir::{DType, Dim, Function, Graph, Op, Result, Value, error};
use graphc_passes::kv_cache::uncast;
use graphc_passes::matching::Patch;
use graphc_passes::{Context, GemmSelector};
use graphc_plan::machine::{Groups, Kernel, Microkernel, Routine};
use graphc_plan::{AttentionKernels, Epilogue, Packed, Side, Widening};

pub(crate) use self::instructions::{Instruction, Load};
use crate::fuse::{Group, GroupKind, Standalone};

/// A group, with its kernels.
pub(crate) struct Task {
    pub members: Vec<Value>,
    pub domain: Vec<Dim>,
    pub kernels: Kernels,
    /// The program, which computes the members that those kernels don't.
    pub instructions: Vec<Instruction>,
}

pub(crate) enum Kernels {
    /// Only the program. If `whole`, its blocks hold whole rows.
    Rows {
        whole: bool,
    },
    Gemm(Box<GemmKernels>),
    Attention(Box<AttentionKernels>),
    Standalone(Standalone),
}

pub(crate) struct GemmKernels {
    pub root: Value,
    pub microkernel: Kernel,
    pub widening: Option<Widening>,
    pub weights: WeightPacking,
    pub epilogue: Epilogue<Value>,
    /// The last node of the epilogue, which the microkernel stores.
    pub stored: Value,
    pub patch: Option<Patch>,
    /// A destination may cut M into runs of this many rows, but no shorter.
    pub shortest_run: usize,
}

/// How the right operand of a GEMM comes to be packed.
pub(crate) enum WeightPacking {
    Once(Packed),
    InEveryRun(Groups),
}

pub(crate) fn select(
    graph: &Graph,
    groups: Vec<Group>,
    formats: &GemmSelector,
    context: &mut Context,
) -> Result<Vec<Task>> {
    let task = |Group { kind, members, domain, .. }| {
        let mut program = members.clone();
        let kernels = match kind {
            GroupKind::Rows { whole } => Kernels::Rows { whole },
            GroupKind::Gemm(root) => gemm(graph, root, None, &mut program, formats, context)?,
            GroupKind::Patch(patch) => {
                gemm(graph, patch.conv, Some(patch), &mut program, formats, context)?
            }
            GroupKind::Attention => {
                let node = program.pop().expect("it comes after its mask");
                Kernels::Attention(attention(graph, node, formats, context)?)
            }
            GroupKind::Standalone(kind) => {
                program.clear();
                Kernels::Standalone(kind)
            }
        };
        let instructions = instructions::select(graph, &program, context)?;
        Ok(Task { members, domain, kernels, instructions })
    };
    groups.into_iter().map(task).collect()
}

/// The kernels of a matmul or conv. What they compute is taken out of `program`.
fn gemm(
    graph: &Graph,
    root: Value,
    patch: Option<Patch>,
    program: &mut Vec<Value>,
    formats: &GemmSelector,
    context: &mut Context,
) -> Result<Kernels> {
    let node = &graph[root];
    let format = formats.select(root)?;
    let format = format.ok_or_else(|| error!(Internal, "no microkernel takes {}", node.ty))?;
    let [m, k, n] = gemm_extents(graph, root);
    let hints = [&m, &k, &n].map(|dim| graph.extents().size_hint(dim));
    let names =
        format.microkernels.iter().map(|it| format!("{}x{}", it.gemm().mr, it.gemm().packing.nr));
    let features = gemm_features(hints, format.microkernel(), context);
    let chosen = context.ask(&node.label, Question::new(Topic::GemmTile, features, names));
    let microkernel = format.microkernels[chosen];
    let Microkernel { mr, packing, .. } = microkernel.gemm();

    let groups = formats.groups(root)?;
    let weights = match graph[node.operands[1]].is_constant {
        true => WeightPacking::Once(weights::packed(graph, root, groups, packing, context)?),
        false => WeightPacking::InEveryRun(groups),
    };
    let (epilogue, stored) = epilogue::select(graph, root, program, &microkernel.gemm(), context);
    // A tile spans no two runs of a conv's pixels, and each tile reads all the weights.
    let weight_bytes = hints[1].saturating_mul(hints[2]) / 8 * packing.encoding.bits();
    let shortest_run = if !matches!(node.op, Op::Conv { .. }) || patch.is_some() {
        0
    } else if keeps_weights(weight_bytes, context.settings.target.caches) {
        LEAST_RUN_TILES * mr
    } else {
        usize::MAX
    };
    let widening = formats.widening(microkernel, &m);
    Ok(Kernels::Gemm(Box::new(GemmKernels {
        root,
        microkernel,
        widening,
        weights,
        epilogue,
        stored,
        patch,
        shortest_run,
    })))
}

/// M over the whole batch, and the K and N of one matrix or one group of a conv.
pub(crate) fn gemm_extents(graph: &Graph, root: Value) -> [Dim; 3] {
    let (node, w) = (&graph[root], graph.shape(graph[root].operands[1]));
    let m = node.ty.shape[..node.ty.rank() - 1].iter().product();
    match node.op {
        Op::Conv { groups, .. } => [m, w[1..].iter().product(), w[0].div_floor(groups as i64)],
        _ => [m, w[w.len() - 2].clone(), w[w.len() - 1].clone()],
    }
}

/// The features of the questions on a GEMM's microkernel and its blocks.
pub(crate) fn gemm_features(
    [m, k, n]: [usize; 3],
    Microkernel { activations, packing, .. }: Microkernel,
    context: &Context,
) -> [(&'static str, i64); 9] {
    let features = [
        ("m", m),
        ("k", k),
        ("n", n),
        ("activation_bits", 8 * activations.size()),
        ("weight_bits", packing.encoding.bits()),
        ("lanes", packing.lanes),
        ("panel", packing.nr),
        ("l2", context.settings.target.caches.l2),
        // Neither choice changes the order of a sum.
        ("threads", context.settings.threads),
    ];
    features.map(|(name, value)| (name, i64::try_from(value).unwrap_or(i64::MAX)))
}

fn attention(
    graph: &Graph,
    node: Value,
    formats: &GemmSelector,
    context: &Context,
) -> Result<Box<AttentionKernels>> {
    let [_, heads, queries, _] = graph.shape(node) else { unreachable!("it has four axes") };
    let keys = &graph[uncast(graph, graph[node].operands[1])];
    let cached = (keys.op == Op::Append).then(|| {
        [Side::Keys, Side::Values]
            .map(|side| formats.for_cache(side, graph[keys.operands[1]].ty.dtype))
    });
    let plain = formats.for_attention(&keys.ty.shape[3]);
    let microkernel = cached.map_or(plain, |[(kernel, _), _]| kernel);
    let rows = heads.div_exact(&keys.ty.shape[1]).expect("the key heads divide them") * queries;
    let (kernel, gemm) = (|routine| context.settings.target.kernel(routine), microkernel.gemm());
    let cast = Routine::Map { function: Function::Cast, subject: DType::F32, result: DType::BF16 };
    Ok(Box::new(AttentionKernels {
        microkernel,
        pack: kernel(Routine::Pack { packing: plain.gemm().packing, from: DType::F32 })?,
        pages: cached.map(|sides| sides.map(|(_, format)| format)),
        widening: formats.widening(microkernel, &rows).filter(|_| *queries != 1),
        narrow: match gemm.activations {
            DType::BF16 => Some((kernel(cast)?, kernel(Routine::Copy { size: 4 })?)),
            _ => None,
        },
        softmax: kernel(Routine::AttentionWeights)?,
        live_keys: kernel(Routine::LiveKeys)?,
    }))
}
