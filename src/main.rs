//! The `graphc` command.

fn main() -> std::process::ExitCode {
    graphc::cli::main()
}
