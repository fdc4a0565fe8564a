//! Printed IR and `opt --dump`: their size, their diffs, and running them again.

use std::fs;

use itertools::Itertools;
use serde_json::Value;

use crate::onnx::{field, integer, with_weight};
use crate::{Folder, TRANSFORMER, assert_has};

/// Integer convs and a matmul, with borders, zero points, and a K that needs padding.
const QUANTISED: &str = "gir 1\ninput x : u8[1, 8, 8, 3]
    %w1 = constant i8[16, 3, 3, 3] random(1, -128, 128)
    %w2 = constant i8[16, 3, 3, 1] random(2, -128, 128)
    %w3 = constant u8[16, 5] random(3, 0, 256)
    %a = conv(%x, %w1, u8 7, i8 0, before=[1, 1], after=[1, 1])
    %af = cast(%a, to=f32)\n%aq = quantize(%af, 900, u8 128)
    %b = conv(%aq, %w2, u8 128, i8 0, groups=16)
    %bf = cast(%b, to=f32)\n%bq = quantize(%bf, 200, i8 -3)
    %rows = reshape(%bq, shape=[36, 16])\n%y = matmul(%rows, %w3, i8 -3, u8 120)
    output y = %y";

/// A conv that Winograd's method takes.
const CONV: &str = "gir 1\ninput x : f32[1, 16, 16, 32]
    %w = constant f32[32, 3, 3, 32] random(1, -1, 1)
    %y = conv(%x, %w, before=[1, 1], after=[1, 1])\noutput y = %y";

impl Folder {
    /// Dumps into `stages`, and gives the paths of the graphs there, in order.
    fn dump(&self, arguments: &str) -> Vec<String> {
        assert_eq!(self.succeed(&format!("opt {arguments} --dump stages")), "");
        let names = fs::read_dir(self.path("stages")).unwrap().map(|it| it.unwrap().file_name());
        let paths = names.map(|name| format!("stages/{}", name.display()));
        paths.filter(|path| path.ends_with(".gir")).sorted().collect()
    }

    fn text(&self, name: &str) -> String {
        String::from_utf8(self.read(name)).unwrap()
    }

    /// The kernels of all the steps, however they are fused, and the bits of the outputs.
    fn behaviour(&self, arguments: &str) -> (Vec<String>, Vec<u8>) {
        let report = self.succeed(&format!("explain {arguments} --json"));
        let report: Value = serde_json::from_str(&report).unwrap();
        let steps = report["segments"][0]["steps"].as_array().unwrap();
        assert!(steps.iter().all(|step| step["interpreted"] == false), "{arguments}");
        self.succeed(&format!("run {arguments} --output out.safetensors"));
        let kernels = steps.iter().flat_map(|step| step["kernels"].as_array().unwrap());
        (kernels.map(Value::to_string).sorted().collect(), self.read("out.safetensors"))
    }
}

#[test]
fn every_stage_compiles_to_the_kernels_of_its_source() {
    let cases = [(TRANSFORMER, ""), (TRANSFORMER, "--quantize w8a8"), (QUANTISED, ""), (CONV, "")];
    for (source, flags) in cases {
        let folder = Folder::with_model(&source.replace("dim length = 64", "dim length = 5"));
        let stages = folder.dump(&format!("model.gir {flags}"));
        assert_eq!(stages[0], "stages/00-import.gir");
        assert!(stages.last().unwrap().ends_with("-legalise.gir"));
        let expected = folder.behaviour(&format!("model.gir {flags}"));
        for stage in stages.iter().unique_by(|stage| folder.read(stage)) {
            assert_eq!(folder.behaviour(&format!("{stage} {flags}")), expected, "{stage} {flags}");
        }
    }
}

#[test]
fn a_pass_changes_only_the_lines_that_it_rewrites() {
    let folder = Folder::with_model(
        "gir 1\ninput x : f32[4]\n%s = sigmoid(%x)\n%a = mul(%x, %s)
        %b = exp(%a)\n%c = sin(%b)\noutput y = %c",
    );
    let body = |pass| {
        let printed = folder.succeed(&format!("opt model.gir --after {pass}"));
        printed.lines().skip(3).map(str::to_owned).collect_vec()
    };
    let (before, after) = (body("import"), body("legalise"));
    assert_eq!(before[2..], after[1..]);
    assert_eq!(after[0], before[1].split("mul").next().unwrap().to_owned() + "silu(%x) : f32[4]");
}

#[test]
fn weights_are_referred_to_and_stored_once() {
    let folder = Folder::with_model("");
    let bytes = (0..1000_u16).flat_map(|x| f32::from(x).to_le_bytes()).collect_vec();
    let weight = [integer(1, 1000), integer(2, 1), field(9, &[&bytes])];
    folder.write("model.onnx", with_weight("Add", &[&weight.concat()]));
    let expected = folder.behaviour("model.onnx --dim batch=1000");

    let printed = folder.succeed("opt model.onnx --dim batch=1000");
    assert!(printed.len() < 300 && printed.contains("file(\"model.onnx\", "), "{printed}");
    folder.write("printed.gir", printed);
    assert_eq!(folder.behaviour("printed.gir"), expected);

    let stages = folder.dump("model.onnx --dim batch=1000");
    assert_eq!(folder.read("stages/weights.bin"), bytes);
    for stage in &stages {
        assert_has(&folder.text(stage), &["f32[1000] file(\"weights.bin\", 0)"]);
    }
    assert_eq!(folder.behaviour(stages.last().unwrap()), expected);
}

#[test]
fn a_dump_has_the_later_stages_and_overwrites_nothing() {
    let folder = Folder::with_model(QUANTISED);
    let stages = folder.dump("model.gir");
    for (form, name) in [("plan", "plan.txt"), ("clif", "code.clif")] {
        let printed = folder.succeed(&format!("opt model.gir --emit {form}"));
        assert_eq!(folder.text(&format!("stages/{name}")), printed);
    }
    assert_has(&folder.text("stages/code.s"), &["; step 0", "ret"]);

    let first = folder.read(&stages[0]);
    folder.fail(&format!("opt {} --dump stages", stages[0]), 1, &["stages is not empty"]);
    folder.fail("opt model.gir --dump .", 1, &["is not empty"]);
    folder.fail("opt model.gir --dump model.gir", 1, &["can't write model.gir"]);
    assert_eq!((folder.read(&stages[0]), folder.text("model.gir")), (first, QUANTISED.into()));
}
