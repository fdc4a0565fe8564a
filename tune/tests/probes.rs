//! Probes must raise the questions that they are made from. No time is judged here.

use graphc_heuristics::{Question, Topic};
use graphc_kernels::{host_caches, host_isas};
use graphc_tune::{Matmul, Probe, RowOp, Stopwatch};

#[test]
fn a_question_rebuilds_the_probe_that_raised_it() {
    let target = graphc_kernels::target(&host_isas(), host_caches());
    let stopwatch = Stopwatch::new(&target);
    let matmul = |[activation_bits, weight_bits, result_bits]: [usize; 3], is_batched: bool| {
        Probe::Matmul(Matmul {
            batch: if is_batched { 3 } else { 1 },
            m: 101,
            k: 320,
            n: 131,
            activation_bits,
            weight_bits,
            result_bits,
            constant_weights: !is_batched,
            copies_input: is_batched,
            copies_output: is_batched,
            aligns_output: weight_bits == 32,
        })
    };
    let types = [[32, 32, 32], [32, 16, 16], [32, 8, 32], [32, 4, 32], [8, 8, 8], [16, 16, 32]];
    let topics = [Topic::PadMm, Topic::GemmBlocking];
    let mut cases: Vec<_> = itertools::iproduct!(types.map(|x| matmul(x, false)), topics).collect();
    // A quantised matmul is never padded.
    cases.retain(|(probe, topic)| {
        let is_quantized =
            matches!(probe, Probe::Matmul(it) if it.activation_bits == 32 && it.weight_bits <= 8);
        !is_quantized || *topic != Topic::PadMm
    });
    cases.extend([[32, 32, 32], [8, 8, 32]].map(|bits| (matmul(bits, true), Topic::PadMm)));
    // This question gives only the outline of a step, which is all there is to a plain one.
    cases.push((matmul([32, 32, 32], false), Topic::Threads));
    let norm = Probe::Rows { rows: 64, width: 100, op: RowOp::Norm { centered: false } };
    cases.extend((target.isa.lanes() > 1).then_some((norm, Topic::NormStrategy)));

    for (probe, topic) in cases {
        let ask = |probe: &Probe| stopwatch.ask(probe, topic, 2).unwrap().expect("it is asked");
        let question = ask(&probe);
        let again = ask(&Probe::of(&question).unwrap());
        assert_eq!(again, question, "{probe:?}");
        let may_order_sums = matches!(topic, Topic::PadMm | Topic::NormStrategy);
        assert_eq!(question.feature("threads").is_none(), may_order_sums);
    }
}

#[test]
fn empty_and_huge_cases_are_not_timed() {
    for rows in [0, i64::MAX] {
        let features = [("width", 64), ("rows", rows), ("centered", 1)];
        assert!(Probe::of(&Question::new(Topic::NormStrategy, features, ["scalar"])).is_none());
    }
}
