//! Files as they really come.

use std::path::Path;

use graphc_frontend::Model;
use graphc_ir::DType::{self, F32};
use graphc_ir::{Constant, Dim, Limits, Op, Origin, Result, Tensor};
use prost::Message;

use super::support::*;
use crate::proto;

fn save_and_load(model: &proto::Model, path: &Path) -> Result<Model> {
    std::fs::write(path, model.encode_to_vec()).unwrap();
    crate::load(path, &Limits::default())
}

/// A model whose output is the tensor `w`.
fn holding(tensor: proto::Tensor) -> proto::Model {
    proto::Graph { initializer: vec![tensor], ..graph([], "w") }.model()
}

fn external(tensor: &Tensor, location: &str, offset: usize) -> proto::Tensor {
    let entries = [("location", location), ("offset", &offset.to_string())];
    let entries = entries.map(|(key, value)| proto::Entry { key: bytes(key), value: bytes(value) });
    let external_data = entries.into();
    proto::Tensor { is_external: true, external_data, raw_data: bytes(""), ..stored("w", tensor) }
}

fn output_constant(model: &Model) -> Constant {
    let graph = model.specialise(&Default::default()).unwrap().graph;
    let Op::Constant(constant) = &graph[graph.outputs()[0].1].op else { panic!("no constant") };
    constant.clone()
}

#[test]
fn typed_data_means_the_same_as_raw_data() {
    let blank = |dtype| {
        let zeros = Tensor::zeros(dtype, &[2]).unwrap();
        proto::Tensor { raw_data: bytes(""), ..stored("w", &zeros) }
    };
    let cases = [
        (proto::Tensor { float_data: vec![1.5, -2.0], ..blank(F32) }, [1.5, -2.0]),
        (proto::Tensor { double_data: vec![0.1, 3.0], ..blank(DType::F64) }, [0.1, 3.0]),
        (
            proto::Tensor { int64_data: vec![-1, 1 << 40], ..blank(DType::I64) },
            [-1.0, 2_f64.powi(40)],
        ),
        (proto::Tensor { int32_data: vec![-128, 5], ..blank(DType::I8) }, [-128.0, 5.0]),
        (proto::Tensor { int32_data: vec![0, 1], ..blank(DType::Bool) }, [0.0, 1.0]),
        (proto::Tensor { int32_data: vec![0x3c00, 0xc000], ..blank(DType::F16) }, [1.0, -2.0]),
        (
            proto::Tensor { uint64_data: vec![7, 1 << 31], ..blank(DType::U32) },
            [7.0, 2_f64.powi(31)],
        ),
        (proto::Tensor { int32_data: vec![0x7f], data_type: 22, ..blank(DType::I8) }, [-1.0, 7.0]),
    ];
    for (tensor, expected) in cases {
        assert_eq!(holding(tensor).run(&[]).unwrap()[0].to_floats().unwrap(), expected);
    }
}

#[test]
fn sparse_initialisers_are_written_out() {
    let values = stored("w", &floats(&[2], &[5.0, 6.0]));
    for indices in [vector(&[1, 2]), integers(&[2, 2], &[0, 1, 1, 0])] {
        let (values, indices) = (values.clone(), stored("", &indices));
        let sparse_initializer = vec![proto::SparseTensor { values, indices, dims: vec![2, 2] }];
        let model = proto::Graph { sparse_initializer, ..graph([], "w") }.model();
        assert_eq!(model.run(&[]).unwrap(), [floats(&[2, 2], &[0.0, 5.0, 6.0, 0.0])]);
    }
}

#[test]
fn an_initialiser_that_is_listed_as_an_input_is_its_default() {
    let graph = graph([node("y = Add x w")], "y").input("w", F32, "2").input("x", F32, "2");
    let model = graph.constant("w", counting(&[2])).model();
    assert_eq!(model.run(&[counting(&[2])]).unwrap(), [floats(&[2], &[0.0, 2.0])]);
    let given = [counting(&[2]), floats(&[2], &[10.0, 20.0])];
    assert_eq!(model.run(&given).unwrap(), [floats(&[2], &[10.0, 21.0])]);
}

