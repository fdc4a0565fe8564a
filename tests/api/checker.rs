//! The checker's own verdicts.

use graphc::internal::{check, end_to_end};
use graphc::{Model, Options, Quantization, Session, Tensor};
use graphc_check::{Deviation, Report};

use crate::common::tokens;
use crate::session;

#[test]
fn it_bounds_every_element_of_a_transformer_and_measures_what_quantising_costs() {
    let tokens = tokens(2, 19, 0);
    let inputs = [("tokens", tokens.view())];
    let cases =
        [(Options::new(), 0.0..1e-5), (Options::new().quantize(Quantization::W8A8), 1e-4..0.05)];
    for (options, expected) in cases {
        let session = session(false, options);
        let (report, outputs) = check(&session, &inputs).unwrap();
        assert!(report.elements > 2 * 19 * 32 * 4 && report.unbounded == 0, "{report:?}");
        let deviation = end_to_end(&session, &inputs, &outputs).unwrap()[0];
        assert!(expected.contains(&deviation.worst), "{deviation:?}");
    }
}

fn report_on(source: &str) -> Report {
    let session = Session::new(&Model::from_gir(source).unwrap(), &Options::new()).unwrap();
    let x = Tensor::new(&[4], &[0.5_f32, -1.5, 2.5, 0.0]).unwrap();
    check(&session, &[("x", x.view())]).unwrap().0
}

#[test]
fn each_output_is_judged_by_its_own_ancestry() {
    let report = report_on(
        "gir 1
        input x : f32[4]
        %smooth = exp(%x)
        %steps = floor(%smooth)
        %half = cast(%smooth, to=f16)
        %mask = less(%x, 1.0)
        %masked = select(%mask, %smooth, 0.0)
        output steps = %steps
        output smooth = %smooth
        output half = %half
        output masked = %masked
        output mask = %mask",
    );
    let verdict = |output: usize, worst: f64| {
        let off = |at| Deviation { worst: if at == output { worst } else { 0.0 }, typical: 0.0 };
        report.judge(&(0..5).map(off).collect::<Vec<_>>()).is_ok()
    };
    assert_eq!(
        [0, 1, 2, 3, 4].map(|output| verdict(output, 0.5)),
        [true, false, false, false, false]
    );
    assert_eq!([1, 2, 3, 4].map(|output| verdict(output, 1.5e-3)), [false, true, false, false]);
    assert_eq!([1, 3, 4].map(|output| verdict(output, 1e-4)), [true, true, false]);
}

#[test]
fn it_follows_a_cache_that_grows_in_place() {
    let session = session(true, Options::new().carry("present.*", "past.*"));
    let past: Vec<_> = (0..2 * 2 * 3 * 16).map(|index| (index % 7) as f32 / 7.0).collect();
    let (past, tokens) = (Tensor::new(&[2, 2, 3, 16], &past).unwrap(), tokens(2, 2, 0));
    let inputs =
        [("tokens", tokens.view()), ("past.keys", past.view()), ("past.values", past.view())];
    let (_, outputs) = check(&session, &inputs).unwrap();
    assert_eq!(outputs["present.keys"].shape(), [2, 2, 5, 16]);
    let deviations = end_to_end(&session, &inputs, &outputs).unwrap();
    assert!(deviations.len() == 3 && deviations.iter().all(|x| x.worst < 1e-5), "{deviations:?}");
}
