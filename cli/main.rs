//! The `graphc` command.
//!
//! A subcommand is a file with an `Args` struct and a `run` function, and a variant of `Command`.
//! One that works on a model flattens `job::JobArgs` into its arguments.

mod allocator;
mod bench;
mod check;
mod explain;
mod files;
mod flags;
mod info;
mod inputs;
mod job;
mod log;
mod opt;
mod overwrite;
mod run;
mod table;
mod tune;

use std::io::{self, BufWriter, Write};
use std::process::ExitCode;

use clap::{CommandFactory, Parser};
use graphc::{Error, ErrorKind};

#[global_allocator]
static ALLOCATOR: allocator::ExitWhenFull = allocator::ExitWhenFull;

/// Compiles tensor graphs into native code for this CPU.
#[derive(Parser)]
#[command(name = "graphc", version)]
#[command(after_help = "\
Examples:
  graphc run model.onnx --input inputs.npz --output outputs.npz
  graphc bench model.onnx --dim batch=1 --profile
  graphc explain model.onnx --dim batch=1

Exit status: 0 for success, 1 for a bad model or input or a failed check, 2 for bad usage.
GRAPHC_LOG=debug prints how long each part of compiling takes.")]
enum Command {
    Run(run::Args),
    Check(check::Args),
    Bench(bench::Args),
    Explain(explain::Args),
    Opt(opt::Args),
    Tune(tune::Args),
    Info(info::Args),
    /// Prints a script that completes graphc's arguments in a shell
    #[command(after_help = "Example:\n  source <(graphc completions bash)")]
    Completions {
        shell: clap_complete::Shell,
    },
}

impl Command {
    fn run(self, out: &mut dyn Write) -> Outcome {
        match self {
            Self::Run(args) => run::run(&args, out),
            Self::Check(args) => check::run(&args, out),
            Self::Bench(args) => bench::run(&args, out),
            Self::Explain(args) => explain::run(&args, out),
            Self::Opt(args) => opt::run(&args, out),
            Self::Tune(args) => tune::run(&args, out),
            Self::Info(args) => info::run(&args, out),
            Self::Completions { shell } => {
                // The generator panics if it can't write.
                let mut script = Vec::new();
                clap_complete::generate(shell, &mut Self::command(), "graphc", &mut script);
                Ok(out.write_all(&script)?)
            }
        }
    }
}

/// Why a command stopped.
#[derive(Debug)]
enum Failure {
    /// The model, an input or a check is at fault.
    Error(Error),
    /// The arguments don't go together.
    Usage(&'static str),
    /// Standard output can't be written. A file's error is an [`Error`], which names it.
    Output(io::Error),
}

impl From<Error> for Failure {
    fn from(error: Error) -> Self {
        Self::Error(error)
    }
}

impl From<io::Error> for Failure {
    fn from(error: io::Error) -> Self {
        Self::Output(error)
    }
}

type Outcome<T = ()> = Result<T, Failure>;

fn print_json(out: &mut dyn Write, report: &impl serde::Serialize) -> Outcome {
    serde_json::to_writer_pretty(&mut *out, report).map_err(io::Error::from)?;
    Ok(writeln!(out)?)
}

fn main() -> ExitCode {
    let command = Command::parse();
    log::install();
    let mut out = BufWriter::new(io::stdout());
    let outcome = command.run(&mut out);
    let flushed = out.flush().map_err(Failure::Output);
    match outcome.and(flushed) {
        Ok(()) => return ExitCode::SUCCESS,
        Err(Failure::Output(cause)) if cause.kind() == io::ErrorKind::BrokenPipe => {
            return ExitCode::SUCCESS;
        }
        Err(Failure::Usage(message)) => {
            tracing::error!("{message}");
            return ExitCode::from(2);
        }
        Err(Failure::Output(cause)) => tracing::error!("can't print: {cause}"),
        Err(Failure::Error(error)) if error.kind() == ErrorKind::Limit => {
            tracing::error!("{error}\n(--help lists the flags that set limits)");
        }
        Err(Failure::Error(error)) => tracing::error!("{error}"),
    }
    ExitCode::FAILURE
}
