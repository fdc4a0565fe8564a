//! Which files a model may read.

use std::fs;

use crate::onnx::{field, integer, with_weight};
use crate::{Folder, assert_has};

const WEIGHT: [u8; 4] = 1000.0_f32.to_le_bytes();

/// A model in each format that takes the greater of `x` and the f32 in the file `location`.
fn models(location: &str) -> [(&'static str, Vec<u8>); 2] {
    let entry = field(13, &[&field(1, &[b"location"]), &field(2, &[location.as_ref()])]);
    let gir = format!(
        "gir 1\ndim batch = 1\ninput x : f32[batch]\n%w = constant f32[] file({location:?}, 0)
        %y = max(%x, %w)\noutput y = %y"
    );
    let onnx = with_weight("Max", &[&integer(2, 1), &entry, &integer(14, 1)]);
    [("model.onnx", onnx), ("model.gir", gir.into())]
}

#[test]
fn only_files_under_the_models_folder_are_read() {
    let folder = Folder::with_model("");
    fs::create_dir_all(folder.path("inner/deep")).unwrap();
    for name in ["outside", "inner/beside", "inner/deep/below"] {
        folder.write(name, WEIGHT);
    }
    let [outside, beside] = ["outside", "inner/beside"].map(|name| folder.path(name));
    let run = |(name, contents): (&str, Vec<u8>)| {
        folder.write(&format!("inner/{name}"), contents);
        format!("run inner/{name} --dim batch=1")
    };
    for model in ["beside", "./beside", "deep/below"].into_iter().flat_map(models) {
        assert_has(&folder.succeed(&run(model)), &["[1000.0]"]);
    }
    let climbing = ["../outside", "./../outside", "deep/../../outside", "../inner/beside", ".."];
    let absolute = [&outside, &beside].map(|path| path.to_str().unwrap());
    for model in climbing.into_iter().chain(absolute).flat_map(models) {
        folder.fail(&run(model), 1, &["outside the model's folder"]);
    }
    // The working directory has this file, and the model's folder does not.
    for (location, complaint) in [("outside", "can't read"), ("deep", "not a file")] {
        for model in models(location) {
            folder.fail(&run(model), 1, &[complaint]);
        }
    }
}

#[cfg(unix)]
#[test]
fn a_hugging_face_cache_loads_from_any_working_directory() {
    use std::os::unix::fs::symlink;
    let folder = Folder::with_model("");
    for name in ["blobs", "snapshots/x"] {
        fs::create_dir_all(folder.path(name)).unwrap();
    }
    let files = models("model.data").into_iter().chain([("model.data", WEIGHT.into())]);
    for (hash, (name, contents)) in files.enumerate() {
        folder.write(&format!("blobs/{hash}"), contents);
        symlink(format!("../../blobs/{hash}"), folder.path("snapshots/x").join(name)).unwrap();
    }
    let ways = [
        (folder.path("snapshots/x"), "".into()),
        (folder.path("."), "snapshots/x".into()),
        (folder.path("blobs"), "../snapshots/x".into()),
        (std::env::temp_dir(), folder.path("snapshots/x")),
    ];
    for ((start, way), name) in itertools::iproduct!(&ways, ["model.onnx", "model.gir"]) {
        let mut command = folder.command("run --dim batch=1");
        let [printed, _] = Folder::finish(command.arg(way.join(name)).current_dir(start), 0);
        assert_has(&printed, &["[1000.0]"]);
    }
}

#[cfg(unix)]
#[test]
fn a_link_out_of_the_models_folder_is_refused() {
    use std::os::unix::fs::symlink;
    let folder = Folder::with_model("");
    fs::create_dir(folder.path("inner")).unwrap();
    folder.write("secret", WEIGHT);
    symlink("../secret", folder.path("inner/file")).unwrap();
    symlink("..", folder.path("inner/up")).unwrap();
    for (name, contents) in ["file", "up/secret"].into_iter().flat_map(models) {
        folder.write(&format!("inner/{name}"), contents);
        folder.fail(&format!("run inner/{name} --dim batch=1"), 1, &["outside the model's folder"]);
    }
}

#[cfg(unix)]
#[test]
fn no_command_writes_over_a_file_that_it_reads() {
    let folder = Folder::with_model("");
    folder.write("weights.npz", WEIGHT);
    models("weights.npz").into_iter().for_each(|(name, contents)| folder.write(name, contents));
    folder.write_tensors("x.npz", &[("x", "f32[1] [1]")]);
    folder.write("trees.json", "{}");
    std::os::unix::fs::symlink("x.npz", folder.path("soft.npz")).unwrap();
    fs::hard_link(folder.path("x.npz"), folder.path("hard.npz")).unwrap();
    let contents = || ["model.onnx", "weights.npz", "x.npz", "trees.json"].map(|x| folder.read(x));
    let before = contents();
    for command in [
        "bench model.onnx -i x.npz --trace ./model.onnx",
        "bench model.onnx -i x.npz --heuristic trees.json --trace trees.json",
        "run model.onnx -i x.npz -o x.npz",
        "run model.onnx -i x.npz -o soft.npz",
        "run model.onnx -i soft.npz -o hard.npz",
        "run model.onnx -i x.npz -o weights.npz",
        "run model.gir -i x.npz -o weights.npz",
        "tune collect model.onnx -i x.npz -o weights.npz",
    ] {
        folder.fail(command, 1, &["is an input, and would be overwritten"]);
        assert_eq!(contents(), before);
    }
}
