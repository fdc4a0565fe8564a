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
