//! The `graphc` command, run as a user runs it.

mod checking;
mod checkpoints;
mod dumps;
mod external_data;
mod failures;
mod files;
mod manual;
mod memory;
mod names;
mod onnx;
mod reports;
mod running;

use std::fs;
use std::path::{Path, PathBuf};
use std::process::Command;

use tempfile::TempDir;

const TRANSFORMER: &str = include_str!("../../examples/transformer.gir");

/// A folder that holds `model.gir`, and in which the command runs.
struct Folder(TempDir);

impl Folder {
    fn with_model(source: &str) -> Self {
        let folder = Self(TempDir::new().unwrap());
        folder.write("model.gir", source);
        folder
    }

    /// A model with these inputs, each of which is also an output.
    fn with_identity(inputs: &[(&str, &str)]) -> Self {
        let line = |(name, ty): &(&str, &str)| {
            format!("input {name:?} : {ty}\noutput {name:?} = %{name:?}\n")
        };
        Self::with_model(&format!("gir 1\n{}", inputs.iter().map(line).collect::<String>()))
    }

    fn path(&self, name: &str) -> PathBuf {
        self.0.path().join(name)
    }

    fn write(&self, name: &str, contents: impl AsRef<[u8]>) {
        fs::write(self.path(name), contents).unwrap();
    }

    fn read(&self, name: &str) -> Vec<u8> {
        fs::read(self.path(name)).unwrap()
    }

    /// Writes a tensor file with these constants, such as `("x", "f32[2] [1, 2]")`.
    fn write_tensors(&self, name: &str, tensors: &[(&str, &str)]) {
        let line = |(name, value): &(&str, &str)| {
            format!("%{name} = constant {value}\noutput {name} = %{name}\n")
        };
        self.write(
            "tensors.gir",
            format!("gir 1\n{}", tensors.iter().map(line).collect::<String>()),
        );
        self.succeed(&format!("run tensors.gir --interpret --output {name}"));
    }

    fn command(&self, arguments: &str) -> Command {
        let mut words = runner();
        words.push(env!("CARGO_BIN_EXE_graphc").to_owned());
        let mut command = Command::new(&words[0]);
        command.args(&words[1..]).args(arguments.split_whitespace());
        command.current_dir(self.0.path()).env_remove("GRAPHC_LOG");
        command
    }

    /// Standard output and standard error, of a command that must end with `status`.
    #[track_caller]
    fn finish(command: &mut Command, status: i32) -> [String; 2] {
        let output = command.output().unwrap();
        let texts = [output.stdout, output.stderr].map(|bytes| String::from_utf8(bytes).unwrap());
        assert_eq!(output.status.code(), Some(status), "{command:?}: {}", texts[1]);
        assert!(!texts.concat().contains('\x1b'), "{command:?} sent an escape code to a pipe");
        texts
    }

    #[track_caller]
    fn succeed(&self, arguments: &str) -> String {
        let [printed, complaints] = Self::finish(&mut self.command(arguments), 0);
        assert_eq!(complaints, "");
        printed
    }

    /// Expects this status, nothing on standard output, and a message with all of `parts`.
    #[track_caller]
    fn fail(&self, arguments: &str, status: i32, parts: &[&str]) {
        let [printed, message] = Self::finish(&mut self.command(arguments), status);
        assert_eq!(printed, "");
        assert_has(&message, parts);
    }
}

/// The emulator that Cargo runs these tests with, if any. The command needs it too.
fn runner() -> Vec<String> {
    let prefix = format!("CARGO_TARGET_{}_", std::env::consts::ARCH.to_uppercase());
    let is_runner = |name: &str| name.starts_with(&prefix) && name.ends_with("_RUNNER");
    let (_, runner) = std::env::vars().find(|(name, _)| is_runner(name)).unwrap_or_default();
    runner.split_whitespace().map(str::to_owned).collect()
}

fn sample(name: &str) -> Vec<u8> {
    fs::read(Path::new(env!("CARGO_MANIFEST_DIR")).join("tests/cli/data").join(name)).unwrap()
}

/// Runs of spaces count as one, so that the widths of columns don't matter.
#[track_caller]
fn assert_has(text: &str, parts: &[&str]) {
    let squeezed = text.split(' ').filter(|word| !word.is_empty()).collect::<Vec<_>>().join(" ");
    for part in parts {
        assert!(squeezed.contains(part), "{part:?} is not in:\n{text}");
    }
}
