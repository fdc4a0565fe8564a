//! The checker rejects a wrong pass and a wrong step.

use graphc_ir::{Function, Limits, Op, text};
use graphc_passes::Pass;

use super::*;
use crate::Model;

const SOURCE: &str = "gir 1
    input x : f32[2, 3]
    %w = constant f32[3, 2] [1.0, 2.0, 3.0, 4.0, 5.0, 6.0]
    %sums = matmul(%x, %w)
    %y = add(%sums, 0.25) @\"bias\"
    output y = %y";

const X: [f32; 6] = [1.0, 0.5, 0.25, 2.0, 1.5, 1.0];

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
    let (x, settings) =
        (Tensor::from_slice(&[2, 3], &X).unwrap(), Options::new().settings().unwrap());
    let given = (&[x][..], &Sizes::new());
    let error = passes::judge(&graph, &[subtracts], &settings, given, &mut Report::default());
    let message = error.unwrap_err().to_string();
    assert!(
        message.contains("the pass careless changes the f32[2, 2] add of \"bias\""),
        "{message}"
    );
    assert!(message.contains("element [0, 0] is 3.5, and should be 4.0"), "{message}");
}

/// Shows the judge other inputs than the steps get, so that those seem to be a little off.
struct Misled<'a>(Judge<'a>);

impl Watcher for Misled<'_> {
    fn stage(&mut self, compiled: &Compiled, _: &[TensorView], sizes: &Sizes) -> Result<()> {
        let other = X.map(|x| x * 1.000_01);
        self.0.stage(compiled, &[TensorView::new(&[2, 3], &other)?], sizes)
    }

    fn step(&mut self, compiled: &Compiled, index: usize, snapshot: &Snapshot) -> Result<()> {
        self.0.step(compiled, index, snapshot)
    }
}

#[test]
fn a_step_that_is_off_by_a_hundred_thousandth_is_named() {
    let session = Session::new(&Model::from_gir(SOURCE).unwrap(), &Options::new()).unwrap();
    let inputs = [("x", TensorView::new(&[2, 3], &X).unwrap())];
    let outcome = session.run_watched(&inputs, Some(&mut Misled(Judge::new(&session))));
    let message = outcome.unwrap_err().to_string();
    assert!(message.contains("step 0 (gemm [2, 3, 2]"), "{message}");
    assert!(message.contains("element [0, 0] is 4.0, and should be 4.00003"), "{message}");
}
