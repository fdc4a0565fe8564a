//! `graphc tune`.

mod collect;
mod eval;
mod plot;
mod shapes;

use std::io::Write;
use std::path::PathBuf;

use graphc_heuristics::{Regret, Timings};

use super::overwrite::keep_apart;
use super::{Outcome, files, table};

/// Learns a heuristic for this machine
#[derive(clap::Args)]
#[command(after_help = "\
Examples:
  graphc tune collect --output timings.csv --seconds 120
  graphc tune train timings.csv --output heuristic.json
  graphc tune eval other-timings.csv --heuristic heuristic.json --plot regret.svg
  graphc bench model.onnx --heuristic heuristic.json")]
pub(super) struct Args {
    #[command(subcommand)]
    action: Action,
}

#[derive(clap::Subcommand)]
enum Action {
    Collect(collect::Args),
    Train(TrainArgs),
    Eval(eval::Args),
}

pub(super) fn run(args: &Args, out: &mut dyn Write) -> Outcome {
    match &args.action {
        Action::Collect(args) => collect::run(args, out),
        Action::Train(args) => train(args, out),
        Action::Eval(args) => eval::run(args, out),
    }
}

/// Fits a decision tree for each question
#[derive(clap::Args)]
struct TrainArgs {
    /// What `graphc tune collect` wrote
    #[arg(value_name = "FILE.csv")]
    timings: PathBuf,

    /// Where to write the trees
    #[arg(long, short, value_name = "FILE.json")]
    output: PathBuf,
}

fn train(args: &TrainArgs, out: &mut dyn Write) -> Outcome {
    keep_apart(&args.output, [&args.timings])?;
    let (learned, reports) = graphc_heuristics::train(&Timings::load(&args.timings)?);
    files::replace(&args.output, |file| file.write_all(learned.to_json().as_bytes()))?;
    let rows = reports.iter().map(|(topic, report)| {
        let ([geomean, worst], [usual, _]) = (cells(report.held_out), cells(report.cost_model));
        let leaves = learned.trees[topic].leaves().to_string();
        [topic.to_string(), report.shapes.to_string(), leaves, geomean, worst, usual]
    });
    let titles = ["question", ">shapes", ">leaves", ">held-out regret", ">worst", ">cost model"];
    table::print(out, titles, rows)?;
    Ok(writeln!(out, "\nWrote {}, for {}.", args.output.display(), learned.machine)?)
}

fn cells(regret: Regret) -> [String; 2] {
    [regret.geomean, regret.worst].map(|ratio| format!("{ratio:.3}"))
}
