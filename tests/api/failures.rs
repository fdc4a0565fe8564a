//! Bad input gets an error, and leaves the session as good as before.

use std::fs;

use graphc::internal::are_identical;
use graphc::{DType, ErrorKind, Limits, Model, Options, Result, Session, Tensor};

use crate::common::{WIDTH, tokens};
use crate::{run, session};

#[test]
fn a_session_outlives_its_failed_runs() {
    let (session, good) = (session(false, Options::new().threads(2)), tokens(4, 200, 0));
    let expected = run(&session, &good);
    let mut elements = good.as_slice::<i64>().unwrap().to_vec();
    for index in [50, -51, i64::MAX, i64::MIN] {
        elements[777] = index;
        let bad = Tensor::new(good.shape(), &elements).unwrap();
        let error = session.run(&[("tokens", bad.view())]).unwrap_err();
        assert!(error.to_string().contains(&format!("index {index} is out of range")), "{error}");
    }
    let mut short = Tensor::zeros(DType::F32, &[4, 199, WIDTH]).unwrap();
    let errors = [
        session.run(&[]).map(drop),
        session.run(&[("tokens", good.view()), ("tokens", good.view())]).map(drop),
        session.run(&[("tokens", expected.view())]).map(drop),
        session.run_only(&["z"], &[("tokens", good.view())]).map(drop),
        session.run_into(&[("tokens", good.view())], &mut [("y", short.view_mut().unwrap())]),
    ];
    assert_eq!(errors.map(|outcome| outcome.unwrap_err().kind()), [ErrorKind::Input; 5]);
    assert!(are_identical(&run(&session, &good), &expected));
}

/// Runs a graph whose input is `x : f32[1, 1]`.
fn run_within(limits: Limits, body: &str, interprets: bool) -> Result<()> {
    let file = tempfile::Builder::new().suffix(".gir").tempfile().unwrap();
    fs::write(&file, format!("gir 1\ninput x : f32[1, 1]\n{body}\noutput y = %y")).unwrap();
    let model = Model::load_with_limits(&file, limits)?;
    let x = Tensor::zeros(DType::F32, &[1, 1])?;
    Session::new(&model, &Options::new().interpret(interprets))?.run(&[("x", x.view())]).map(drop)
}

/// Graphs that need a square of this side: as an output, in the arena, as a weight, and on the way
/// to a weight.
fn squares(side: usize) -> [String; 4] {
    let square = format!("[{side}, {side}]");
    let random = format!("%w = constant f32{square} random(1, 0.0, 1.0)");
    [
        format!("%y = broadcast(%x, shape={square})"),
        format!("%a = pad(%x, 0.0, after={square})\n%y = reduce_sum(%a, axes=[0, 1])"),
        format!("{random}\n%a = broadcast(%x, shape=[1, {side}])\n%y = matmul(%a, %w)"),
        format!("{random}\n%a = reduce_sum(%w, axes=[0, 1])\n%y = add(%a, %x)"),
    ]
}

#[test]
fn a_small_file_that_asks_for_too_much_memory_gets_an_error() {
    let mut small = Limits::default();
    small.memory = 1 << 20;
    for interprets in [false, true] {
        for (limits, side) in
            [(Limits::default(), 1 << 20), (Limits::default(), 1 << 40), (small, 600)]
        {
            for body in squares(side) {
                let kind = run_within(limits, &body, interprets).map_err(|error| error.kind());
                assert_eq!(kind, Err(ErrorKind::Limit), "{body}");
            }
        }
        squares(100).iter().for_each(|body| run_within(small, body, interprets).unwrap());
    }
}

#[test]
fn an_empty_tensor_takes_no_time_however_long_its_other_axes_are() {
    let bodies = [
        "%y = exp(%a)",
        "%y = softmax(%a)",
        "%y = scan_sum(%a, axis=2)",
        "%b = constant f32[0, 0] []\n%y = matmul(%a, %b)",
        "%b = reshape(%a, shape=[8000000, 1, 8000000, 0])\n%y = attention(%b, %b, %b, scale=1.0)",
    ];
    for (body, interprets) in itertools::iproduct!(bodies, [false, true]) {
        let empty = "%e = slice(%x, counts=[1, 0])
            %f = reshape(%e, shape=[1, 1, 0])
            %a = broadcast(%f, shape=[8000000, 8000000, 0])";
        run_within(Limits::default(), &format!("{empty}\n{body}"), interprets).unwrap();
    }
}
