//! Names from a file stay text wherever they are written.

use serde_json::Value;

use crate::onnx::{node, onnx};
use crate::{Folder, assert_has};

const HOSTILE: &str = "\"]}, x -> <b> \\N &lt; \n\x1b[2J";

/// The input, the output, a dimension and a node's label are all `name`.
fn with_everything_named(name: &str) -> Folder {
    Folder::with_model(&format!(
        "gir 1\ndim {name:?} = 2\ninput {name:?} : f32[{name:?}]
        %y = exp(%{name:?}) @{name:?}\noutput {name:?} = %y"
    ))
}

/// What is left of DOT without its quoted strings.
fn outside_quotes(dot: &str) -> String {
    dot.replace(r"\\", "").replace("\\\"", "").split('"').step_by(2).collect()
}

#[test]
fn in_dot() {
    let draw = |name: &str| {
        let folder = with_everything_named(name);
        let mut command = folder.command("opt model.gir --emit dot --open");
        let [dot, _] = Folder::finish(command.arg(name), 0);
        dot
    };
    let dot = draw(HOSTILE);
    assert_eq!(outside_quotes(&dot), outside_quotes(&draw("plain")));
    assert_has(&dot, &[r#"[label="\"\\\"]}, x -> <b> \\\\N &amp;lt; \\n\\u{1b}[2J\""#]);
}

#[test]
fn in_json() {
    let folder = with_everything_named(HOSTILE);
    let printed = folder.succeed("bench model.gir --seconds 0 --json --profile --trace trace.json");
    let report: Value = serde_json::from_str(&printed).unwrap();
    assert_eq!(report["profile"]["steps"][0]["label"], HOSTILE);
    let trace: Value = serde_json::from_slice(&folder.read("trace.json")).unwrap();
    assert_eq!(trace["traceEvents"][0]["args"]["label"], HOSTILE);
}

#[test]
fn in_svg() {
    let folder = Folder::with_model("");
    let timings = include_str!("../../heuristics/tests/samples/timings-1.csv");
    folder.write("timings.csv", timings.replace("Example", "</text><script>&x;\u{ffff}"));
    folder.succeed("tune eval timings.csv --plot plot.svg");
    let svg = String::from_utf8(folder.read("plot.svg")).unwrap();
    assert_has(&svg, &[">&lt;/text&gt;&lt;script&gt;&amp;x; CPU"]);
    assert!(!svg.contains('\u{ffff}'));
    folder.write("timings.csv", timings.replace("Example", "\x1b[2J"));
    folder.fail("tune eval timings.csv --plot plot.svg", 1, &["line 2", "control character"]);
}

#[test]
fn nowhere_in_csv() {
    let folder = Folder::with_model(
        "gir 1\ndim \"=marker()\" = 5\ninput marker : f32[\"=marker()\", 9]
        %y = layer_norm(%marker, epsilon=1e-5) @\"=marker()\"\noutput \"=marker()\" = %y",
    );
    folder.succeed("tune collect --output timings.csv --threads 1 model.gir");
    let timings = String::from_utf8(folder.read("timings.csv")).unwrap();
    assert!(timings.contains("width=9") && !timings.contains("marker"), "{timings}");
}

#[test]
fn in_archives() {
    for name in ["../x", "a/../../x", "..\\x", "/../x"] {
        let folder = Folder::with_identity(&[(name, "f32[1]")]);
        folder.fail("run model.gir -o out.npz", 1, &["no safe name", ".safetensors"]);
        assert!(!folder.path("out.npz").exists());
        let printed = folder.succeed("run model.gir -o out.safetensors");
        assert_eq!(printed, folder.succeed("run model.gir -i out.safetensors"));
    }
    // PyTorch's names start with a slash, and NumPy finds an array only under its exact name.
    for name in [HOSTILE, "/layers.0/Add_output_0", "..", "a..b/c"] {
        let folder = Folder::with_identity(&[(name, "f32[1]")]);
        let printed = folder.succeed("run model.gir -o out.npz");
        assert_eq!(printed, folder.succeed("run model.gir -i out.npz"));
        assert_eq!(std::fs::read_dir(folder.path(".")).unwrap().count(), 2);
    }
}

/// `Folder` checks that no command prints an escape code.
#[test]
fn on_a_terminal() {
    let folder = with_everything_named(HOSTILE);
    for command in ["run", "check", "explain", "opt", "opt --emit plan", "opt --emit clif"]
        .into_iter()
        .chain(["opt --emit asm", "info", "explain --json", "bench --seconds 0 --profile"])
    {
        folder.succeed(&format!("{command} model.gir"));
    }
    folder.fail("run model.gir --dim other=1", 1, &["\\x1b[2J"]);
    folder.write("model.onnx", onnx(&[node(HOSTILE, "y", &[])]));
    folder.fail("run model.onnx", 1, &["unsupported operators", "\\x1b[2J"]);
}
