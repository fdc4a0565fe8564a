//! The `graphc` command.

#[global_allocator]
static ALLOCATOR: graphc::cli::ExitWhenFull = graphc::cli::ExitWhenFull;

fn main() -> std::process::ExitCode {
    graphc::cli::main()
}
