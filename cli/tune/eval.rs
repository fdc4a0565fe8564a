//! `graphc tune eval`.

use std::collections::BTreeSet;
use std::io::{self, Write};
use std::path::PathBuf;

use graphc_heuristics::{
    CostModel, Evaluation, Heuristic, Learned, NEAR_ENOUGH, Regret, Timings, evaluate,
};
use itertools::Itertools;
use serde_json::json;

use super::{cells, plot};
use crate::overwrite::keep_apart;
use crate::{Outcome, files, table};

/// Shows how much time a heuristic loses against the best choices
#[derive(clap::Args)]
pub(super) struct Args {
    /// What `graphc tune collect` wrote; to be fair, not what the heuristic was trained on
    #[arg(value_name = "FILE.csv")]
    timings: PathBuf,

    /// What `graphc tune train` wrote [default: judge the cost model]
    #[arg(long, value_name = "FILE.json")]
    heuristic: Option<PathBuf>,

    /// Print JSON
    #[arg(long)]
    json: bool,

    /// Also draw the regrets
    #[arg(long, value_name = "FILE.svg")]
    plot: Option<PathBuf>,
}

pub(super) fn run(args: &Args, out: &mut dyn Write) -> Outcome {
    let timings = Timings::load(&args.timings)?;
    let learned = args.heuristic.as_ref().map(|path| Learned::load_for(path, &timings.machine));
    let learned = learned.transpose()?.flatten();
    let heuristic = learned.as_ref().map_or(&CostModel as &dyn Heuristic, |learned| learned);
    let (name, evaluations) = (heuristic.name(), evaluate(&timings, heuristic));

    if let Some(path) = &args.plot {
        keep_apart(path, args.heuristic.iter().chain([&args.timings]))?;
        let panels = evaluations.iter().map(|(&topic, own)| (topic, contenders(name, own)));
        let drawing = plot::draw(&timings.machine, &panels.collect_vec());
        files::replace(path, |file| file.write_all(drawing.as_bytes()))?;
    }
    if args.json {
        let report =
            json!({ "heuristic": name, "machine": timings.machine, "questions": evaluations });
        return Ok(writeln!(out, "{report:#}")?);
    }
    writeln!(out, "The {name}, on {}.", timings.machine)?;
    writeln!(out, "Regret is time over the best choice's. Up to {NEAR_ENOUGH} counts as correct.")?;
    for (topic, evaluation) in &evaluations {
        let Evaluation { correct, wrong, unsure, worst_shape, .. } = evaluation;
        writeln!(out, "\n{topic}: {correct} correct, {wrong} wrong, {unsure} unsure\n")?;
        let rows = contenders(name, evaluation).into_iter().map(|(name, regret)| {
            let [geomean, worst] = cells(regret);
            [name, geomean, worst]
        });
        table::print(out, ["regret", ">geomean", ">worst"], rows)?;
        writeln!(out)?;
        print_confusion(out, evaluation)?;
        writeln!(out, "\nworst: {worst_shape}")?;
    }
    Ok(())
}

/// The heuristic first, and then what it is compared with.
fn contenders(name: &str, evaluation: &Evaluation) -> Vec<(String, Regret)> {
    let heuristics = [(name, evaluation.regret), (CostModel.name(), evaluation.cost_model)];
    let heuristics = heuristics.into_iter().dedup().map(|(name, regret)| (name.to_owned(), regret));
    let fixed =
        evaluation.fixed.iter().map(|(choice, &regret)| (format!("always {choice}"), regret));
    heuristics.chain(fixed.sorted_by(|a, b| a.1.geomean.total_cmp(&b.1.geomean))).collect()
}

fn print_confusion(
    out: &mut dyn Write,
    Evaluation { confusion, .. }: &Evaluation,
) -> io::Result<()> {
    let answers: BTreeSet<_> = confusion.values().flat_map(|row| row.keys()).collect();
    let width = |answer: &str| answer.len().max(5);
    let heading = answers.iter().map(|answer| format!("{answer:>0$}", width(answer))).join("  ");
    let rows = confusion.iter().map(|(best, row)| {
        let cell =
            |&answer| format!("{:>1$}", row.get::<String>(answer).unwrap_or(&0), width(answer));
        [best.clone(), answers.iter().map(cell).join("  ")]
    });
    table::print(out, ["fastest \\ chosen", &heading], rows)
}
