//! Loops in the text form, stopping a run, and compiling beside other calls.

use std::sync::Mutex;
use std::sync::mpsc::{Receiver, Sender, channel};

use graphc::{
    Answer, ErrorKind, Heuristic, Model, Options, Question, Session, Tensor, cancellable,
};

use crate::common::tokens;
use crate::{floats, run, session};

const DOUBLING: &str = "gir 1
    dim n = 4
    input count : i64[]
    input x : f32[n]
    body double {
      dim m = 4
      input trip : i64[]
      input v : f32[m]
      %w = add(%v, %v)
      output next = %w
    }
    %trips = loop(%count, %x, body=double, carried=1, sizes=[m = n], results=[f32[n]])
    %y = result(%trips, position=0)
    output y = %y";

fn double(session: &Session, count: i64, x: &[f32]) -> graphc::Result<Vec<f32>> {
    let (count, x) = (Tensor::new(&[], &[count])?, Tensor::new(&[x.len()], x)?);
    Ok(floats(&session.run(&[("count", count.view()), ("x", x.view())])?["y"]).to_vec())
}

#[test]
fn a_loop_can_be_stopped_and_the_session_goes_on() {
    for options in [Options::new(), Options::new().interpret(true)] {
        let session = Session::new(&Model::from_gir(DOUBLING).unwrap(), &options).unwrap();
        let mut polls = 0..1000;
        let endless =
            cancellable(move || polls.next().is_none(), || double(&session, i64::MAX, &[1.0]));
        assert_eq!(endless.unwrap_err().kind(), ErrorKind::Cancelled);
        assert_eq!(double(&session, 5, &[1.0]).unwrap(), [32.0]);
        assert_eq!(double(&session, 0, &[1.0, 3.0]).unwrap(), [1.0, 3.0]);
        assert_eq!(double(&session, 2, &[1.0, 3.0, -1.0]).unwrap(), [4.0, 12.0, -4.0]);
        assert_eq!(session.compilations(), 2);
    }
}

#[test]
fn a_bad_constant_index_fails_only_the_runs_that_reach_it() {
    let source = "gir 1
        input which : bool[]
        body beyond {
          %table = constant f32[3] [1.0, 2.0, 3.0]
          %entry = gather(%table, i64 3, axis=0)
          output y = %entry
        }
        body within {
          %table = constant f32[3] [1.0, 2.0, 3.0]
          %entry = gather(%table, i64 2, axis=0)
          output y = %entry
        }
        %branch = if(%which, then=beyond, else=within, results=[f32[]])
        %y = result(%branch, position=0)
        output y = %y";
    let session = Session::new(&Model::from_gir(source).unwrap(), &Options::new()).unwrap();
    let run = |which| session.run(&[("which", Tensor::new(&[], &[which]).unwrap().view())]);
    assert_eq!(floats(&run(false).unwrap()["y"]), [3.0]);
    let message = run(true).unwrap_err().to_string();
    assert!(message.contains("index 3 is out of range for an axis of extent 3"), "{message}");
    assert_eq!(floats(&run(false).unwrap()["y"]), [3.0]);
}

#[test]
fn a_cancelled_step_leaves_its_state_as_it_was() {
    let session = session(true, Options::new().carry("present.*", "past.*"));
    let (mut state, tokens) = (session.new_state(), tokens(1, 3, 0));
    let feed = [("tokens", tokens.view())];
    state.run(&feed).unwrap();
    let expected = state.clone().run(&feed).unwrap();
    for steps in [0, 2, 4] {
        let mut polls = 0..steps;
        let outcome = cancellable(move || polls.next().is_none(), || state.run(&feed));
        assert_eq!(outcome.unwrap_err().kind(), ErrorKind::Cancelled);
    }
    assert_eq!(floats(&state.run(&feed).unwrap()["y"]), floats(&expected["y"]));
}

#[test]
fn a_state_is_prepared_and_explained_without_a_run() {
    let session = session(true, Options::new().carry("present.*", "past.*"));
    let (mut state, tokens) = (session.new_state(), tokens(1, 3, 0));
    let feed = [("tokens", tokens.view())];
    for length in [3, 6] {
        state.prepare(&feed).unwrap();
        let compilations = session.compilations();
        assert!(state.explain(&feed).unwrap().contains("attention"));
        state.run(&feed).unwrap();
        assert_eq!(session.compilations(), compilations);
        assert_eq!(state.get("past.keys").unwrap().unwrap().shape()[2], length);
    }
}

#[test]
fn a_loop_that_does_not_suit_its_body_is_refused() {
    let mistakes = [
        ("carried=1", "carried=2", "can't carry 2"),
        ("carried=1", "carried=1, while=true", "last output must be a bool"),
        ("results=[f32[n]]", "results=[i32[n]]", "its body has f32[m] for i32[n]"),
        ("results=[f32[n]]", "results=[f32[n + 1]]", "its body has f32[m] for f32[n + 1]"),
        ("results=[f32[n]]", "results=[f32[n]], binds=[n]", "n is used before it is defined"),
        ("dim m = 4", "dim m = 4\n dim k = 1", "k needs one value"),
        ("loop(%count, %x,", "loop(%x, %x,", "first operand must be i64[]"),
        ("body=double", "body=triple", "no unused body is named triple"),
        ("position=0", "position=1", "no such result"),
    ];
    for (right, wrong, message) in mistakes {
        let error = Model::from_gir(&DOUBLING.replace(right, wrong)).unwrap_err().to_string();
        assert!(error.contains(message), "{wrong}: {error}");
    }
    let deep = format!("gir 1\n{}", "body b {\n".repeat(100_000));
    assert_eq!(Model::from_gir(&deep).unwrap_err().kind(), ErrorKind::Limit);
}

#[test]
fn data_that_breaks_a_guard_of_the_text_is_an_error() {
    let source = "gir 1
        dim n = 2
        input count : i64[]
        input x : f32[3]
        %size = bind(%count, dim=n)
        %y = slice(%x, counts=[n])
        output y = %y";
    let session = Session::new(&Model::from_gir(source).unwrap(), &Options::new()).unwrap();
    for (count, expected) in [(3, Some(3)), (4, None), (-1, None), (0, Some(0))] {
        let outcome = double(&session, count, &[1.0; 3]).map(|y| y.len()).map_err(|it| it.kind());
        assert_eq!(outcome, expected.ok_or(ErrorKind::Input));
    }
}

/// Holds up the first compilation that asks it anything, until it is told to go on.
struct Gate(Mutex<Option<(Sender<()>, Receiver<()>)>>);

impl Heuristic for Gate {
    fn name(&self) -> &str {
        "gate"
    }

    fn choose(&self, _: &Question) -> Option<Answer> {
        let (arrived, goes_on) = self.0.lock().unwrap().take()?;
        arrived.send(()).unwrap();
        goes_on.recv().ok().and(None)
    }
}

#[test]
fn one_compilation_holds_up_no_other() {
    let ((arrived, has_arrived), (go_on, goes_on)) = (channel(), channel());
    let session = session(false, Options::new().heuristic(Gate(Some((arrived, goes_on)).into())));
    std::thread::scope(|scope| {
        scope.spawn(|| run(&session, &tokens(1, 40, 0)));
        has_arrived.recv().unwrap();
        run(&session, &tokens(1, 5, 0));
        assert_eq!(session.compilations(), 1);
        go_on.send(()).unwrap();
    });
    assert_eq!(session.compilations(), 2);
}
