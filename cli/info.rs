//! `graphc info`.

use std::cmp::Reverse;
use std::io::Write;
use std::path::PathBuf;

use graphc::internal::{ir_model, settings_for};
use graphc::{Isa, Options, Topic};
use graphc_frontend::{Port, Presence};
use graphc_ir::{Constant, Dim, List, Name, Origin};
use graphc_passes::{LOWERING_SWITCHES, PASSES};
use graphc_plan::machine::Caches;
use itertools::Itertools;
use strum::VariantArray;

use super::flags::{LimitArgs, PartArgs, isa_parser};
use super::{Outcome, log, table};

/// Describes a model, or lists this CPU's features, the kernels and the passes
#[derive(clap::Args)]
#[command(after_help = "\
Examples:
  graphc info
  graphc info model.onnx
  graphc info --kernels --isa avx2")]
pub(super) struct Args {
    /// An .onnx or .gir file or a checkpoint, whose ports, dimensions, ops and weights are listed
    #[arg(value_name = "MODEL", conflicts_with_all = ["kernels", "isa"])]
    model: Option<PathBuf>,

    #[command(flatten)]
    part: PartArgs,

    /// Print only the name of each kernel that is in use
    #[arg(long)]
    kernels: bool,

    /// Use no kernel beyond this instruction set [default: GRAPHC_ISA, or the best]
    #[arg(long, value_parser = isa_parser())]
    isa: Option<Isa>,

    #[command(flatten)]
    limits: LimitArgs,
}

pub(super) fn run(args: &Args, out: &mut dyn Write) -> Outcome {
    let Some(path) = &args.model else { return describe_host(args, out) };
    let model = log::busy("loading", || args.part.load(path, args.limits.limits()))?;
    describe_model(ir_model(&model).0, out)
}

fn describe_model(model: &graphc_frontend::Model, out: &mut dyn Write) -> Outcome {
    let port = |kind: &str, Port { name, dtype, shape, presence }: &Port| {
        let dtype = dtype.map_or("?".to_owned(), |dtype| dtype.to_string());
        let shape = shape.as_ref().map_or("[..]".to_owned(), |shape| List(shape).to_string());
        let note = if *presence == Presence::Required { "" } else { " (optional)" };
        [kind.to_owned(), Name(name).to_string(), format!("{dtype}{shape}{note}")]
    };
    let inputs = model.inputs.iter().filter(|port| port.presence != Presence::Defaulted);
    let outputs = model.outputs.iter().map(|it| port("output", it));
    let ports = inputs.clone().map(|it| port("input", it)).chain(outputs);
    table::print(out, ["port", "name", "type"], ports)?;

    let dims = inputs.flat_map(|port| port.shape.iter().flatten());
    let symbols = dims.flat_map(Dim::symbols).unique().map(|it| match model.size_hints.get(&it) {
        Some(hint) => format!("{} (size hint {hint})", Name(&it)),
        None => Name(&it).to_string(),
    });
    let symbols = symbols.collect_vec();
    let listed = if symbols.is_empty() { "none" } else { &symbols.join(", ") };
    writeln!(out, "\nsymbolic dimensions: {listed}\n")?;

    let ops = model.source.ops().into_iter().counts().into_iter();
    let ops = ops.sorted_by_key(|(op, count)| (Reverse(*count), op.clone()));
    table::print(out, ["op", ">nodes"], ops.map(|(op, count)| [op, count.to_string()]))?;

    let weights = model.source.weights().into_iter().map(stored).into_group_map();
    let row = |name: &str, sizes: Vec<&[u128; 2]>| {
        let [elements, bytes] = [0, 1].map(|at| sizes.iter().map(|size| size[at]).sum::<u128>());
        let megabytes = format!("{:.2}", bytes as f64 / 1e6);
        [name.to_owned(), sizes.len().to_string(), elements.to_string(), megabytes]
    };
    let rows = weights.iter().sorted().map(|(dtype, sizes)| row(dtype, sizes.iter().collect()));
    let total = row("all", weights.values().flatten().collect());
    writeln!(out)?;
    Ok(table::print(out, ["weights", ">tensors", ">elements", ">MB"], rows.chain([total]))?)
}

/// The type that a weight is stored in, with the number of its elements and of its bytes.
fn stored(weight: &Constant) -> (String, [u128; 2]) {
    let (dtype, bytes) = match weight.origin() {
        Origin::Nibbles(pairs) => (weight.dtype().to_string().replace('8', "4"), pairs.bytes()),
        Origin::Memory(_) | Origin::File { .. } | Origin::Random { .. } => {
            (weight.dtype().to_string(), weight.bytes())
        }
    };
    (dtype, [weight.shape().iter().product(), bytes].map(|count| count as u128))
}

fn describe_host(args: &Args, out: &mut dyn Write) -> Outcome {
    let target = settings_for(&args.isa.into_iter().fold(Options::new(), Options::isa))?.target;
    if args.kernels {
        return Ok(target.kernels().try_for_each(|kernel| writeln!(out, "{kernel}"))?);
    }

    let Caches { l1, l2, l3 } = target.caches;
    let facts = [
        ("graphc", env!("CARGO_PKG_VERSION").to_owned()),
        ("kernels", format!("{} on {}", target.isa, std::env::consts::ARCH)),
        ("threads", graphc_runtime::available_threads().to_string()),
        ("caches", [l1, l2, l3].map(|bytes| format!("{} KiB", bytes >> 10)).join(", ")),
        ("questions", Topic::VARIANTS.iter().join(", ")),
    ];
    table::print(out, [""; 2], facts.map(|(name, fact)| [name.to_owned(), fact]))?;

    let on_host = graphc_kernels::host_isas();
    let offered = graphc_kernels::table().counts_by(|kernel| kernel.isa);
    let in_use = target.kernels().counts_by(|kernel| kernel.isa);
    let isas = Isa::VARIANTS.iter().map(|isa| {
        let [offered, in_use] = [&offered, &in_use].map(|all| all.get(isa).unwrap_or(&0));
        let has = if on_host.contains(isa) { "yes" } else { "no" };
        [isa.to_string(), has.to_owned(), offered.to_string(), in_use.to_string()]
    });
    writeln!(out)?;
    table::print(out, ["instruction set", "on this CPU", ">kernels", ">in use"], isas)?;

    let rewrites = PASSES.iter().unique_by(|pass| pass.name).map(|pass| {
        let always = if pass.is_required { " (always on)" } else { "" };
        [pass.name.to_owned(), format!("{}{always}", pass.summary)]
    });
    let switches = LOWERING_SWITCHES.map(|(name, summary)| [name.to_owned(), summary.to_owned()]);
    writeln!(out)?;
    Ok(table::print(out, ["pass", "what it does"], rewrites.chain(switches))?)
}
