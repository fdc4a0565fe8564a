//! `graphc info`.

use std::io::Write;

use graphc::internal::settings_for;
use graphc::{Isa, Options, Topic};
use graphc_passes::{LOWERING_SWITCHES, PASSES};
use graphc_plan::machine::Caches;
use itertools::Itertools;
use strum::VariantArray;

use super::flags::isa_parser;
use super::{Outcome, table};

/// Lists this CPU's features, the kernels and the passes
#[derive(clap::Args)]
#[command(after_help = "\
Examples:
  graphc info
  graphc info --kernels --isa avx2")]
pub(super) struct Args {
    /// Print only the name of each kernel that is in use
    #[arg(long)]
    kernels: bool,

    /// Use no kernel beyond this instruction set [default: GRAPHC_ISA, or the best]
    #[arg(long, value_parser = isa_parser())]
    isa: Option<Isa>,
}

pub(super) fn run(args: &Args, out: &mut dyn Write) -> Outcome {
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
