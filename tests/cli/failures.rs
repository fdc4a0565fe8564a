//! Bad models, inputs and usage.

use crate::onnx::{field, node, onnx};
use crate::{Folder, TRANSFORMER, assert_has};

#[test]
fn an_unbound_dimension_names_its_flag() {
    let folder = Folder::with_model("");
    folder.write("model.onnx", onnx(&[node("Relu", "y", &[])]));
    for subcommand in ["run", "bench", "opt", "explain"] {
        folder.fail(&format!("{subcommand} model.onnx"), 1, &["--dim batch=SIZE", "--input"]);
    }
    folder.fail("run model.onnx --dim bach=2", 1, &["no dimension \"bach\"", "batch"]);
    folder.fail("run model.onnx --dim batch=2 --open bach", 1, &["no dimension \"bach\""]);
    assert_has(&folder.succeed("run model.onnx --dim batch=2"), &["y f32[2]"]);
    assert_has(&folder.succeed("run model.onnx --dim batch=0"), &["y f32[0] []"]);
}

#[test]
fn bad_onnx_files_are_explained() {
    let folder = Folder::with_model("");
    let fail = |bytes: &[u8], parts: &[&str]| {
        folder.write("model.onnx", bytes);
        folder.fail("run model.onnx --dim batch=1", 1, parts);
    };
    let unknown = [node("Frob", "first", &[]), node("Twiddle", "y", &[])];
    fail(&onnx(&unknown), &["Frob", "first", "Twiddle"]);
    let attribute = field(5, &[&field(1, &[b"zeal"]), &[0x18, 1, 0xa0, 0x01, 2]]);
    fail(&onnx(&[node("Relu", "y", &attribute)]), &["zeal", "Relu"]);
    let whole = onnx(&[node("Relu", "y", &[])]);
    fail(&whole[..whole.len() - 9], &["model.onnx"]);
    folder.fail("run absent.onnx", 1, &["absent.onnx"]);
}

#[test]
fn a_syntax_error_has_a_place() {
    let folder = Folder::with_model("gir 1\ninput x : f32[2]\n%y = exp(%z)\noutput y = %y");
    folder.fail("run model.gir", 1, &["model.gir", "line 3", "%z"]);
}

#[test]
fn a_model_may_have_a_byte_order_mark() {
    let source = "\u{feff}gir 1\r\n%y = neg(2)\r\noutput \"é\" = %y\r\n";
    let folder = Folder::with_model(source);
    let printed = folder.succeed("run model.gir");
    assert_has(&printed, &["é", "[-2.0]"]);
    folder.write("model.gir", source.encode_utf16().flat_map(u16::to_le_bytes).collect::<Vec<_>>());
    assert_eq!(folder.succeed("run model.gir"), printed);
}

#[test]
fn inputs_must_suit_the_model() {
    let folder = Folder::with_identity(&[("x", "f32[2]"), ("y", "i64[1]")]);
    let (x, y) = (("x", "f32[2] [1, 2]"), ("y", "i64[1] [3]"));
    for (tensors, complaint) in [
        (&[x][..], "input \"y\" is missing"),
        (&[x, y, ("z", "u8[] [0]")], "no input \"z\""),
        (&[x, ("y", "i32[1] [3]")], "\"y\" must be i64, not i32"),
        (&[("x", "f32[3] [1, 2, 3]"), y], "\"x\" has the shape [3], but must have [2]"),
        (&[("x", "f32[1, 2] [1, 2]"), y], "not the shape [1, 2]"),
    ] {
        folder.write_tensors("in.npz", tensors);
        folder.fail("run model.gir --input in.npz", 1, &[complaint]);
    }
    folder.fail("run model.gir --input absent.npz", 1, &["can't read absent.npz"]);
    folder.fail("run model.gir --input in.csv", 1, &[".npz or .safetensors"]);
    folder.fail("run model.gir --output out.txt", 1, &[".npz or .safetensors"]);
    folder.fail("run model.gir --output absent/out.npz", 1, &["can't write absent/out.npz"]);
}

#[test]
fn a_bad_index_fails_the_run_and_leaves_the_output_file() {
    let folder = Folder::with_model(
        "gir 1\ninput ids : i64[2]\n%table = constant f32[3, 2] random(1, 0, 1)
        %y = gather(%table, %ids, axis=0) @lookup\noutput y = %y",
    );
    folder.write_tensors("in.npz", &[("ids", "i64[2] [1, 77]")]);
    folder.write("out.npz", "precious");
    for flags in ["", "--interpret"] {
        folder.fail(&format!("run model.gir -i in.npz -o out.npz {flags}"), 1, &["lookup", "77"]);
        assert_eq!(folder.read("out.npz"), b"precious");
    }
    folder.fail("bench model.gir -i in.npz", 1, &["lookup", "77"]);
}

#[test]
fn limits_can_be_moved() {
    let folder = Folder::with_model(TRANSFORMER);
    folder.fail("run model.gir --max-memory 600K", 1, &["limit is 614400", "--help"]);
    folder.fail("run model.gir --dim length=1000000000000", 1, &["input \"x\"", "limit"]);
    folder.fail("run model.gir --max-nodes 10", 1, &["10 nodes"]);
    folder.fail("run model.gir --max-rank 3", 1, &["more than 3 axes"]);
    folder.succeed("run model.gir --max-memory 8M --max-nodes 500 --max-rank 5");

    let folder = Folder::with_identity(&[("x", "f32[1000]")]);
    folder.succeed("run model.gir -o in.npz");
    folder.fail("run model.gir -i in.npz --max-memory 1K", 1, &["inputs need 4000 bytes"]);
}

#[test]
fn bad_usage_has_status_2() {
    let folder = Folder::with_model(TRANSFORMER);
    for (arguments, complaint) in [
        ("", "Usage"),
        ("explian model.gir", "explain"),
        ("run", "<MODEL>"),
        ("run model.gir --dim length", "NAME=SIZE"),
        ("run model.gir --dim length=-1", "whole number"),
        ("run model.gir --dim length=1 --input in.npz", "cannot be used with"),
        ("run model.gir --isa sse", "avx2"),
        ("run model.gir --disable legalise", "attention"),
        ("run model.gir --force pad", "QUESTION=CHOICE"),
        ("run model.gir --force tile=big", "gemm-tile"),
        ("run model.gir --max-memory lots", "K, M, G or T"),
        ("bench model.gir --seconds nan", "seconds"),
        ("opt model.gir --after nothing", "fold"),
        ("opt model.gir --after fold --emit asm", "--after"),
        ("opt model.gir --dump stages --emit asm", "cannot be used with"),
        ("check model.gir --tolerance 1", "--expected"),
        ("check model.gir --expected y.npz --tolerance nan", "at least 0"),
        ("check model.gir --carry present", "OUTPUT=INPUT"),
        ("info model.gir --kernels", "cannot be used with"),
    ] {
        folder.fail(arguments, 2, &[complaint]);
    }
}
