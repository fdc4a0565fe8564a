//! `run`, and what all subcommands share.

use std::io::Read;
use std::process::Stdio;

use crate::{Folder, TRANSFORMER, assert_has};

fn numbers(printed: &str) -> Vec<f64> {
    let (_, values) = printed.rsplit_once('[').unwrap();
    values.split(", ").filter_map(|value| value.parse().ok()).collect()
}

#[test]
fn prints_names_types_and_first_values_in_columns() {
    let folder = Folder::with_model(
        "gir 1\ninput x : f32[2, 4]\n%y = mul(%x, 0.5)\n%sum = reduce_sum(%x, axes=[1])
        output half = %y\noutput sums_of_rows = %sum",
    );
    folder.write_tensors("in.npz", &[("x", "f32[2, 4] [1, 2, 3, 4, 5, 6, 7, 8]")]);
    for flags in ["", "--interpret", "--isa reference --threads 3 --paranoid"] {
        assert_eq!(
            folder.succeed(&format!("run model.gir --input in.npz {flags}")),
            "half          f32[2, 4]  [0.5, 1.0, 1.5, 2.0, 2.5, 3.0, ..]\n\
             sums_of_rows  f32[2, 1]  [10.0, 26.0]\n"
        );
    }
}

#[test]
fn the_example_runs_without_flags_and_agrees_with_the_interpreter() {
    let folder = Folder::with_model(TRANSFORMER);
    assert_has(&folder.succeed("run model.gir"), &["y f32[64, 128] ["]);
    let run = |flags| numbers(&folder.succeed(&format!("run model.gir --dim length=5 {flags}")));
    let expected = run("--interpret");
    assert_eq!(expected.len(), 6);
    for (flags, tolerance) in [
        ("", 1e-5),
        ("--open length", 1e-5),
        ("--disable attention,epilogue-fusion", 1e-5),
        ("--precision bf16", 0.05),
        ("--quantize w8a8", 0.1),
    ] {
        let got = run(flags);
        let is_near = |index: usize| (got[index] - expected[index]).abs() <= tolerance;
        assert!((0..6).all(is_near), "{flags}: {got:?} is not {expected:?}");
    }
}

#[test]
fn random_inputs_depend_only_on_the_seed() {
    let folder = Folder::with_identity(&[("x", "f32[3]"), ("byte", "u8[9]"), ("flag", "bool[9]")]);
    let first = folder.succeed("run model.gir");
    assert_eq!(first, folder.succeed("run model.gir --seed 0 --interpret"));
    assert_ne!(first, folder.succeed("run model.gir --seed 1"));
}

#[test]
fn random_integers_are_valid_indices() {
    let folder = Folder::with_model(
        "gir 1\ninput ids : i64[1000]\n%table = constant f32[2] [10, 20]
        %y = gather(%table, %ids, axis=0)\n%least = reduce_min(%y, axes=[0])
        %most = reduce_max(%y, axes=[0])\noutput least = %least\noutput most = %most",
    );
    assert_has(&folder.succeed("run model.gir"), &["least f32[1] [10.0]", "most f32[1] [20.0]"]);
}

#[test]
fn the_log_gives_the_time_of_each_pass() {
    let folder = Folder::with_model(TRANSFORMER);
    let mut command = folder.command("run model.gir --dim length=2");
    let [printed, log] = Folder::finish(command.env("GRAPHC_LOG", "debug"), 0);
    assert_eq!(printed.lines().count(), 1);
    assert_has(&log, &["load: close time.busy=", "\"attention\": close", "codegen: close"]);
    let [_, log] = Folder::finish(command.env("GRAPHC_LOG", "loud"), 0);
    assert_has(&log, &["warning: GRAPHC_LOG"]);
}

#[test]
fn a_closed_pipe_ends_the_command_quietly() {
    let elements = (0..40_000).map(|element| format!("{element}, ")).collect::<String>();
    let folder = Folder::with_model(&format!(
        "gir 1\n%c = constant i32[40001] [{elements}0]\noutput y = %c"
    ));
    let mut command = folder.command("opt model.gir");
    let mut child = command.stdout(Stdio::piped()).stderr(Stdio::piped()).spawn().unwrap();
    child.stdout.take().unwrap().read_exact(&mut [0; 5]).unwrap();
    let output = child.wait_with_output().unwrap();
    assert_eq!((output.status.code(), &output.stderr[..]), (Some(0), &[][..]));
}

#[test]
fn help_has_examples_and_shells_have_completions() {
    let folder = Folder::with_model("");
    for subcommand in ["", "run", "check", "bench", "explain", "opt", "info"] {
        let help = folder.succeed(&format!("{subcommand} --help"));
        assert_has(&help, &[&format!("Examples:\n graphc {subcommand}")]);
    }
    for shell in ["bash", "zsh", "fish"] {
        let script = folder.succeed(&format!("completions {shell}"));
        assert_has(&script, &["explain", "paranoid", "avx512-vnni"]);
    }
}

#[test]
fn a_cache_dir_is_filled_once_and_changes_no_result() {
    let folder = Folder::with_model(
        "gir 1\ninput x : f32[2, 200]\n%w = constant f32[200, 200] random(1, -1.0, 1.0)
        %y = matmul(%x, %w)\noutput y = %y",
    );
    let entries = |name| std::fs::read_dir(folder.path(name)).unwrap().count();
    let wanted = folder.succeed("run model.gir");
    for flags in ["kept", "kept", "tiny --cache-limit 4K"] {
        assert_eq!(folder.succeed(&format!("run model.gir --cache-dir {flags}")), wanted);
    }
    assert_eq!((entries("kept"), entries("tiny")), (1, 0));
}
