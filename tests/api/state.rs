//! The KV cache and other state, which must give what one run on all the tokens does.

use graphc::{ErrorKind, Model, Options, Session, State, Tensor, TensorView};

use crate::common::{WIDTH, tokens};
use crate::{assert_near, floats, run, session};

const BATCH: usize = 2;

/// Tokens, and the decoder's result for them without any state.
struct Text {
    tokens: Tensor,
    expected: Tensor,
}

impl Text {
    fn new(seed: u64) -> Self {
        let tokens = tokens(BATCH, 140, seed);
        Self { expected: run(&session(false, Options::new().interpret(true)), &tokens), tokens }
    }

    /// Feeds `state` the tokens in `range`, and checks what it gives for them.
    #[track_caller]
    fn feed(&self, state: &mut State, range: std::ops::Range<usize>) {
        fn part<T: Copy>(all: &[T], range: std::ops::Range<usize>) -> Vec<T> {
            all.chunks(all.len() / BATCH).flat_map(|row| row[range.clone()].to_vec()).collect()
        }
        let tokens = part(self.tokens.as_slice::<i64>().unwrap(), range.clone());
        let tokens = Tensor::new(&[BATCH, range.len()], &tokens).unwrap();
        let outputs = state.run(&[("tokens", tokens.view())]).unwrap();
        let expected = part(floats(&self.expected), range.start * WIDTH..range.end * WIDTH);
        assert_near(floats(&outputs["y"]), &expected);
    }
}

fn decoder(options: Options) -> Session {
    session(true, options.carry("present.*", "past.*").paranoid(true))
}

#[test]
fn decoding_with_a_state_matches_one_run_as_the_capacity_grows() {
    let text = Text::new(0);
    for options in [Options::new().threads(2), Options::new().interpret(true)] {
        let session = decoder(options);
        let mut state = session.new_state();
        text.feed(&mut state, 0..60);
        (60..70).for_each(|at| text.feed(&mut state, at..at + 1));
        [70..70, 70..126].into_iter().for_each(|range| text.feed(&mut state, range));
        (126..140).for_each(|at| text.feed(&mut state, at..at + 1));
        assert_eq!(state.get("past.keys").unwrap().unwrap().shape(), [BATCH, 2, 140, 16]);
        assert!(session.compilations() <= 8, "{} compilations", session.compilations());
    }
}

#[test]
fn states_are_independent_and_can_be_cloned_copied_and_reset() {
    let (session, texts) = (decoder(Options::new()), [Text::new(0), Text::new(1)]);
    let mut states = [session.new_state(), session.new_state()];
    for range in [0..4, 4..7, 7..10] {
        texts.iter().zip(&mut states).for_each(|(text, state)| text.feed(state, range.clone()));
    }
    let [first, second] = &mut states;

    // The branch appends other tokens to what is still the same memory.
    let mut branch = first.clone();
    texts[0].feed(first, 10..13);
    branch.run(&[("tokens", tokens(BATCH, 3, 5).view())]).unwrap();
    texts[0].feed(first, 13..16);

    for name in ["past.keys", "past.values"] {
        second.set(name, first.get(name).unwrap().unwrap().view()).unwrap();
    }
    texts[0].feed(second, 16..19);

    first.reset();
    assert!(first.get("past.keys").unwrap().is_none());
    texts[1].feed(first, 0..4);
}

#[test]
fn a_failed_run_leaves_the_state_as_it_was() {
    let (session, text) = (decoder(Options::new()), Text::new(0));
    let mut state = session.new_state();
    let out_of_range = Tensor::new(&[BATCH, 70], &[50_i64; BATCH * 70]).unwrap();
    let not_tokens = Tensor::new(&[BATCH, 1], &[0.0_f32; BATCH]).unwrap();
    for range in [0..5, 5..10, 10..15] {
        let other_batch = (range.start > 0).then(|| tokens(BATCH + 1, 1, 0));
        for bad in [&out_of_range, &not_tokens].into_iter().chain(&other_batch) {
            assert_eq!(state.run(&[("tokens", bad.view())]).unwrap_err().kind(), ErrorKind::Input);
        }
        text.feed(&mut state, range);
    }
}

#[test]
fn a_state_that_is_no_append_is_replaced_only_by_a_run_that_succeeds() {
    let source = "gir 1
        input total : f32[2]
        input index : i64[2]
        %table = constant f32[2] [1.0, 10.0]
        %picked = gather(%table, %index, axis=0)
        %next = add(%total, %picked)
        output next = %next
        output before = %total";
    let options = Options::new().carry("next", "total");
    let mut state = Session::new(&Model::from_gir(source).unwrap(), &options).unwrap().new_state();
    let mut before = |index: [i64; 2]| {
        let outputs = state.run(&[("index", TensorView::new(&[2], &index).unwrap())]);
        outputs.ok().map(|outputs| floats(&outputs["before"]).to_vec())
    };
    let seen = [[0, 1], [1, 1], [0, 2], [0, 0]].map(&mut before);
    assert_eq!(seen, [Some(vec![0.0, 0.0]), Some(vec![1.0, 10.0]), None, Some(vec![11.0, 20.0])]);
}
