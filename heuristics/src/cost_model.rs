//! The default heuristic: rough costs, with constants measured on recent x86 cores.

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
            Topic::PadMm => |_: &Question, name: &str| 1.0 + f64::from(name != "none"),
            Topic::NormStrategy => norm,
            Topic::GemmTile => tile,
            Topic::GemmBlocking => blocking,
            Topic::Threads => threads,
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

fn features<const N: usize>(question: &Question, names: [&str; N]) -> [f64; N] {
    names.map(|name| question.feature(name).unwrap_or(1).max(1) as f64)
}

/// The numbers of a name such as `6x64`. One that is not a number is infinite.
fn pair(name: &str) -> [f64; 2] {
    let mut numbers = name.split('x').map(|part| part.parse().unwrap_or(f64::INFINITY));
    [(); 2].map(|()| numbers.next().unwrap_or(f64::INFINITY))
}

fn norm(question: &Question, strategy: &str) -> f64 {
    let [width, rows, lanes, l1] = features(question, ["width", "rows", "lanes", "l1"]);
    let vectors = (width / lanes).ceil();
    let spills = if 8.0 * width > l1 { 1.3 } else { 1.0 };
    match strategy {
        "along-row" => rows * (12.0 + 2.5 * vectors * spills),
        "across-rows" => (rows / lanes).ceil() * (40.0 + 8.0 * lanes * vectors),
        "blocked" => rows * (60.0 + 3.0 * vectors),
        _ => rows * (20.0 + 4.0 * width),
    }
}

/// Ignores the rows, so that a weight keeps one layout whatever it is multiplied by.
fn tile(question: &Question, name: &str) -> f64 {
    let ([n, lanes], [rows, columns]) = (features(question, ["n", "lanes"]), pair(name));
    // The cycles for one row: two products a cycle, two loads a cycle, and a latency of four.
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
    let [rows, depth] = pair(name);
    let (rows, pieces) = (m / (m / rows).ceil(), (k / depth).ceil().max(1.0));
    let activations = rows * k * activation_bits / 8.0;
    // This piece of the panel and the next, in the activations' width if it is widened first.
    let weights = k / pieces * panel * (weight_bits + weight_bits.max(activation_bits)) / 8.0;
    let overflow = |bytes: f64, room: f64| (bytes / room - 1.0).clamp(0.0, 1.0);
    let reloads = 1.5 / rows;
    let partial_sums = (pieces - 1.0) * 6.0 * 32.0 / activation_bits / k;
    1.0 + reloads
        + partial_sums
        + 0.04 * overflow(activations + weights, 0.75 * l2)
        + 0.3 * overflow(weights, 0.5 * l2)
}

fn threads(question: &Question, name: &str) -> f64 {
    /// The cycles that it takes to hand work out and to learn that it is done.
    const ROUND_TRIP: f64 = 1200.0;
    let [cycles, units, threads] = features(question, ["cycles", "units", "threads"]);
    if name == "one" { cycles } else { ROUND_TRIP + cycles * (units / threads).ceil() / units }
}
