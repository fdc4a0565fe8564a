//! `graphc opt`.

mod dot;
mod folder;
mod in_place;

use std::io::Write;
use std::path::PathBuf;

use clap::builder::PossibleValuesParser;
use graphc::internal::{Compiled, Watcher, settings};
use graphc::{Model, TensorView};
use graphc_codegen::{Listing, listing};
use graphc_driver::{Level, compile};
use graphc_ir::{Graph, Result, Sizes, text};
use graphc_passes::{PASSES, Settings};
use itertools::Itertools;

use self::dot::Dot;
use self::folder::DumpFolder;
use self::in_place::SourceBytes;
use super::job::JobArgs;
use super::{Failure, Outcome, log};

/// What `--after` calls the graph that no pass has touched.
const IMPORT: &str = "import";

/// Prints the optimised IR, or a later stage
#[derive(clap::Args)]
#[command(after_help = "\
Examples:
  graphc opt model.onnx --dim batch=1 --after attention
  graphc opt model.onnx --dim batch=1 --dump stages
  graphc opt model.gir --emit asm
  graphc opt model.gir --emit dot | dot -Tsvg > model.svg")]
pub(super) struct Args {
    /// What to print
    #[arg(long, value_enum, default_value_t = Form::Ir)]
    emit: Form,

    /// Print the graph as this pass first leaves it (with --emit ir or dot)
    #[arg(long, value_name = "PASS", value_parser = pass_names())]
    after: Option<String>,

    /// Write every stage, and the weights that they refer to, into this new or empty folder
    #[arg(long, value_name = "FOLDER", conflicts_with_all = ["emit", "after"])]
    dump: Option<PathBuf>,

    #[command(flatten)]
    job: JobArgs,
}

fn pass_names() -> PossibleValuesParser {
    [IMPORT].into_iter().chain(PASSES.iter().map(|pass| pass.name)).unique().into()
}

#[derive(Clone, Copy, PartialEq, Eq, clap::ValueEnum)]
enum Form {
    /// The graph, as a .gir file
    Ir,
    /// The buffers and the loop nests
    Plan,
    /// Cranelift's IR
    Clif,
    /// Machine instructions
    Asm,
    /// The graph for Graphviz, with a box around the nodes of each step
    Dot,
}

/// Collects each segment's graph, as the model gave it.
#[derive(Default)]
struct Graphs(Vec<Graph>);

impl Watcher for Graphs {
    fn segment(&mut self, compiled: &Compiled, _: &[TensorView], _: &Sizes) -> Result<()> {
        self.0.push(compiled.artifact.provenance.imported.clone());
        Ok(())
    }

    fn restart(&mut self) {
        self.0.clear();
    }
}

pub(super) fn run(args: &Args, out: &mut dyn Write) -> Outcome {
    if args.after.is_some() && !matches!(args.emit, Form::Ir | Form::Dot) {
        return Err(Failure::Usage("--after goes only with --emit ir or dot"));
    }
    // An interpreting session specialises the graph, and packs no weight.
    let model = args.job.load_model()?;
    let job = args.job.open_with(model.clone(), |options| options.interpret(true))?;
    let mut graphs = Graphs::default();
    log::busy("specialising", || job.trial()?.run_into(None, Some(&mut graphs)))?;
    let (segments, settings) = (graphs.0.len(), settings(&job.session));
    let mut folder = args.dump.as_deref().map(DumpFolder::create).transpose()?;
    for (number, graph) in (1..).zip(graphs.0) {
        if let Some(folder) = &mut folder {
            let prefix = if segments > 1 { format!("segment{number}-") } else { String::new() };
            log::busy("compiling", || folder.add(graph, settings, &prefix))?;
            continue;
        }
        if segments > 1 {
            writeln!(out, "# segment {number} of {segments}")?;
        }
        let text = log::busy("compiling", || args.render(&model, graph, settings))?;
        out.write_all(text.as_bytes())?;
    }
    Ok(())
}

impl Args {
    fn render(&self, model: &Model, graph: Graph, settings: &Settings) -> Result<String> {
        let level = match (&self.after, self.emit) {
            // Later passes do not run, so they can't fail.
            (Some(last), _) => Level::Passes(
                PASSES.iter().position(|pass| pass.name == last).map_or(0, |at| at + 1),
            ),
            (None, Form::Ir) => Level::OPTIMISED,
            (None, Form::Plan | Form::Clif | Form::Asm | Form::Dot) => Level::Plan,
        };
        let artifact = compile(graph, settings, level)?;
        let graph = &artifact.provenance.optimised;
        match (self.emit, artifact.plan.as_deref()) {
            (Form::Dot, plan) => {
                Ok(Dot::new(graph, plan.map_or(&[], |plan| &plan.steps)).to_string())
            }
            (Form::Plan, Some(plan)) => Ok(plan.to_string()),
            (Form::Clif, Some(plan)) => listing(plan, Listing::Clif),
            (Form::Asm, Some(plan)) => listing(plan, Listing::Assembly),
            (Form::Ir, _) | (_, None) => {
                let source = SourceBytes::read(model, &artifact.provenance.imported)?;
                text::dump(graph, &mut |constant| Ok(source.find(constant)))
            }
        }
    }
}
