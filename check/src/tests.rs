//! The checker rejects a wrong pass and a wrong step.

use graphc_driver::{Host, Level, compile};
use graphc_ir::{Function, Limits, Op, text};
use graphc_passes::Pass;
use graphc_runtime::{Pool, WeightStore, Workspace};

use super::*;

const SOURCE: &str = "gir 1
    input x : f32[2, 3]
    %w = constant f32[3, 2] [1.0, 2.0, 3.0, 4.0, 5.0, 6.0]
    %sums = matmul(%x, %w)
    %y = add(%sums, 0.25) @\"bias\"
    output y = %y";

static X: [f32; 6] = [1.0, 0.5, 0.25, 2.0, 1.5, 1.0];

#[test]
fn a_pass_that_changes_a_result_is_named() {
    let subtracts = Pass {
        name: "careless",
        summary: "",
        is_required: true,
        run: |graph, _| {
            graph.rebuild(|b, value, replaced| match graph[value].op {
                Op::Map(Function::Add, _) => {
                    b.map(Function::Sub, &replaced.of(&graph[value].operands))
                }
                _ => b.copy(graph, value, replaced),
            })
        },
    };
    let graph = text::parse(SOURCE, None, Limits::default()).unwrap();
    let (x, settings) = (Tensor::from_slice(&[2, 3], &X).unwrap(), settings());
    let given = (&[x][..], &Sizes::new());
    let error = passes::judge(&graph, &[subtracts], &settings, given, &mut Report::default());
    let message = error.unwrap_err().to_string();
    assert!(
        message.contains("the pass careless changes the f32[2, 2] add of \"bias\""),
        "{message}"
    );
    assert!(message.contains("element [0, 0] is 3.5, and should be 4.0"), "{message}");
}

fn settings() -> Settings {
    Settings::new(graphc_kernels::target(&graphc_kernels::host_isas(), Default::default()))
}

#[test]
fn a_step_that_is_off_by_a_hundred_thousandth_is_named() {
    let (settings, store, pool) = (&settings(), &WeightStore::default(), &Pool::new(1));
    let graph = text::parse(SOURCE, None, Limits::default()).unwrap();
    let artifact = compile(graph, settings, Level::Code).unwrap();
    let executable = artifact.load(Host::new(settings, store, pool));
    let executable = executable.unwrap().unwrap();

    // The judge is shown other inputs than the step gets, so that it seems to be a little off.
    let (mut judge, sizes, mut y) = (Judge::new(settings), Sizes::new(), [0.0_f32; 4]);
    let shown = Tensor::from_slice(&[2, 3], &X.map(|x| x * 1.000_01)).unwrap();
    judge.segment(&artifact, true, vec![shown], &sizes).unwrap();
    let ports = (&[X.as_ptr().expose_provenance()][..], &[y.as_mut_ptr().expose_provenance()][..]);
    let mut observer = |index, snapshot: &Snapshot| judge.step(&executable, index, snapshot);
    // SAFETY: the plan has no symbols, and the ports have its types and are not otherwise in use.
    let outcome = unsafe {
        executable.run(&mut Workspace::default(), &sizes, ports, pool, Some(&mut observer))
    };
    let message = outcome.unwrap_err().to_string();
    assert!(message.contains("step 0 (gemm [2, 3, 2]"), "{message}");
    assert!(message.contains("element [0, 0] is 4.0, and should be 4.00003"), "{message}");
}