#[test]
fn nodes_may_come_in_any_order_omit_inputs_and_have_any_names() {
    let mut nodes = [node("y = Clip ä/\"0\" _ top"), node("ä/\"0\" = Neg x:0")];
    nodes[0].name = vec![0xff, 0, b'\n'].into();
    let graph = graph(nodes, "y").input("x:0", F32, "2").constant("top", floats(&[], &[-0.5]));
    assert_eq!(graph.model().run(&[counting(&[2])]).unwrap(), [floats(&[2], &[-0.5, -1.0])]);
}

#[test]
fn declared_output_shapes_bind_nothing() {
    let mut graph = graph([node("y = Neg x")], "").input("x", F32, "2").input("y", F32, "7 7");
    graph.output.extend(graph.input.pop());
    assert_eq!(graph.model().run(&[counting(&[2])]).unwrap()[0].shape(), [2]);
}

#[test]
fn dimensions_without_a_name_get_symbols_of_their_own() {
    let model = graph([], "x").input("x", F32, "batch _ -1 ? n+1 0 3").model().load().unwrap();
    let symbols = ["batch", "x.1", "x.2", "x.3", "n+1"].map(Dim::symbol);
    assert_eq!(model.inputs[0].shape, Some([&symbols[..], &[0.into(), 3.into()]].concat()));
}

#[test]
fn metadata_is_kept() {
    let mut model = graph([], "x").input("x", F32, "").model();
    (model.producer_name, model.model_version) = (bytes("by hand"), 3);
    model.metadata_props.push(proto::Entry { key: bytes("version"), value: bytes("mine") });
    let metadata = model.load().unwrap().metadata;
    let found = ["producer_name", "version", "custom.version"].map(|key| &metadata[key]);
    assert_eq!(found, ["by hand", "3", "mine"]);
}

#[test]
fn a_small_model_does_not_depend_on_its_files_once_loaded() {
    let (folder, weights) = (tempfile::tempdir().unwrap(), counting(&[8192]));
    let data = folder.path().join("data");
    std::fs::write(&data, [&[0; 3], weights.bytes()].concat()).unwrap();
    let model = save_and_load(&holding(external(&weights, "data", 3)), &folder.path().join("m"));
    std::fs::write(data, "").unwrap();
    assert_eq!(run(&model.unwrap(), &[]).unwrap().outputs, [weights]);
}

#[test]
fn a_large_file_keeps_its_weights_and_all_specialisations_share_them() {
    let (folder, weights) = (tempfile::tempdir().unwrap(), counting(&[8192]));
    let mut model = holding(stored("w", &weights));
    model.doc_string = vec![b' '; 16 << 20].into();
    let model = save_and_load(&model, &folder.path().join("large.onnx")).unwrap();
    let constant = output_constant(&model);
    assert!(matches!(constant.origin(), Origin::File { .. }));
    assert_eq!(constant, output_constant(&model));
    assert_eq!(constant.load().unwrap(), weights);
}

#[test]
fn a_large_file_keeps_the_weights_of_nodes_subgraphs_and_functions() {
    let (folder, weights) = (tempfile::tempdir().unwrap(), counting(&[8192]));
    let constant = || {
        let tensor = Some(stored("", &weights).into());
        let attribute =
            vec![proto::Attribute { name: bytes("value"), tensor, ..Default::default() }];
        proto::Node { attribute, ..node("w = Constant") }
    };
    let branch = || graph([constant()], "w");
    let choice =
        node("y = If c").subgraph("then_branch", branch()).subgraph("else_branch", branch());
    let yes = Tensor::from_integers(DType::Bool, &[], [1]).unwrap();
    let call = proto::Node { domain: bytes("local"), ..node("y = Weights") };
    let functions = vec![function("Weights", "", [constant()], "w")];
    let models = [
        branch().model(),
        graph([choice], "y").constant("c", yes).model(),
        proto::Model { functions, ..graph([call], "y").model() },
    ];
    for mut model in models {
        model.doc_string = vec![b' '; 16 << 20].into();
        let constant = output_constant(&save_and_load(&model, &folder.path().join("m")).unwrap());
        assert!(matches!(constant.origin(), Origin::File { .. }));
        assert_eq!(constant.load().unwrap(), weights);
    }
}

