//! What an observer may read between two steps.

use graphc_driver::{Host, Level, compile};
use graphc_ir::{Limits, Sizes, text};
use graphc_passes::Settings;
use graphc_plan::machine::{Caches, Isa};
use graphc_runtime::{Executable, Pool, Snapshot, WeightStore, Workspace};

fn negation(length: usize) -> Executable {
    let settings = Settings::new(graphc_kernels::target(&[Isa::Reference], Caches::default()));
    let source = format!("gir 1\ninput x : f32[{length}]\n%y = neg(%x)\noutput y = %y");
    let graph = text::parse(&source, None, Limits::default()).unwrap();
    let (store, pool) = (&WeightStore::default(), &Pool::new(1));
    let host = Host::new(&settings, store, pool);
    compile(graph, &settings, Level::Code).unwrap().load(host).unwrap().unwrap()
}

#[test]
fn a_snapshot_serves_only_its_own_step() {
    let (running, longer) = (negation(2), negation(4096));
    let (x, mut y) = ([1.0_f32, -2.0], [0.0_f32; 2]);
    let (inputs, outputs) =
        ([x.as_ptr().expose_provenance()], [y.as_mut_ptr().expose_provenance()]);
    let mut seen = Vec::new();
    let mut observer = |step: usize, snapshot: &Snapshot| {
        assert!(longer.results(step, snapshot).is_err());
        seen = running.results(step, snapshot)?[0].1.to_floats()?;
        Ok(())
    };
    let (workspace, pool) = (&mut Workspace::default(), &Pool::new(1));
    // SAFETY: the plan has no symbols, and each port is two f32s that nothing else touches.
    unsafe {
        running.run(workspace, &Sizes::new(), (&inputs, &outputs), pool, Some(&mut observer))
    }
    .unwrap();
    assert_eq!(seen, [-1.0, 2.0]);
}
