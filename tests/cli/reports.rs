//! `opt`, `explain`, `bench` and `info`.

use serde_json::{Value, json};

use crate::onnx::{field, integer, with_weight};
use crate::{Folder, TRANSFORMER, assert_has};

/// Two layers of the same shape, and an op that has no kernel.
const LAYERS: &str = "gir 1\ninput x : f32[8, 32]
    input overlaps : bool[4, 4]\ninput wanted : bool[4]
    %w1 = constant f32[32, 32] random(1, -1, 1)\n%w2 = constant f32[32, 32] random(2, -1, 1)
    %a = matmul(%x, %w1) @first\n%b = gelu(%a)\n%c = matmul(%b, %w2) @second\n%d = gelu(%c)
    %kept = suppress(%overlaps, %wanted) @pruning\n%n = layer_norm(%x, epsilon=1e-5)
    output d = %d\noutput kept = %kept\noutput n = %n";

#[test]
fn the_optimised_ir_is_a_model_that_gives_the_same_result() {
    let folder = Folder::with_model(TRANSFORMER);
    let optimised = folder.succeed("opt model.gir --dim length=3");
    assert_has(&optimised, &["= attention("]);
    folder.write("optimised.gir", optimised);
    assert_eq!(folder.succeed("run optimised.gir"), folder.succeed("run model.gir --dim length=3"));
    assert_has(&folder.succeed("opt model.gir --open length"), &["dim length = 64"]);
}

#[test]
fn opt_stops_after_a_pass() {
    let folder = Folder::with_model(TRANSFORMER);
    let is_fused = |flags| folder.succeed(&format!("opt model.gir {flags}")).contains("attention(");
    assert!(!is_fused("--after import") && !is_fused("--after simplify"));
    assert!(is_fused("--after attention") && !is_fused("--after attention --disable attention"));
}

#[test]
fn opt_prints_the_later_stages() {
    let folder = Folder::with_model(LAYERS);
    let emit = |form| folder.succeed(&format!("opt model.gir --isa reference --emit {form}"));
    assert_has(&emit("plan"), &["step 0: gemm [8, 32, 32] for first", "reference.gelu"]);
    assert_has(&emit("clif"), &["; step 0", "block0", "call"]);
    assert_has(&emit("asm"), &["; step 0", "ret"]);
}

#[test]
fn dot_puts_fused_nodes_in_one_cluster() {
    let folder = Folder::with_model(LAYERS);
    let dot = folder.succeed("opt model.gir --emit dot");
    let cluster = dot.split("subgraph").nth(1).unwrap().split('}').next().unwrap();
    assert_has(cluster, &["step 0: gemm", "matmul f32[8, 32]", "gelu f32[8, 32]"]);
    assert!(!folder.succeed("opt model.gir --emit dot --after import").contains("subgraph"));
}

#[test]
fn explain_folds_equal_layers_and_marks_slow_steps() {
    let report = Folder::with_model(LAYERS).succeed("explain model.gir --isa reference");
    assert_has(
        &report,
        &[
            "0, 1: gemm [8, 32, 32], at first and 1 more\n nodes matmul, gelu\n",
            "reference.gelu.f32 (not tuned)",
            "(1 interpreted)",
            "interpret suppress, at pruning",
        ],
    );
}

#[test]
fn explain_says_who_chose_and_what_was_refused() {
    let folder = Folder::with_model(LAYERS);
    let report = folder.succeed("explain model.gir --threads 2 --force threads=all");
    assert_has(&report, &["threads=all", "by force: the user said so"]);

    let folder = Folder::with_model(
        "gir 1\ninput x : f32[2, 4, 8]\n%w = constant f32[2, 8, 8] random(1, -1, 1)
        %y = matmul(%x, %w) @batched\noutput y = %y",
    );
    let report = folder.succeed("explain model.gir --quantize w8a8");
    assert_has(report.split_once("Refused\n").unwrap().1, &["at batched\n because "]);
}

