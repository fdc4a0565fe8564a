//! The KV cache and other state, which must give what one run on all the tokens does.

use graphc::internal::{are_identical, check};
use graphc::{ErrorKind, KvCache, Model, Options, Session, State, Tensor, TensorView};

use crate::common::{WIDTH, tokens};
use crate::{assert_near, floats, run, session};

const BATCH: usize = 2;
/// More than two pages.
const LENGTH: usize = 540;

/// Tokens, and the decoder's result for them without any state.
struct Text {
    tokens: Tensor,
    expected: Tensor,
}

impl Text {
    fn new(seed: u64) -> Self {
        let tokens = tokens(BATCH, LENGTH, seed);
        Self { expected: run(&session(false, Options::new().disable("causal")), &tokens), tokens }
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
    let ways = [Options::new().threads(2), Options::new().disable("kv-cache")];
    for options in ways.into_iter().chain([Options::new().interpret(true)]) {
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

/// What a state gives for the tokens from `start` on, fed in pieces of these lengths.
fn results(state: &mut State, text: &Tensor, mut start: usize, lengths: &[usize]) -> Vec<Tensor> {
    let piece = |&length: &usize| {
        let ids = &text.as_slice::<i64>().unwrap()[start..][..length];
        start += length;
        state.run(&[("tokens", TensorView::new(&[1, length], ids).unwrap())]).unwrap()["y"].clone()
    };
    lengths.iter().map(piece).collect()
}

#[test]
fn pages_give_the_same_however_a_text_is_cut_and_whatever_the_threads() {
    let text = Text::new(2);
    let cuts: [&[usize]; 3] =
        [&[0, 255, 256, 257, 258, 511, 513, 514, LENGTH], &[0, 1, 2, 530, 531], &[0, 512, 513]];
    for cuts in cuts {
        let mut state = decoder(Options::new()).new_state();
        cuts.windows(2).for_each(|two| text.feed(&mut state, two[0]..two[1]));
    }
    let ids = tokens(1, LENGTH, 3);
    for format in [KvCache::Exact, KvCache::F16] {
        let [one, three] = [1, 3].map(|threads| {
            let options = Options::new().threads(threads).force(graphc::Topic::Threads, "all");
            results(&mut decoder(options.kv_cache(format)).new_state(), &ids, 0, &[520, 1, 1, 5])
        });
        assert!(one.iter().zip(&three).all(|(one, three)| are_identical(one, three)));
    }
}

#[test]
fn a_step_of_a_paged_cache_packs_nothing_and_builds_no_mask() {
    let mut state = decoder(Options::new()).new_state();
    let ids = tokens(1, 9, 0);
    for lengths in [&[][..], &[5, 1]] {
        results(&mut state, &ids, 0, lengths);
        let text = state.explain(&[("tokens", tokens(1, 1 + lengths.len(), 0).view())]).unwrap();
        assert!(
            text.contains("append") && !text.contains(".pack.") && !text.contains("select"),
            "{text}"
        );
    }
}

#[test]
fn a_state_that_is_cut_back_goes_on_from_there_and_spares_its_branches() {
    let (text, other) = (Text::new(0), tokens(BATCH, 30, 9));
    for options in
        [Options::new(), Options::new().disable("kv-cache"), Options::new().interpret(true)]
    {
        let mut state = decoder(options).new_state();
        text.feed(&mut state, 0..10);
        text.feed(&mut state, 10..270);
        for length in [260, 256, 3, 0] {
            let mut branch = state.clone();
            branch.truncate(length).unwrap();
            branch.run(&[("tokens", other.view())]).unwrap();
            branch.truncate(length).unwrap();
            text.feed(&mut branch, length..length + 1);
        }
        state.truncate(1000).unwrap();
        text.feed(&mut state, 270..272);
    }
}

#[test]
fn an_f16_cache_rounds_its_rows_and_refuses_those_beyond_its_range() {
    let source = "gir 1
        dim past = 1
        input x : f32[1, 1, 1, 1]
        input past.keys : f32[1, 1, past, 1]
        input past.values : f32[1, 1, past, 1]
        %zero = mul(%x, 0.0)
        %keys = concat(%past.keys, %zero, axis=2)
        %values = concat(%past.values, %x, axis=2)
        %y = attention(%x, %keys, %values, scale=1.0)
        output y = %y
        output present.keys = %keys
        output present.values = %values";
    let options = Options::new().carry("present.*", "past.*").kv_cache(KvCache::F16);
    for interprets in [false, true] {
        let session =
            Session::new(&Model::from_gir(source).unwrap(), &options.clone().interpret(interprets));
        let mut state = session.unwrap().new_state();
        let mut mean = |x: f32| {
            let outputs = state.run(&[("x", TensorView::new(&[1; 4], &[x]).unwrap())]);
            outputs.map(|outputs| floats(&outputs["y"])[0]).map_err(|error| error.to_string())
        };
        assert!(mean(65520.0).unwrap_err().contains("beyond the range of f16"));
        assert_eq!(mean(2049.0), Ok(2048.0));
        assert!(mean(-1e9).is_err());
        assert_eq!(mean(65519.0), Ok((2048.0 + 65504.0) / 2.0));
        assert_eq!(floats(&state.get("past.values").unwrap().unwrap()), [2048.0, 65504.0]);
    }
}

#[test]
fn the_checker_judges_each_step_on_pages() {
    let past = Tensor::new(&[1, 2, 300, 16], &Vec::from_iter((0..9600).map(|x| (x as f32).sin())))
        .unwrap();
    for (format, length) in itertools::iproduct!([KvCache::Exact, KvCache::F16], [1, 30]) {
        let tokens = tokens(1, length, 0);
        let inputs =
            [("tokens", tokens.view()), ("past.keys", past.view()), ("past.values", past.view())];
        let (report, _) = check(&decoder(Options::new().kv_cache(format)), &inputs).unwrap();
        assert_eq!(report.unbounded, 0);
    }
}

#[test]
fn a_cache_that_is_written_by_scatter_stays_where_it_is_and_is_restored_after_a_failure() {
    let source = "gir 1
        input cache : f32[2, 2, 1]
        input place : i64[2]
        input index : i64[1]
        %rows = reshape(%cache, shape=[4, 1])
        %new = constant f32[2, 1] [5, 7]
        %written = scatter_sum(%rows, %place, %new)
        %next = reshape(%written, shape=[2, 2, 1])
        %picked = gather(%written, %index, axis=0)
        output next = %next
        output picked = %picked";
    let options = Options::new().carry("next", "cache");
    let mut state = Session::new(&Model::from_gir(source).unwrap(), &options).unwrap().new_state();
    let step = |state: &mut State, place: [i64; 2], index: i64| {
        let (place, index) =
            (Tensor::new(&[2], &place).unwrap(), Tensor::new(&[1], &[index]).unwrap());
        let inputs = [("place", place.view()), ("index", index.view())];
        let text = state.explain(&inputs).unwrap();
        assert!(text.contains("journal") && text.contains(" in 3 steps"), "{text}");
        let has_run = state.run(&inputs).is_ok();
        (has_run, floats(&state.get("cache").unwrap().unwrap()).to_vec())
    };
    assert_eq!(step(&mut state, [0, -1], 0), (true, vec![5.0, 0.0, 0.0, 7.0]));
    let mut branch = state.clone();
    assert_eq!(step(&mut state, [0, 0], 9), (false, vec![5.0, 0.0, 0.0, 7.0]));
    assert_eq!(step(&mut state, [1, 4], 0), (false, vec![5.0, 0.0, 0.0, 7.0]));
    assert_eq!(step(&mut state, [1, 1], 0), (true, vec![5.0, 12.0, 0.0, 7.0]));
    assert_eq!(step(&mut branch, [2, 3], 0), (true, vec![5.0, 0.0, 5.0, 14.0]));
    assert!(state.truncate(1).unwrap_err().to_string().contains("does not grow"));
}

#[test]
fn states_in_a_batch_get_the_bits_that_they_get_alone() {
    let session = decoder(Options::new().threads(2).open_dim("past"));
    let mut alone = [3, 300, 17, 1].map(|length| {
        let mut state = session.new_state();
        results(&mut state, &tokens(1, length, length as u64), 0, &[length]);
        state
    });
    let mut batched = alone.clone();
    // Who takes part changes, and some bring a prompt. A step with a bad token is a step for nobody.
    for (round, lengths) in
        [[1, 1, 1, 1], [1, 0, 1, 4], [0, 1, 4, 4], [1, 1, 1, 1]].into_iter().enumerate()
    {
        let texts =
            Vec::from_iter((0..4).map(|at| tokens(1, lengths[at], (4 * round + at) as u64)));
        let inputs = Vec::from_iter(texts.iter().map(|text| [("tokens", text.view())]));
        let steps = batched.iter_mut().zip(&inputs).zip(lengths).filter(|(_, length)| *length > 0);
        let mut steps = Vec::from_iter(steps.map(|((state, inputs), _)| (state, &inputs[..])));

        let bad = Tensor::new(&[1, 1], &[50_i64]).unwrap();
        let bad = [("tokens", bad.view())];
        let good = std::mem::replace(&mut steps[1].1, &bad);
        assert_eq!(session.run_batch(&mut steps).unwrap_err().kind(), ErrorKind::Input);
        steps[1].1 = good;

        let mut outputs = session.run_batch(&mut steps).unwrap().into_iter();
        for at in (0..4).filter(|&at| lengths[at] > 0) {
            let expected = alone[at].run(&inputs[at]).unwrap();
            assert!(are_identical(&outputs.next().unwrap()["y"], &expected["y"]));
        }
    }
    let mut stranger = decoder(Options::new()).new_state();
    assert!(session.run_batch(&mut [(&mut stranger, &[])]).is_err());
}
