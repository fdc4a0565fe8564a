#!/usr/bin/env bash
# Runs the tests under AddressSanitizer: scripts/sanitize.sh [--test NAME...]
# Only graphc's own crates are instrumented, so the others need no second build.
set -euo pipefail

# Cargo calls this script again in place of rustc.
if [ -n "${GRAPHC_WRAPS_RUSTC:-}" ]; then
  RUSTC_BOOTSTRAP=1 exec "$@" -Zsanitizer=address
fi

RUSTC_WORKSPACE_WRAPPER=$(realpath "$0")
export RUSTC_WORKSPACE_WRAPPER GRAPHC_WRAPS_RUSTC=1
export ASAN_OPTIONS=allocator_may_return_null=1:quarantine_size_mb=8
# The sanitizer's own mappings are beyond the limit that the skipped test sets.
cargo test --no-fail-fast "${@:---tests}" -- --skip running_out_of_memory
