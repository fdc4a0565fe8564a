//! The loops that are generated for each kind of nest. `INSTA_UPDATE=always` accepts a change.

use graphc_codegen::{Listing, listing};
use graphc_ir::{Limits, text};
use graphc_lower::lower;
use graphc_passes::{Context, PASSES, Settings, optimise};
use graphc_plan::machine::{Caches, Isa};

/// The CLIF of a graph on the reference kernels, which is the same on every host.
fn clif(source: &str) -> String {
    let settings = Settings::new(graphc_kernels::target(&[Isa::Reference], Caches::default()));
    let context = &mut Context::new(&settings);
    let graph = text::parse(source, None, Limits::default()).unwrap();
    let graph = optimise(graph, PASSES, context, |_, _| Ok(())).unwrap();
    let clif = listing(&lower(&graph, context).unwrap(), Listing::Clif).unwrap();
    let conventions = [" system_v", " apple_aarch64", " windows_fastcall"];
    conventions.iter().fold(clif, |clif, convention| clif.replace(convention, ""))
}

#[test]
fn product() {
    insta::assert_snapshot!(clif(
        "gir 1
        input x : f32[24, 16]
        %w = constant f32[16, 64] random(1, -1.0, 1.0)
        %y = matmul(%x, %w)
        output y = %y"
    ));
}

#[test]
fn rows() {
    insta::assert_snapshot!(clif(
        "gir 1
        dim rows = 40
        input x : f32[rows, 96]
        %twice = add(%x, %x)
        %y = softmax(%twice)
        output y = %y"
    ));
}

#[test]
fn attention() {
    insta::assert_snapshot!(clif(
        "gir 1
        input x : f32[1, 2, 16, 16]
        %y = attention(%x, %x, %x, scale=0.25)
        output y = %y"
    ));
}
