//! Models that ask for more memory than there is.

use crate::Folder;
use crate::onnx::{field, integer, with_weight};

const TERA: u64 = 1 << 40;

#[test]
fn a_small_onnx_file_that_asks_for_terabytes_is_refused() {
    let folder = Folder::with_model("");
    let (floats, count) =
        (integer(2, 1), [integer(1, 1), integer(2, 7), integer(7, TERA)].concat());
    let entry = field(13, &[&field(1, &[b"location"]), &field(2, &[b"model.onnx"])]);
    for (model, complaint) in [
        (with_weight("Add", &[&integer(1, TERA), &floats]), "4398046511104 bytes, not 0"),
        (with_weight("Add", &[&integer(1, TERA), &floats, &entry, &integer(14, 1)]), "truncated"),
        (with_weight("Add", &[&integer(1, TERA), &integer(1, TERA), &floats]), "too large"),
        (with_weight("Expand", &[&count]), "the limit is"),
        (with_weight("Tile", &[&count]), "the limit is"),
    ] {
        folder.write("model.onnx", model);
        for command in ["run", "run --interpret", "check", "bench"] {
            folder.fail(&format!("{command} model.onnx --dim batch=1"), 1, &[complaint]);
        }
    }
}

/// Each limit on its data stops the command at another allocation.
#[cfg(target_os = "linux")]
#[test]
fn running_out_of_memory_is_an_error_wherever_it_happens() {
    use std::os::unix::process::CommandExt;
    if !crate::runner().is_empty() {
        // The limit would fall on the emulator.
        return;
    }
    let folder = Folder::with_model(
        "gir 1\ninput x : f32[1, 1]\n%a = pad(%x, 1.0, after=[1023, 1023])
        %y = sqrt(%a)\noutput y = %y",
    );
    let fits = |command: &str, megabytes: u64| {
        let limit = libc::rlimit { rlim_cur: megabytes << 20, rlim_max: megabytes << 20 };
        let mut command = folder.command(&format!("{command} model.gir --threads 1"));
        // SAFETY: `setrlimit` may be called between `fork` and `exec`, and only reads `limit`.
        unsafe { command.pre_exec(move || Ok(_ = libc::setrlimit(libc::RLIMIT_DATA, &limit))) };
        let output = command.output().unwrap();
        let message = String::from_utf8_lossy(&output.stderr);
        let is_reported = output.status.code() == Some(1) && message.contains("out of memory");
        assert!(output.status.success() || is_reported, "{megabytes} MB: {message}");
        output.status.success()
    };
    for command in ["run", "run --interpret", "check"] {
        let enough = (4..1000).step_by(6).position(|megabytes| fits(command, megabytes));
        assert!(enough.is_some_and(|tries| tries > 0), "{command}: {enough:?}");
    }
}
