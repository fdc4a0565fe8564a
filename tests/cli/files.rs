//! Tensor files. NumPy wrote `data/numpy.npz`, and the safetensors package the other sample.

use std::fs;

use crate::{Folder, assert_has, sample};

const ODD_NAME: &str = "../a \"b\"/é.npy";

const NUMPY_SAMPLE: [(&str, &str); 7] = [
    ("fortran", "i32[2, 3, 2]"),
    ("big", "f64[3]"),
    ("scalar", "i64[]"),
    ("flags", "bool[3]"),
    ("half", "f16[2]"),
    ("empty", "f32[0, 3]"),
    (ODD_NAME, "u64[1]"),
];

fn with_numpy_sample() -> Folder {
    let folder = Folder::with_identity(&NUMPY_SAMPLE);
    folder.write("in.npz", sample("numpy.npz"));
    folder
}

#[test]
fn reads_every_layout_that_numpy_writes() {
    assert_has(
        &with_numpy_sample().succeed("run model.gir --input in.npz"),
        &[
            "fortran i32[2, 3, 2] [0, 1, 2, 3, 4, 5, ..]",
            "big f64[3] [1.5, -2.0, 1e300]",
            "scalar i64[] [-7]",
            "flags bool[3] [true, false, true]",
            "half f16[2] [0.5, -65504.0]",
            "empty f32[0, 3] []",
            "é.npy\" u64[1] [18446744073709551615]",
        ],
    );
}

#[test]
fn both_formats_read_back_what_was_written() {
    let folder = with_numpy_sample();
    let first = folder.succeed("run model.gir --input in.npz --output a.safetensors");
    assert_eq!(first, folder.succeed("run model.gir --input a.safetensors"));

    let folder = Folder::with_identity(&NUMPY_SAMPLE[..NUMPY_SAMPLE.len() - 1]);
    let first = folder.succeed("run model.gir --seed 5 --output a.npz");
    assert_eq!(first, folder.succeed("run model.gir --input a.npz --output b.safetensors"));
    assert_eq!(first, folder.succeed("run model.gir --input b.safetensors --output b.NPZ"));
    assert_eq!(folder.read("a.npz"), folder.read("b.NPZ"));
}

#[test]
fn bf16_needs_safetensors_and_the_failure_loses_nothing() {
    let folder = Folder::with_identity(&[("brain", "bf16[2]"), ("count", "i64[2, 2]")]);
    folder.write("in.safetensors", sample("torch.safetensors"));
    let printed = folder.succeed("run model.gir -i in.safetensors -o out.safetensors");
    assert_has(&printed, &["brain bf16[2] [1.5, -3.0]", "count i64[2, 2] [1, 2, 3, 4]"]);
    assert_eq!(printed, folder.succeed("run model.gir -i out.safetensors"));

    folder.write("out.npz", "precious");
    folder.fail("run model.gir -o out.npz", 1, &["\"brain\" is bf16", ".safetensors"]);
    assert_eq!(folder.read("out.npz"), b"precious");
    assert_eq!(fs::read_dir(folder.path(".")).unwrap().count(), 4, "a draft was left behind");
}

#[test]
fn a_name_that_a_format_cannot_hold_is_refused() {
    let folder = Folder::with_identity(&[("a\0b", "f32[1]")]);
    folder.fail("run model.gir -o out.npz", 1, &["\"a\\0b\"", ".safetensors"]);
    folder.succeed("run model.gir -o out.safetensors");
    let folder = Folder::with_identity(&[("__metadata__", "f32[1]")]);
    folder.fail("run model.gir -o out.safetensors", 1, &["__metadata__ is reserved"]);
}

#[test]
fn damaged_files_are_named() {
    let folder = Folder::with_identity(&[("x", "f32[4]")]);
    for name in ["in.npz", "in.safetensors"] {
        folder.write_tensors(name, &[("x", "f32[4] [1, 2, 3, 4]")]);
        let whole = folder.read(name);
        for length in [0, 5, 30, whole.len() - 1] {
            folder.write(name, &whole[..length]);
            folder.fail(&format!("run model.gir -i {name}"), 1, &["can't read", name]);
        }
    }
}

#[test]
fn a_changed_element_fails_the_archives_checksum() {
    let folder = Folder::with_identity(&[("x", "u8[4]")]);
    folder.write_tensors("in.npz", &[("x", "u8[4] [201, 202, 203, 204]")]);
    let mut bytes = folder.read("in.npz");
    let start = bytes.windows(4).position(|four| four == [201, 202, 203, 204]).unwrap();
    bytes[start] = 0;
    folder.write("in.npz", bytes);
    folder.fail("run model.gir -i in.npz", 1, &["in.npz", "\"x\"", "checksum"]);
}

#[test]
fn a_header_cannot_claim_more_than_its_file_holds() {
    let folder = Folder::with_identity(&[("x", "f32[1]")]);
    for (entry, complaint) in [
        (r#""F32","shape":[1000000000],"data_offsets":[0,4]"#, "offsets of \"x\""),
        (r#""F32","shape":[1000000000],"data_offsets":[0,4000000000]"#, "4000000000 bytes, not 4"),
        (r#""F32","shape":[1],"data_offsets":[8,4]"#, "offsets of \"x\""),
        (r#""F8_E4M3","shape":[4],"data_offsets":[0,4]"#, "F8_E4M3"),
        (r#""F32","shape":[-1],"data_offsets":[0,4]"#, "header is damaged"),
    ] {
        let header = format!(r#"{{"x":{{"dtype":{entry}}}}}"#);
        let length = (header.len() as u64).to_le_bytes();
        folder.write("in.safetensors", [&length, header.as_bytes(), &[0; 4]].concat());
        folder.fail("run model.gir -i in.safetensors", 1, &[complaint]);
    }
}

#[cfg(unix)]
#[test]
fn an_output_keeps_its_link_and_its_permissions() {
    use std::os::unix::fs::{PermissionsExt, symlink};
    let folder = Folder::with_identity(&[("x", "f32[4]")]);
    folder.write("real.npz", "old");
    fs::set_permissions(folder.path("real.npz"), fs::Permissions::from_mode(0o640)).unwrap();
    symlink("real.npz", folder.path("link.npz")).unwrap();
    let printed = folder.succeed("run model.gir -o link.npz");
    assert!(folder.path("link.npz").is_symlink());
    assert_eq!(fs::metadata(folder.path("real.npz")).unwrap().permissions().mode() & 0o777, 0o640);
    assert_eq!(printed, folder.succeed("run model.gir -i real.npz"));
}
