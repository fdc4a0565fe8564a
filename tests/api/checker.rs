//! The checker's own verdicts.

use graphc::check::{check, end_to_end};
use graphc::{Options, Quantization};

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
        let report = check(&session, &inputs).unwrap();
        assert!(report.elements > 2 * 19 * 32 * 4 && report.unbounded == 0, "{report:?}");
        assert_eq!(report.has_jumps, expected.start > 0.0);
        let deviation = end_to_end(&session, &inputs, &report.outputs).unwrap()[0];
        assert!(expected.contains(&deviation.worst), "{deviation:?}");
    }
}