#[test]
fn explain_gives_each_step_and_choice_as_json() {
    let folder = Folder::with_model(LAYERS);
    let flags = "--isa reference --threads 2 --force threads=all";
    let printed = folder.succeed(&format!("explain model.gir --json {flags}"));
    let report: Value = serde_json::from_str(&printed).unwrap();
    assert_eq!((&report["isa"], &report["threads"]), (&json!("reference"), &json!(2)));
    let segment = &report["segments"][0];
    assert_eq!(segment["weight_bytes"], 2 * 32 * 32 * 4);
    let second = json!({
        "label": "second",
        "summary": "gemm [8, 32, 32]",
        "nodes": ["matmul", "gelu"],
        "kernels": [
            {"name": "reference.gemm.f32x4.f32x8", "tuned": false},
            {"name": "reference.gelu.f32", "tuned": false},
        ],
        "interpreted": false,
    });
    assert_eq!(segment["steps"][1], second);
    let choices = segment["choices"].as_array().unwrap();
    let threads = choices.iter().find(|choice| choice["question"] == "threads").unwrap();
    assert_eq!((&threads["choice"], &threads["by"]), (&json!("all"), &json!("force")));
    assert_eq!(threads["features"]["k"], 32);
}

#[test]
fn the_manual_lists_every_feature_of_every_question() {
    let folder = Folder::with_model(TRANSFORMER);
    let printed = folder.succeed("explain model.gir --json --threads 2");
    let report: Value = serde_json::from_str(&printed).unwrap();
    let choices = report["segments"][0]["choices"].as_array().unwrap();
    assert!(!choices.is_empty());
    for feature in choices.iter().flat_map(|it| it["features"].as_object().unwrap().keys()) {
        assert_has(include_str!("../../docs/heuristics.md"), &[&format!("`{feature}`")]);
    }
}

#[test]
fn info_describes_a_model_without_its_sizes() {
    let folder = Folder::with_model(LAYERS);
    let parts = ["input x f32[8, 32]", "output kept bool[4]", "matmul 2", "f32 2 2048 0.01"];
    assert_has(&folder.succeed("info model.gir"), &parts);
    let weight = [integer(1, 3), integer(2, 1), field(9, &[&[0; 12]])];
    folder.write("model.onnx", with_weight("Max", &[&weight.concat()]));
    let parts = ["input x f32[batch]", "symbolic dimensions: batch\n", "Max 1", "all 1 3 0.00"];
    assert_has(&folder.succeed("info model.onnx"), &parts);
}

#[test]
fn bench_reports_runs_steps_and_a_trace() {
    let folder = Folder::with_model(LAYERS);
    let printed = folder.succeed("bench model.gir --seconds 0 --json --profile --trace trace.json");
    let report: Value = serde_json::from_str(&printed).unwrap();
    assert_eq!(report["runs"], 1);
    assert!(report["median_ms"].is_f64() && report["compile_ms"].is_f64());

    let steps = report["profile"]["steps"].as_array().unwrap();
    let kinds = report["profile"]["kinds"].as_array().unwrap();
    assert_eq!((steps.len(), kinds.len()), (4, 3));
    // The rates of a step stand as its operations to the bytes of its three matrices.
    let intensity = steps[0]["gops"].as_f64().unwrap() / steps[0]["gb_per_s"].as_f64().unwrap();
    assert!((intensity - (2 * 8 * 32 * 32) as f64 / (4 * (8 + 32 + 8) * 32) as f64).abs() < 1e-6);

    let trace: Value = serde_json::from_slice(&folder.read("trace.json")).unwrap();
    let events = trace["traceEvents"].as_array().unwrap();
    assert_eq!(events.len(), 4);
    assert_eq!(events[1]["args"]["label"], "second");
    assert!(events.is_sorted_by_key(|event| event["ts"].as_f64()));
}

#[test]
fn bench_prints_tables() {
    let printed = Folder::with_model(LAYERS).succeed("bench model.gir --seconds 0 --profile");
    assert_has(&printed, &["of peak", "gemm [8, 32, 32]", "from memory", "median min p90 runs"]);
}

#[test]
fn info_lists_passes_and_kernels() {
    let folder = Folder::with_model("");
    assert_has(
        &folder.succeed("info"),
        &["reference yes", "scale-fusion", "memory-reuse", "pad-mm"],
    );
    let kernels = folder.succeed("info --kernels --isa reference");
    assert_has(&kernels, &["reference.gelu.f32\n"]);
    assert!(kernels.lines().all(|kernel| kernel.starts_with("reference.")));
    let [_, message] = Folder::finish(folder.command("info").env("GRAPHC_ISA", "sse"), 1);
    assert_has(&message, &["GRAPHC_ISA"]);
}
