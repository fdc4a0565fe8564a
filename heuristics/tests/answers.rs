//! What training and autotuning make of made-up times.

use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};

use graphc_heuristics::{
    Autotune, CostModel, Heuristic, Machine, Question, Sample, Timings, Topic, Tree, evaluate,
    train,
};

/// The cost model never chooses `scalar` for these.
fn norm(width: i64, rows: i64) -> Question {
    let features = [("width", width), ("rows", rows), ("lanes", 16), ("l1", 32768)];
    Question::new(Topic::NormStrategy, features, ["along-row", "scalar"])
}

/// A grid of shapes from `first` on, where `scalar` takes this long and `along-row` takes 100.
fn timings(first: i64, scalar: impl Fn(i64, i64) -> f64) -> Timings {
    let sizes = || (first..first + 380).step_by(20);
    let sample = |(width, rows)| Sample::new(norm(width, rows), vec![100.0, scalar(width, rows)]);
    let samples = itertools::iproduct!(sizes(), sizes()).filter_map(sample).collect();
    Timings { machine: Machine { cpu: "any".into(), isa: "avx512".into() }, samples }
}

#[test]
fn a_tree_finds_where_the_cost_model_is_wrong_and_is_unsure_elsewhere() {
    let corner = |width, rows| if width < 210 && rows > 310 { 50.0 } else { 300.0 };
    let (learned, reports) = train(&timings(100, corner));
    assert_eq!(learned.trees[&Topic::NormStrategy].leaves(), 3);
    assert_eq!(reports[&Topic::NormStrategy].held_out.worst, 1.0);

    let fresh = &evaluate(&timings(103, corner), &learned)[&Topic::NormStrategy];
    assert_eq!((fresh.correct, fresh.wrong, fresh.unsure), (48, 0, 313));
    assert_eq!((fresh.regret.worst, fresh.cost_model.worst), (1.0, 2.0));
}

#[test]
fn noise_teaches_nothing() {
    let noise =
        |width: i64, rows: i64| 97.0 + (width * width * 31 + rows * width * 17 + rows) as f64 % 7.0;
    assert_eq!(train(&timings(100, noise)).0.trees[&Topic::NormStrategy], Tree::Unsure);
}

#[test]
fn a_single_shape_trains() {
    let mut one = timings(100, |_, _| 50.0);
    one.samples.truncate(1);
    assert_eq!(train(&one).1[&Topic::NormStrategy].held_out.worst, 2.0);
}

#[test]
fn autotune_measures_each_question_once() {
    static MEASUREMENTS: AtomicUsize = AtomicUsize::new(0);
    let tuner = Autotune::new(|question| {
        MEASUREMENTS.fetch_add(1, Relaxed);
        (question.feature("rows")? < 1000).then(|| vec![100.0, 50.0])
    });
    for _ in 0..2 {
        assert_eq!(tuner.choose(&norm(64, 8)).unwrap().choice, "scalar");
        assert_eq!(tuner.choose(&norm(64, 1000)), None);
    }
    assert_eq!(MEASUREMENTS.load(Relaxed), 2);
}

#[test]
fn weights_keep_their_layout_when_tiles_nearly_tie() {
    let question = |m| {
        Question::new(Topic::GemmTile, [("m", m), ("n", 1024), ("lanes", 16)], ["6x64", "8x32"])
    };
    let tuner = Autotune::new(|question| Some(vec![100.0, 100.0 - question.feature("m")? as f64]));
    for (m, tuned) in [(3, "6x64"), (20, "8x32")] {
        assert_eq!(CostModel.choose(&question(m)).unwrap().choice, "6x64");
        assert_eq!(tuner.choose(&question(m)).unwrap().choice, tuned);
    }
}

#[test]
fn the_cost_model_pads_only_to_mend_a_stride() {
    let choice = |[m, k, n]: [i64; 3], constant_weights, copies| {
        let features = [
            ("batch", 1),
            ("m", m),
            ("k", k),
            ("n", n),
            ("activation_bits", 32),
            ("weight_bits", 32),
            ("lanes", 16),
            ("constant_weights", constant_weights),
            ("output_alignment", 4 << n.trailing_zeros().min(10)),
            ("copies_input", copies),
            ("copies_output", copies),
        ];
        let question =
            Question::new(Topic::PadMm, features, ["none", "pad", "pad-input", "pad-output"]);
        CostModel.choose(&question).unwrap().choice
    };
    assert_eq!(choice([1024, 16, 3001], 1, 0), "pad-output");
    assert_eq!(choice([4, 512, 1024], 0, 0), "pad-input");
    assert_eq!(choice([1024, 16, 3001], 1, 1), "none");
    assert_eq!(choice([4, 512, 1024], 0, 1), "none");
    for shape in [[127, 255, 129], [128, 1024, 1024], [1, 16, 3001], [128, 768, 50257]] {
        assert_eq!(choice(shape, 1, 0), "none");
    }
}
