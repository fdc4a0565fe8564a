//! Names this build in `GRAPHC_BUILD`, so that a disk cache never gives it another's weights.

use std::hash::{DefaultHasher, Hash, Hasher};
use std::path::Path;
use std::{env, fs, io};

/// The crates that decide a packed weight's bytes. A published crate has none of them beside it,
/// and its version names them.
const MAKERS: [&str; 9] =
    ["codegen", "driver", "heuristics", "ir", "kernels", "lower", "passes", "plan", "runtime"];

fn hash_tree(path: &Path, hasher: &mut DefaultHasher) -> io::Result<()> {
    if !path.is_dir() {
        return fs::read(path).map(|bytes| bytes.hash(hasher));
    }
    let entries = fs::read_dir(path)?.map(|entry| Ok(entry?.path()));
    let mut paths = entries.collect::<io::Result<Vec<_>>>()?;
    paths.retain(|path| path.is_dir() || path.extension().is_some_and(|it| it == "rs"));
    paths.sort();
    paths.iter().try_for_each(|path| hash_tree(path, hasher))
}

fn main() -> io::Result<()> {
    let mut hasher = DefaultHasher::new();
    let sources = MAKERS.map(|name| format!("{name}/src"));
    for path in sources.iter().map(Path::new).chain([Path::new("Cargo.lock")]) {
        if path.exists() {
            println!("cargo::rerun-if-changed={}", path.display());
            hash_tree(path, &mut hasher)?;
        }
    }
    // Keys are made with `Hash`, whose output may differ between compilers.
    let rustc = env::var_os("RUSTC").expect("Cargo sets it");
    std::process::Command::new(rustc).arg("--version").output()?.stdout.hash(&mut hasher);
    let version = env!("CARGO_PKG_VERSION");
    println!("cargo::rustc-env=GRAPHC_BUILD={version}-{:016x}", hasher.finish());
    Ok(())
}
