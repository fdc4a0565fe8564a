//! One graph, run under the options and on the inputs that a seed picks.

use std::hash::{BuildHasher, BuildHasherDefault, DefaultHasher};
use std::panic::{AssertUnwindSafe, catch_unwind};

use fastrand::Rng;
use graphc::internal::{check, ir_tensor};
use graphc::{
    Answer, ErrorKind, Heuristic, Model, Options, Outputs, Precision, Quantization, Question,
    Session, Tensor,
};
use graphc_ir::{DType, Graph, Result, Sizes, bail, ensure, interpret};
use graphc_passes::{LOWERING_SWITCHES, PASSES};
use graphc_plan::machine::Caches;

#[derive(Debug, Default)]
pub struct Tally {
    pub runs: usize,
    /// The runs that the interpreter refuses too, for a guard or an index.
    pub refused: usize,
    pub steps: usize,
    pub elements: usize,
    pub unbounded: usize,
}

/// Makes arbitrary choices, which don't depend on the thread count.
struct Dice(u64);

impl Heuristic for Dice {
    fn name(&self) -> &str {
        "dice"
    }

    fn choose(&self, question: &Question) -> Option<Answer> {
        let candidates: Vec<_> = question.candidates().collect();
        let choice = Rng::with_seed(self.0 ^ hash(question.topic())).choice(candidates)?;
        Some(Answer::new(choice, "luck"))
    }
}

fn hash(of: impl std::hash::Hash) -> u64 {
    BuildHasherDefault::<DefaultHasher>::default().hash_one(of)
}

fn options(seed: u64, rng: &mut Rng) -> Options {
    let isas = graphc_kernels::host_isas();
    let mut options = Options::new().paranoid(true).isa(isas[seed as usize % isas.len()]);
    let tiny = Caches { l1: 4096, l2: 4096, l3: 0 };
    options = options.caches(if rng.bool() { tiny } else { Caches::default() });
    if rng.u8(..3) > 0 {
        options = options.heuristic(Dice(seed));
    }
    if let Ok(forced) = std::env::var("GRAPHC_FORCE") {
        let (topic, choice) = forced.split_once('=').expect("QUESTION=CHOICE");
        options = options.force(topic.parse().expect("a question"), choice);
    }
    if rng.u8(..4) == 0 {
        options = options.precision(Precision::Bf16);
    }
    match rng.u8(..10) {
        0 => options = options.quantize(Quantization::W8A8),
        1 => options = options.quantize(Quantization::A8),
        _ => {}
    }
    let optional = PASSES.iter().filter(|pass| !pass.is_required).map(|pass| pass.name);
    let disabled = if rng.u8(..3) == 0 { 4 } else { u8::MAX };
    for pass in optional.chain(LOWERING_SWITCHES.map(|(name, _)| name)) {
        if Rng::with_seed(hash((seed, pass))).u8(..disabled) == 0 {
            options = options.disable(pass);
        }
    }
    options
}

/// Runs a trial, and describes its failure.
pub fn run(graph: &Graph, seed: u64, tally: &mut Tally) -> Result<(), String> {
    match catch_unwind(AssertUnwindSafe(|| run_at_some_sizes(graph, seed, tally))) {
        Ok(outcome) => outcome.map_err(|error| error.to_string()),
        Err(_) => Err("it panics".to_owned()),
    }
}

fn run_at_some_sizes(graph: &Graph, seed: u64, tally: &mut Tally) -> Result<()> {
    let rng = &mut Rng::with_seed(seed);
    let (mut options, mut hints) = (options(seed, rng), graph.extents().symbols().clone());
    hints.retain(|symbol, _| !graph.extents().run_time().contains(symbol));
    let mut all_sizes = vec![hints.clone()];
    if !hints.is_empty() && rng.u8(..3) > 0 {
        options = hints.keys().fold(options, |options, symbol| options.open_dim(&**symbol));
        for choices in [&[0, 1, 1][..], &[2, 3, 7, 16, 17, 33, 65, 70]] {
            let resize = |(symbol, &size): (&graphc_ir::Symbol, _)| {
                (symbol.clone(), if rng.u8(..4) > 0 { *rng.choice(choices).unwrap() } else { size })
            };
            all_sizes.push(hints.iter().map(resize).collect());
        }
        all_sizes.rotate_left(if rng.u8(..4) == 0 { 1 } else { 0 });
    }
    let model = Model::from_gir(&graph.to_string())?;
    let alone = Session::new(&model, &options.clone().threads(1))?;
    let shared = Session::new(&model, &options.threads(rng.usize(2..=3)))?;
    for sizes in all_sizes.iter().filter(|sizes| is_small(graph, sizes)) {
        compare(graph, [&alone, &shared], seed, sizes, tally)
            .map_err(|error| error.within(format!("at {sizes:?} with {:?}", seed_options(seed))))?;
    }
    Ok(())
}

