//! One session, on many threads and many shapes.

use graphc::internal::are_identical;
use graphc::{Answer, Builder, DType, Heuristic, Options, Question, Session, TensorView};

use crate::common::{WIDTH, tokens, transformer};
use crate::{assert_near, floats, run, session};

#[test]
fn eight_threads_that_share_a_session_get_the_bits_that_one_does() {
    let inputs = [0, 1, 2].map(|seed| tokens(3, 70, seed));
    let alone = session(false, Options::new().threads(1));
    let expected = inputs.each_ref().map(|tokens| run(&alone, tokens));
    let shared = session(false, Options::new().threads(3));
    let call = |thread: usize| {
        for turn in (thread..thread + 12).map(|turn| turn % inputs.len()) {
            assert!(are_identical(&run(&shared, &inputs[turn]), &expected[turn]));
        }
    };
    std::thread::scope(|scope| (0..8).for_each(|thread| _ = scope.spawn(move || call(thread))));
    assert_eq!(shared.compilations(), 1);
}

#[test]
fn changing_shapes_compile_a_few_times() {
    let model = transformer(false);
    let oracle = Session::new(&model, &Options::new().interpret(true)).unwrap();
    for seed in 0..2 {
        let mut rng = fastrand::Rng::with_seed(seed);
        let mut shapes = vec![(1, 1), (1, 512), (32, 1), (32, 512), (1, 2), (2, 1)];
        shapes.extend((0..40).map(|_| (rng.usize(1..=32), 1 + (rng.usize(..512) >> rng.u8(..9)))));
        rng.shuffle(&mut shapes);
        let session = Session::new(&model, &Options::new().threads(1)).unwrap();
        for (batch, length) in shapes {
            let tokens = tokens(batch, length, seed);
            let y = run(&session, &tokens);
            assert_eq!(y.shape(), [batch, length, WIDTH]);
            if batch * length < 100 {
                assert_near(floats(&y), floats(&run(&oracle, &tokens)));
            }
        }
        assert!(session.compilations() <= 8, "{} compilations", session.compilations());
    }
}

#[test]
fn dimensions_that_are_declared_symbolic_compile_once() {
    let session = session(false, Options::new().open_dim("batch").open_dim("length"));
    for (batch, length) in [(2, 9), (1, 1), (0, 4), (3, 0), (5, 130)] {
        assert_eq!(run(&session, &tokens(batch, length, 0)).shape(), [batch, length, WIDTH]);
    }
    assert_eq!(session.compilations(), 1);
}

#[test]
fn the_cache_forgets_what_was_used_longest_ago() {
    let session = session(false, Options::new().cache_capacity(2));
    let compilations = [(1, 1), (1, 4), (1, 1), (4, 1), (1, 1), (1, 4)].map(|(batch, length)| {
        run(&session, &tokens(batch, length, 0));
        session.compilations()
    });
    assert_eq!(compilations, [1, 2, 2, 3, 3, 4]);
}

struct Unhelpful(fn(&Question) -> Option<Answer>);

impl Heuristic for Unhelpful {
    fn name(&self) -> &str {
        "unhelpful"
    }

    fn choose(&self, question: &Question) -> Option<Answer> {
        self.0(question)
    }
}

#[test]
fn a_heuristic_that_panics_or_talks_nonsense_is_passed_over() {
    let (tokens, options) = (tokens(2, 20, 0), Options::new().threads(2));
    let expected = run(&session(false, options.clone()), &tokens);
    let heuristics = [
        Unhelpful(|_| std::panic::resume_unwind(Box::new("no idea"))),
        Unhelpful(|_| Some(Answer::new("0x99999999999999999999", "why not"))),
        Unhelpful(|_| Some(Answer::new("", ""))),
    ];
    for heuristic in heuristics {
        let session = session(false, options.clone().heuristic(heuristic));
        assert!(are_identical(&run(&session, &tokens), &expected));
    }
}

#[test]
fn a_random_model_draws_anew_in_each_run_and_repeats_only_with_a_seed() {
    // The protocol buffer of `y = RandomUniform<shape=[8]>()`, in opset 18.
    let model = b"\x08\x08\x3a\x27\x0a\x20\x12\x01y\x22\x0dRandomUniform\x2a\x0c\x0a\x05shape\
        \x40\x08\xa0\x01\x07\x62\x03\x0a\x01y\x42\x02\x10\x12";
    let model = graphc::Model::from_onnx(model).unwrap();
    let draws = |options: Options| {
        let session = graphc::Session::new(&model, &options).unwrap();
        let draws = [(); 3].map(|()| floats(&session.run(&[]).unwrap()["y"]).to_vec());
        assert_eq!(session.compilations(), 1);
        draws
    };
    let [first, second, third] = draws(Options::new().seed(u64::MAX));
    assert!(first != second && second != third);
    let repeated = draws(Options::new().seed(u64::MAX).interpret(true));
    assert_eq!(repeated, [first, second, third]);
    assert_ne!(draws(Options::new().seed(1)), repeated);
    assert_ne!(draws(Options::new()), draws(Options::new()));
}

#[test]
fn an_autotuned_session_gives_the_right_result() {
    let mut graph = Builder::new();
    let x = graph.input("x", DType::F32, &[3.into(), 2.into()]).unwrap();
    let w = graph.constant(TensorView::new(&[2, 1], &[2.0_f32, -1.0]).unwrap()).unwrap();
    let y = graph.matmul(x, w).unwrap();
    let model = graph.finish(&[("y", y)]).unwrap();
    let session = Session::new(&model, &Options::new().autotune(true)).unwrap();
    let x = TensorView::new(&[3, 2], &[1.0_f32, 2.0, 3.0, 4.0, 5.0, 6.0]).unwrap();
    assert_eq!(session.run(&[("x", x)]).unwrap()["y"].as_slice::<f32>().unwrap(), [0.0, 2.0, 4.0]);
}
