//! Whatever happens to a model's files after it is loaded, no run gets other weights.

use std::fs::{self, File};
use std::path::PathBuf;
use std::time::SystemTime;

use graphc::{Model, Options, Result, Session, Tensor};
use tempfile::TempDir;

use crate::floats;

/// A matmul whose weights are all 2, in a file of several blocks.
struct Files {
    folder: TempDir,
    model: Model,
}

impl Files {
    fn new() -> Self {
        let folder = tempfile::tempdir().unwrap();
        // Each session packs them anew, since none is kept alive.
        let source = "gir 1
            input x : f32[1, 256]
            %w = constant f32[256, 256] file(\"w.bin\", 0)
            %y = matmul(%x, %w)
            output y = %y";
        fs::write(folder.path().join("model.gir"), source).unwrap();
        fs::write(folder.path().join("w.bin"), Self::weights(2.0)).unwrap();
        Self { model: Model::load(folder.path().join("model.gir")).unwrap(), folder }
    }

    /// The weights, with another last one.
    fn weights(last: f32) -> Vec<u8> {
        [2.0_f32.to_le_bytes().repeat(256 * 256 - 1), last.to_le_bytes().into()].concat()
    }

    fn path(&self) -> PathBuf {
        self.folder.path().join("w.bin")
    }

    fn set_time(&self, time: SystemTime) {
        File::options().write(true).open(self.path()).unwrap().set_modified(time).unwrap();
    }

    fn session(&self) -> Session {
        Session::new(&self.model, &Options::new()).unwrap()
    }
}

fn last_sum(session: &Session) -> Result<f32> {
    let x = Tensor::new(&[1, 256], &[1.0_f32; 256])?;
    Ok(floats(&session.run(&[("x", x.view())])?["y"])[255])
}

#[track_caller]
fn assert_changed(outcome: Result<f32>) {
    let error = outcome.unwrap_err();
    assert!(error.to_string().contains("changed after the model was loaded"), "{error}");
}

#[test]
fn a_file_may_be_deleted_renamed_linked_or_replaced() {
    let changes: [fn(PathBuf, PathBuf) -> std::io::Result<()>; 4] = [
        |path, _| fs::remove_file(path),
        fs::rename,
        fs::hard_link,
        |path, new| fs::write(&new, Files::weights(3.0)).and_then(|()| fs::rename(new, path)),
    ];
    for change in changes {
        let files = Files::new();
        change(files.path(), files.folder.path().join("other")).unwrap();
        assert_eq!(last_sum(&files.session()).unwrap(), 512.0);
    }
}

#[test]
fn weights_that_were_read_once_outlive_a_touch_and_a_copy_of_themselves() {
    let files = Files::new();
    last_sum(&files.session()).unwrap();
    files.set_time(SystemTime::UNIX_EPOCH);
    assert_eq!(last_sum(&files.session()).unwrap(), 512.0);
    fs::write(files.path(), Files::weights(2.0)).unwrap();
    assert_eq!(last_sum(&files.session()).unwrap(), 512.0);
}

#[test]
fn a_file_that_is_cut_short_fails_only_new_compilations() {
    let (files, other) = (Files::new(), Files::new());
    let compiled = files.session();
    last_sum(&compiled).unwrap();
    [&files, &other].iter().for_each(|files| fs::write(files.path(), [0; 100]).unwrap());
    assert_eq!(last_sum(&compiled).unwrap(), 512.0);
    assert_changed(last_sum(&other.session()));
}

#[cfg(unix)]
#[test]
fn other_weights_are_noticed_though_the_file_keeps_its_time() {
    use std::os::unix::fs::MetadataExt;
    for was_read in [false, true] {
        let files = Files::new();
        if was_read {
            last_sum(&files.session()).unwrap();
        }
        let (time, ticks) = (files.path().metadata().unwrap().modified().unwrap(), || {
            files.path().metadata().map(|file| (file.ctime(), file.ctime_nsec())).unwrap()
        });
        // Some file systems have a coarse clock.
        let before = ticks();
        while ticks() == before {
            fs::write(files.path(), Files::weights(3.0)).unwrap();
            files.set_time(time);
        }
        assert_changed(last_sum(&files.session()));
    }
}