fn seed_options(seed: u64) -> Options {
    options(seed, &mut Rng::with_seed(seed))
}

fn is_small(graph: &Graph, sizes: &Sizes) -> bool {
    let sizes = graph.extents().symbols().clone().into_iter().chain(sizes.clone()).collect();
    let is_small_here = |x| graph[x].ty.elements().evaluate(&sizes).is_some_and(|n| n <= 100_000);
    let mut bodies = graph.controls().flat_map(|(_, control)| &control.bodies);
    graph.values().all(is_small_here) && bodies.all(|body| is_small(body, &sizes))
}

fn compare(
    graph: &Graph,
    [alone, shared]: [&Session; 2],
    seed: u64,
    sizes: &Sizes,
    tally: &mut Tally,
) -> Result<()> {
    let mut tensors = Vec::new();
    for (name, value) in graph.inputs() {
        let ty = &graph[*value].ty;
        let Some(shape) = ty.shape_at(sizes) else { return Ok(()) };
        let has_extremes = hash(seed).is_multiple_of(4);
        tensors.push(elements(
            ty.dtype,
            &shape,
            has_extremes,
            &mut Rng::with_seed(hash((seed, name))),
        )?);
    }
    let public: Vec<_> = tensors.iter().cloned().map(graphc::internal::tensor).collect();
    let names = graph.inputs().iter().map(|(name, _)| name.as_str());
    let inputs: Vec<_> = names.zip(public.iter().map(Tensor::view)).collect();
    let (report, outputs) = match check(alone, &inputs) {
        Err(error)
            if error.kind() != ErrorKind::Internal
                && interpret::run(graph, &tensors, sizes).is_err() =>
        {
            tally.refused += 1;
            // The other session must see the same sizes, to make the same choices.
            match shared.run(&inputs) {
                Err(error) if error.kind() == ErrorKind::Internal => return Err(error),
                _ => return Ok(()),
            }
        }
        report => report?,
    };
    tally.runs += 1;
    tally.steps += report.steps;
    tally.elements += report.elements;
    tally.unbounded += report.unbounded;
    same_bits(&outputs, &shared.run(&inputs)?)
}

fn same_bits(alone: &Outputs, shared: &Outputs) -> Result<()> {
    ensure!(alone.iter().len() == shared.iter().len(), Internal, "an output is missing");
    for ((name, a), (_, b)) in alone.iter().zip(shared.iter()) {
        if !are_identical_but_for_nan(a, b)? {
            bail!(Internal, "threads change output {name} from {a:?} to {b:?}");
        }
    }
    Ok(())
}

/// Random elements. Floats often lie on a grid, so that there are ties and zeros.
pub fn elements(
    dtype: DType,
    shape: &[usize],
    has_extremes: bool,
    rng: &mut Rng,
) -> Result<graphc_ir::Tensor> {
    const EXTREMES: [f64; 8] =
        [f64::NAN, f64::INFINITY, f64::NEG_INFINITY, -0.0, 0.0, 1e-8, 300.0, -5e4];
    let (style, count) = (rng.u8(..4), shape.iter().product::<usize>());
    if !dtype.is_float() {
        let draw = || match dtype {
            DType::Bool => rng.i64(0..2),
            _ if style == 0 || (style > 1 && dtype.size() == 1) => rng.i64(..),
            _ => rng.i64(-4..9),
        };
        return graphc_ir::Tensor::from_integers(dtype, shape, std::iter::repeat_with(draw));
    }
    let draw = || match style {
        _ if has_extremes && rng.usize(..count / 3 + 4) == 0 => rng.choice(EXTREMES).unwrap(),
        0 => f64::from(rng.i8(-12..=12)) / 4.0,
        1 => rng.f64() * 3.0 + 0.1,
        _ => rng.f64() * 4.0 - 2.0,
    };
    graphc_ir::Tensor::from_floats(dtype, shape, std::iter::repeat_with(draw))
}

/// Whether two tensors have the same bits, but for NaNs. Which of two NaNs an instruction passes
/// on depends on the order of its operands, and Rust leaves that open.
fn are_identical_but_for_nan(a: &Tensor, b: &Tensor) -> Result<bool> {
    let (a, b) = (ir_tensor(a), ir_tensor(b));
    if a == b || a.ty() != b.ty() || !a.dtype().is_float() {
        return Ok(a == b);
    }
    let is_same = |(a, b): (f64, f64)| a.to_bits() == b.to_bits() || (a.is_nan() && b.is_nan());
    Ok(a.to_floats()?.into_iter().zip(b.to_floats()?).all(is_same))
}
