//! Differential tests: random graphs are interpreted, interpreted after each pass, and compiled.
//!
//! | variable | meaning |
//! |---|---|
//! | `GRAPHC_GRAPHS` | the number of graphs |
//! | `GRAPHC_SEED` | the seed of the first; the others count up from it |
//! | `GRAPHC_FORCE` | a choice that every trial makes, such as `pad-mm=pad` |
//! | `GRAPHC_TRIALS` | the trials of each graph, which take the instruction sets in turn |
//!
//! A graph that fails is shrunk and written under `target/tmp/`. Once the fault is mended, that
//! file belongs in `tests/regressions/`.

mod generate;
mod shrink;
mod trial;

use std::collections::BTreeSet;
use std::path::Path;
use std::{env, fs};

use graphc_ir::{DType, Function, Limits, text};
use strum::VariantArray;
use trial::Tally;

fn variable(name: &str, default: u64) -> u64 {
    env::var(name).map_or(default, |text| text.parse().expect("a number"))
}

fn isa_count() -> u64 {
    graphc_kernels::host_isas().len() as u64
}

/// The first words of a failure, after its sizes and options. Shrinking must not lose them.
fn outline(failure: &str) -> Vec<&str> {
    let cause = failure.split_once(".. }: ").map_or(failure, |(_, cause)| cause);
    let words = cause.split(' ').take(3);
    words
        .filter(|word| word.chars().all(|it| it.is_alphabetic() || it == '-') && word.len() > 2)
        .collect()
}

#[test]
fn random_graphs_give_the_interpreters_results() {
    const MOST_FAILURES: usize = 8;
    let (first, count) = (variable("GRAPHC_SEED", 0), variable("GRAPHC_GRAPHS", 300));
    let trials = variable("GRAPHC_TRIALS", 1);
    let (mut tally, mut failures) = (Tally::default(), 0);
    for seed in first..first + count {
        let graph = generate::graph(seed);
        let outcome = |trial| Some((trial, trial::run(&graph, trial, &mut tally).err()?));
        if let Some((trial, failure)) = (seed * trials..(seed + 1) * trials).find_map(outcome) {
            let outcome = |graph: &_| trial::run(graph, trial, &mut Tally::default()).err();
            let is_alike = |other: String| outline(&other) == outline(&failure);
            let small = shrink::shrink(graph, |graph| outcome(graph).is_some_and(is_alike));
            let path = Path::new(env!("CARGO_TARGET_TMPDIR")).join(format!("{seed}.gir"));
            fs::write(&path, format!("# trial: {trial}\n{small}")).unwrap();
            println!("{}: {}", path.display(), outcome(&small).unwrap_or_default());
            failures += 1;
        }
        if failures == MOST_FAILURES {
            break;
        }
    }
    println!("{tally:?}");
    assert_eq!(failures, 0);
    assert!(tally.unbounded * 10 <= tally.elements, "the bounds say too little");
    assert!(tally.refused * 4 <= tally.runs, "too few graphs run");
}

#[test]
fn graphs_that_once_failed_do_not() {
    for entry in
        fs::read_dir(Path::new(env!("CARGO_MANIFEST_DIR")).join("tests/regressions")).unwrap()
    {
        let path = entry.unwrap().path();
        let source = fs::read_to_string(&path).unwrap();
        let graph = text::parse(&source, None, Limits::default()).unwrap();
        let recorded = source.lines().filter_map(|line| line.strip_prefix("# trial: "));
        let mut tally = Tally::default();
        for trial in recorded.map(|seed| seed.parse().unwrap()).chain(0..isa_count()) {
            if let Err(failure) = trial::run(&graph, trial, &mut tally) {
                panic!("{}, trial {trial}: {failure}", path.display());
            }
        }
        assert!(tally.runs > 0, "{} never ran", path.display());
    }
}

#[test]
fn the_generator_makes_every_op_and_type() {
    let (mut ops, mut dtypes) = (BTreeSet::new(), BTreeSet::new());
    for graph in (0..1500).map(generate::graph) {
        for value in graph.live_values() {
            ops.insert(graph[value].op.name());
            dtypes.insert(graph[value].ty.dtype);
        }
    }
    let others = "iota extents reduce_sum reduce_product reduce_min reduce_max reduce_arg_min \
        reduce_arg_max scan_sum scan_product scan_min scan_max sort matmul conv pool_max pool_sum \
        reshape transpose broadcast slice pad concat gather scatter scatter_sum scatter_product \
        scatter_min scatter_max suppress layer_norm rms_norm softmax rotary attention row_scale \
        quantize_rows non_max_suppression roi_align fft";
    let names = Function::VARIANTS.iter().map(Function::to_string);
    let names = names.chain(others.split_whitespace().map(String::from));
    assert_eq!(names.filter(|name| !ops.contains(name)).collect::<Vec<_>>(), [""; 0]);
    assert_eq!(dtypes.len(), DType::VARIANTS.len());
}
