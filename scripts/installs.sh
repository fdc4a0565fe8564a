#!/usr/bin/env bash
# Installs the last commit in each way that the manual offers, outside the checkout, and runs a
# model with each: scripts/installs.sh [git|crates|library|wheel|pip-git]...
set -euo pipefail
checkout=$(realpath "$(dirname "$0")/..")
url=file://$checkout
model=$checkout/examples/transformer.gir
work=$(mktemp -d)
trap 'rm -rf "$work"' EXIT
# The installs share their builds of dependencies.
export CARGO_TARGET_DIR=$work/target
cd "$work"
git clone -q "$url" clone

install_git() {
  cargo install --locked --git "$url" --root from-git graphc
  from-git/bin/graphc check "$model"
}

install_crates() {
  (cd clone && cargo package --workspace --no-verify)
  mkdir crates
  for crate in "$CARGO_TARGET_DIR"/package/*.crate; do tar -xzf "$crate" -C crates; done
  # The unpacked crates stand in for a registry.
  local patches=() folder name
  for folder in "$PWD"/crates/graphc-{codegen,heuristics,ir,kernels,onnx,passes,runtime}-*; do
    name=$(basename "${folder%-*}")
    patches+=(--config "patch.crates-io.$name.path='$folder'")
  done
  cargo install "${patches[@]}" --path crates/graphc-[0-9]* --root from-crates
  from-crates/bin/graphc check "$model"
}

install_library() {
  cargo new -q user
  (cd user && cargo add graphc --git "$url" --no-default-features)
  cat >user/src/main.rs <<'RUST'
use graphc::{Model, Options, Session, TensorView};

fn main() -> graphc::Result<()> {
    let session = Session::new(&Model::load("double.gir")?, &Options::new())?;
    let outputs = session.run(&[("x", TensorView::new(&[2], &[1.0_f32, 2.0])?)])?;
    assert_eq!(outputs["y"].as_slice::<f32>()?, [2.0, 4.0]);
    Ok(())
}
RUST
  cargo run --manifest-path user/Cargo.toml
}

# run_in_python VENV PACKAGE
run_in_python() {
  python3 -m venv "$1"
  "$1/bin/pip" install -q "$2"
  "$1/bin/python" -c '
import graphc
(y,) = graphc.InferenceSession("double.gir").run(None, {"x": [1.0, 2.0]})
assert y.tolist() == [2.0, 4.0]'
}

install_wheel() {
  python3 -m venv builder
  builder/bin/pip install -q maturin
  (cd clone && ../builder/bin/maturin build --release --out ../wheels)
  run_in_python from-wheel wheels/*.whl
}

install_pip-git() {
  run_in_python from-pip-git "git+$url"
}

printf 'gir 1\ninput x : f32[2]\n%%y = add(%%x, %%x)\noutput y = %%y\n' >double.gir
for kind in ${@:-git crates library wheel pip-git}; do
  "install_$kind"
  echo "== $kind passed after $SECONDS s"
done
