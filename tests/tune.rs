//! `graphc tune`, from collecting to using. No time is judged here.

#![cfg(feature = "cli")]

use std::fs;
use std::path::Path;
use std::process::Command;

const MODEL: &str = "gir 1
input x : f32[5, 9]
%w = constant f32[9, 7] random(1, -1, 1)
%y = matmul(%x, %w)
output y = %y";

/// The exit status, the standard output and the standard error.
fn graphc(folder: &Path, arguments: &str) -> (i32, String, String) {
    let mut command = Command::new(env!("CARGO_BIN_EXE_graphc"));
    let output = command.current_dir(folder).args(arguments.split(' ')).output().unwrap();
    let [out, err] = [output.stdout, output.stderr].map(|bytes| String::from_utf8(bytes).unwrap());
    (output.status.code().unwrap(), out, err)
}

#[test]
fn timings_become_a_heuristic_for_this_machine_only() {
    let folder = tempfile::tempdir().unwrap();
    let read = |name| fs::read_to_string(folder.path().join(name)).unwrap();
    let write = |name, text: &str| fs::write(folder.path().join(name), text).unwrap();
    let run = |arguments| graphc(folder.path(), arguments);
    let succeed = |arguments| {
        let (status, out, err) = run(arguments);
        assert_eq!((status, &*err), (0, ""), "{arguments}");
        out
    };
    write("model.gir", MODEL);

    succeed("tune collect --output times.csv --threads 1 model.gir");
    let first = read("times.csv");
    assert!(first.contains(",pad-mm,batch=1 m=5 k=9 n=7 "), "{first}");
    succeed("tune collect --output times.csv --seconds 0.1 --question pad-mm");
    assert!(read("times.csv").starts_with(&first));

    succeed("tune train times.csv --output trees.json");
    let report = succeed("tune eval times.csv --heuristic trees.json --json --plot regret.svg");
    let report: serde_json::Value = serde_json::from_str(&report).unwrap();
    let regret = |name: &str| report["questions"]["pad-mm"][name].as_f64().unwrap();
    assert!(1.0 <= regret("geomean_regret") && regret("geomean_regret") <= regret("worst_regret"));
    assert!(read("regret.svg").contains(">always pad</text>"));
    assert!(succeed("tune eval times.csv").starts_with("The cost model"));
    succeed("check model.gir --heuristic trees.json --autotune");

    write("other.json", &read("trees.json").replace("\"cpu\": \"", "\"cpu\": \"Not "));
    let (status, _, warning) = run("run model.gir --heuristic other.json");
    assert!(status == 0 && warning.contains("other.json is set aside"), "{warning}");

    let kept = read("times.csv");
    for mistake in
        ["tune train times.csv --output times.csv", "run model.gir --heuristic times.csv"]
    {
        assert_eq!((run(mistake).0, read("times.csv")), (1, kept.clone()));
    }
}