#[test]
fn a_large_file_that_is_damaged_is_refused() {
    let (path, weights) = (tempfile::NamedTempFile::new().unwrap(), counting(&[5 << 20]));
    let too_few = proto::Tensor { dims: vec![6 << 20], ..stored("w", &weights) };
    assert_refused(save_and_load(&holding(too_few), path.path()), &["bytes, not 20971520"]);
    path.as_file().set_len(19 << 20).unwrap();
    assert_refused(crate::load(path.path(), &Limits::default()), &["truncated"]);
}

#[cfg(unix)]
#[test]
fn external_data_is_found_beside_a_link_and_beyond_four_gigabytes() {
    use std::os::unix::fs::{FileExt, symlink};
    let (blobs, snapshot) = (tempfile::tempdir().unwrap(), tempfile::tempdir().unwrap());
    let (weights, offset) = (counting(&[8192]), 5 << 30);
    let model = holding(external(&weights, "data", offset));
    std::fs::write(blobs.path().join("a"), model.encode_to_vec()).unwrap();
    let data = std::fs::File::create(blobs.path().join("b")).unwrap();
    data.write_all_at(weights.bytes(), offset as u64).unwrap();
    symlink(blobs.path().join("a"), snapshot.path().join("model.onnx")).unwrap();
    symlink(blobs.path().join("b"), snapshot.path().join("data")).unwrap();
    let model = crate::load(&snapshot.path().join("model.onnx"), &Limits::default()).unwrap();
    assert_eq!(output_constant(&model).load().unwrap(), weights);
}

#[test]
fn external_data_must_be_whole_and_inside_the_folder() {
    let (folder, weights) = (tempfile::tempdir().unwrap(), counting(&[64]));
    let inner = folder.path().join("inner");
    std::fs::create_dir(&inner).unwrap();
    let outside = folder.path().join("outside");
    std::fs::write(&outside, weights.bytes()).unwrap();
    std::fs::write(inner.join("short"), &weights.bytes()[..100]).unwrap();
    std::fs::write(inner.join("pointer"), "version https://git-lfs.github.com/spec/v1\n").unwrap();
    let cases = [
        ("../outside", "outside the model's folder"),
        (outside.to_str().unwrap(), "outside the model's folder"),
        ("short", "truncated"),
        ("pointer", "Git LFS"),
        ("absent", "can't read"),
    ];
    for (location, phrase) in cases {
        let model = holding(external(&weights, location, 0));
        assert_refused(save_and_load(&model, &inner.join("m")), &["tensor w", phrase]);
    }
    assert_refused(holding(external(&weights, "data", 0)).load(), &["no folder"]);
}

#[test]
fn other_files_are_named_for_what_they_are() {
    let cases: [(&[u8], _); 5] = [
        (b"version https://git-lfs.github.com/spec/v1\noid sha256:00\nsize 1\n", "Git LFS"),
        (b"PK\x03\x04\0\0\x08\x08archive/data.pkl", "PyTorch checkpoint"),
        (b"\x80\x02\x8a\x0al\xfc\x9cF\xf9 j\xa8P\x19.", "PyTorch checkpoint"),
        (b"\x02\0\0\0\0\0\0\0{}", "safetensors"),
        (b"", "empty"),
    ];
    for (contents, phrase) in cases {
        assert_refused(crate::from_bytes(contents, None, &Limits::default()), &[phrase]);
    }
}

#[test]
fn a_file_that_is_cut_anywhere_is_refused() {
    let whole = holding(stored("w", &counting(&[3]))).encode_to_vec();
    for length in 1..whole.len() {
        assert_refused(
            crate::from_bytes(&whole[..length], None, &Limits::default()),
            &["truncated"],
        );
    }
}
