//! The default heuristic: rough costs, with constants fitted to timings on a Zen 5 core.
//!
//! `graphc tune eval` shows what a change to it gains or loses.

use crate::{Answer, Heuristic, Question, Topic};

/// Estimates what each candidate costs, and picks the cheapest. It is never unsure.
#[derive(Clone, Copy, Debug)]
pub struct CostModel;

impl Heuristic for CostModel {
    fn name(&self) -> &str {
        "cost model"
    }

    fn choose(&self, question: &Question) -> Option<Answer> {
        let estimate = match question.topic() {
            Topic::PadMm => padding,
            Topic::NormStrategy => norm,
            Topic::GemmTile => microkernel,
            Topic::GemmBlocking => blocking,
            Topic::Threads => threads,
            Topic::Unroll => unrolling,
        };
        let costs: Vec<_> =
            question.candidates().map(|name| (name, estimate(question, name))).collect();
        // Names break ties, so that the order of the candidates does not matter.
        let &(best, least) = costs.iter().min_by(|a, b| a.1.total_cmp(&b.1).then(a.0.cmp(b.0)))?;
        let others = costs.iter().filter(|&&(name, _)| name != best);
        let reason = match others.min_by(|a, b| a.1.total_cmp(&b.1)) {
            Some((name, cost)) => format!("{name} would take {:.2} times as long", cost / least),
            None => "there is no other".to_owned(),
        };
        Some(Answer::new(best, reason))
    }
}

/// Each trip costs a call of the body and a copy of what it collects, and hides the body from its
/// neighbours. Each copy of a node costs compile time, which a thousand runs are taken to share.
fn unrolling(question: &Question, choice: &str) -> f64 {
    const NODES_PER_TRIP: f64 = 48.0;
    let [trips, nodes] = features(question, ["trips", "nodes"]);
    if choice == "unroll" { trips * nodes } else { nodes + NODES_PER_TRIP }
}

fn features<const N: usize>(question: &Question, names: [&str; N]) -> [f64; N] {
    names.map(|name| question.feature(name).unwrap_or(1).max(1) as f64)
}

/// The numbers of a name such as `6x64`. One that is not a number is infinite.
fn pair(name: &str) -> [f64; 2] {
    let mut numbers = name.split('x').map(|part| part.parse().unwrap_or(f64::INFINITY));
    [(); 2].map(|()| numbers.next().unwrap_or(f64::INFINITY))
}

/// The cycles for one row. Masked tails are cheap, so padding pays only by mending a stride.
fn padding(question: &Question, name: &str) -> f64 {
    /// A pad must save this much to be worth its memory, and the time to pad the constants.
    const LEAST_GAIN: f64 = 1.02;
    let [batch, m, k, n, lanes] = features(question, ["batch", "m", "k", "n", "lanes"]);
    let [bits, weight_bits, alignment] =
        features(question, ["activation_bits", "weight_bits", "output_alignment"]);
    let holds = |flag| f64::from(question.feature(flag).is_some_and(|value| value != 0));
    let vectors = (n / lanes).ceil();
    let packed = (1.0 - holds("constant_weights")) * k * weight_bits / 32.0 * vectors / m;
    let filling = 30.0 + 3000.0 / (batch * m);

    let mut cycles = vectors * (k * bits / 64.0 + 16.0) + 6.0 * packed;
    if matches!(name, "pad" | "pad-input") {
        cycles += filling + 4.0 * holds("copies_input") * (packed + k / lanes);
    } else if n * weight_bits / 8.0 % 4096.0 == 0.0 {
        // Packing walks down the columns, all of whose lines then fall in one cache set.
        cycles += 2.5 * packed;
    }
    if matches!(name, "pad" | "pad-output") {
        cycles += filling + 6.0 * holds("copies_output") * vectors;
    } else if alignment < 64.0 {
        // Stores and loads straddle cache lines.
        cycles += 1.2 * vectors;
    }
    match name {
        "none" => cycles,
        // The padding of M and K is computed too.
        "pad" => cycles * LEAST_GAIN * (1.0 + 3.0 / m) * (1.0 + 256.0 / bits / k),
        _ => cycles * LEAST_GAIN,
    }
}

fn norm(question: &Question, strategy: &str) -> f64 {
    /// The cycles that it takes to start on a batch of rows.
    const BATCH: f64 = 140.0;
    let [width, rows, lanes, l1] = features(question, ["width", "rows", "lanes", "l1"]);
    let vectors = (width / lanes).ceil();
    // Four rows go side by side, and each is read, and written, with a weight and a bias.
    let spills = if 48.0 * width > l1 { 1.3 } else { 1.0 };
    match strategy {
        "along-row" => BATCH + rows * (12.0 + 2.5 * vectors * spills),
        "across-rows" => BATCH + (rows / lanes).ceil() * (10.0 * lanes * vectors + 12.0 * width),
        "blocked" => rows * (72.0 + 2.6 * vectors),
        _ => rows * (100.0 + 4.0 * width),
    }
}

/// Ignores the rows, so that a weight keeps one layout whatever it is multiplied by.
fn microkernel(question: &Question, name: &str) -> f64 {
    let ([n, lanes], [rows, columns]) = (features(question, ["n", "lanes"]), pair(name));
    // The cycles for one row: two FMAs a cycle, two loads a cycle, and a latency of four.
    let panel =
        |vectors: f64| (rows * vectors / 2.0).max((rows + vectors) / 2.0 + 1.0).max(4.0) / rows;
    let rest = (n % columns / lanes).ceil();
    let panels =
        (n / columns).floor() * panel(columns / lanes) + if rest > 0.0 { panel(rest) } else { 0.0 };
    // Narrow panels pass over the activations more often.
    panels * (1.0 + 4.0 / columns)
}

fn blocking(question: &Question, name: &str) -> f64 {
    let [m, k, panel, l2] = features(question, ["m", "k", "panel", "l2"]);
    let [activation_bits, weight_bits] = features(question, ["activation_bits", "weight_bits"]);
    let [mc, kc] = pair(name);
    let (rows, k_blocks) = (m / (m / mc).ceil(), (k / kc).ceil().max(1.0));
    let activations = rows * k * activation_bits / 8.0;
    // This KC block of the panel and the next, in the activations' width if it is widened first.
    let weights = k / k_blocks * panel * (weight_bits + weight_bits.max(activation_bits)) / 8.0;
    let overflow = ((activations + weights) / (0.7 * l2) - 1.0).clamp(0.0, 1.0);
    let reloads = 1.7 / rows;
    let partial_sums = (k_blocks - 1.0) * 20.0 * 32.0 / activation_bits / k;
    1.0 + reloads + partial_sums + 0.07 * overflow + 0.085 * weights / l2
}

fn threads(question: &Question, name: &str) -> f64 {
    /// The cycles that it takes to hand work out, to move its data and to learn that it is done.
    const ROUND_TRIP: f64 = 5000.0;
    let [cycles, units, threads] = features(question, ["cycles", "units", "threads"]);
    if name == "one" { cycles } else { ROUND_TRIP + cycles * (units / threads).ceil() / units }
}
