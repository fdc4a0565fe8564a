//! Probes: microbenchmarks that raise one heuristic question, so that its candidates can be timed.

use graphc_heuristics::{Question, Topic};
use graphc_plan::Cost;

/// The label of the node that the question is about.
pub(super) const SUBJECT: &str = "subject";

/// Larger cases would take seconds to time, so they are left to the cost model.
const MOST_ELEMENTS: f64 = (1 << 26) as f64;
const MOST_MULTIPLY_ADDS: f64 = (1_u64 << 34) as f64;

/// A matmul with a bias. The fields are the features of the same names.
#[derive(Clone, Copy, Debug)]
#[allow(missing_docs)]
pub struct Matmul {
    pub batch: usize,
    pub m: usize,
    pub k: usize,
    pub n: usize,
    pub activation_bits: usize,
    pub weight_bits: usize,
    pub result_bits: usize,
    pub constant_weights: bool,
    pub copies_input: bool,
    pub copies_output: bool,
    /// Whether the reader of the result is one for which rows are aligned without any padding.
    pub aligns_output: bool,
}

/// What is done to each row.
#[derive(Clone, Copy, Debug)]
#[allow(missing_docs)]
pub enum RowOp {
    /// This many cheap elementwise ops.
    Maps(usize),
    Norm {
        centered: bool,
    },
    Softmax,
}

/// One operator, between the neighbours that it would have in a model.
#[derive(Clone, Copy, Debug)]
#[allow(missing_docs)]
pub enum Probe {
    Matmul(Matmul),
    Rows { rows: usize, width: usize, op: RowOp },
}

impl Probe {
    /// The probe that `question` describes, unless it is empty or very large.
    /// A conv is timed as the matmul of the same sizes.
    pub fn of(question: &Question) -> Option<Self> {
        let size = |name| usize::try_from(question.feature(name)?).ok().filter(|&size| size > 0);
        let flag = |name| question.feature(name).map(|value| value != 0);
        let probe = match question.topic() {
            Topic::NormStrategy => {
                let op = RowOp::Norm { centered: flag("centered")? };
                Self::Rows { rows: size("rows")?, width: size("width")?, op }
            }
            Topic::Threads if size("k").is_none() => {
                let (rows, width) = (size("m")?, size("n")?);
                let effort = size("cycles")?.checked_mul(Cost::PER_CYCLE as usize)? / rows / width;
                // The question gives a cost and names no op. Ops that cost alike gain alike from
                // threads, so one of about that effort per element stands in. The cost model
                // charges 40 for a norm, 64 for a softmax and 20 for a cheap map.
                let op = match effort {
                    30..55 if rows > 1 => RowOp::Norm { centered: true },
                    55..90 if rows > 1 => RowOp::Softmax,
                    _ => RowOp::Maps(((effort + 10) / 20).clamp(1, 16)),
                };
                Self::Rows { rows, width, op }
            }
            Topic::PadMm | Topic::GemmTile | Topic::GemmBlocking | Topic::Threads => {
                Self::Matmul(Matmul {
                    batch: size("batch").unwrap_or(1),
                    m: size("m")?,
                    k: size("k")?,
                    n: size("n")?,
                    activation_bits: size("activation_bits")?,
                    weight_bits: size("weight_bits").or(size("activation_bits"))?,
                    result_bits: size("result_bits").unwrap_or(32),
                    constant_weights: flag("constant_weights").unwrap_or(true),
                    copies_input: flag("copies_input").unwrap_or(false),
                    copies_output: flag("copies_output").unwrap_or(true),
                    aligns_output: size("output_alignment") >= Some(64) && size("n")? % 16 != 0,
                })
            }
            // `Topic` is non-exhaustive. The cost model answers a question that has no probe.
            _ => return None,
        };
        probe.is_affordable().then_some(probe)
    }

    fn is_affordable(&self) -> bool {
        match *self {
            Self::Rows { rows, width, .. } => rows as f64 * width as f64 <= MOST_ELEMENTS,
            Self::Matmul(Matmul { batch, m, k, n, .. }) => {
                let [batch, m, k, n] = [batch, m, k, n].map(|size| size as f64);
                batch * (m * k + k * n + m * n) <= MOST_ELEMENTS
                    && batch * m * k * n <= MOST_MULTIPLY_ADDS
            }
        }
    }

    /// The graph, as text. Its constants repeat one value, which takes no time to make.
    pub(super) fn source(&self) -> String {
        let body = match *self {
            Self::Matmul(matmul) => matmul.source(),
            Self::Rows { rows, width, op } => rows_source(rows, width, op),
        };
        format!("gir 1\n{body}\noutput y = %y\n")
    }
}

fn rows_source(rows: usize, width: usize, op: RowOp) -> String {
    let body = match op {
        RowOp::Maps(count) => {
            let map = |index: usize| {
                let function = ["min", "max"][index % 2];
                let result =
                    if index + 1 == count { "y".to_owned() } else { (index + 1).to_string() };
                format!("%{result} = {function}(%{index}, 0.5) @{SUBJECT}\n")
            };
            (0..count).map(map).collect()
        }
        RowOp::Softmax => format!("%y = softmax(%0) @{SUBJECT}"),
        RowOp::Norm { centered } => {
            let (norm, scaled, bias) = match centered {
                true => ("layer_norm", "scaled", "%y = add(%scaled, %bias)"),
                false => ("rms_norm", "y", ""),
            };
            format!(
                "%weight = constant f32[1, {width}] splat(1.5)
                 %bias = constant f32[1, {width}] splat(0.5)
                 %norm = {norm}(%0, epsilon=0.00001) @{SUBJECT}
                 %{scaled} = mul(%norm, %weight)
                 {bias}"
            )
        }
    };
    // The reshape keeps the producer in a step of its own.
    format!(
        "input x : f32[{rows} * {width}]
         %produced = max(%x, 0)
         %0 = reshape(%produced, shape=[{rows}, {width}])
         {body}"
    )
}

impl Matmul {
    /// Eight-bit activations may have been widened to 16 bits.
    fn is_integer(&self) -> bool {
        self.activation_bits < 32 && self.weight_bits == 8
    }

    fn source(&self) -> String {
        let Self { batch, m, k, n, .. } = *self;
        let dtype = if self.is_integer() { "u8" } else { "f32" };
        let activations = self.operand("a", dtype, &format!("{batch}, {m}, {k}"));
        let result = match self.is_integer() {
            true => format!(
                "%integers = matmul(%a, %w, u8 128, i8 0) @{SUBJECT}
                 %floats = cast(%integers, to=f32)
                 %scale = constant f32[1, 1, {n}] splat(0.001)
                 %matmul = mul(%floats, %scale)"
            ),
            false if self.constant_weights && self.weight_bits <= 8 => format!(
                "%matmul = quantized_matmul(%a, %w, 0.5, i8 0, bits={}, group=32, int8_activations={}) @{SUBJECT}",
                self.weight_bits,
                self.activation_bits == 8
            ),
            false => format!("%matmul = matmul(%a, %w) @{SUBJECT}"),
        };
        let store = match self.result_bits {
            8 => "quantize(%biased, 0.5, u8 128)",
            16 => "cast(%biased, to=bf16)",
            _ => "max(%biased, 0)",
        };
        let ending = match (self.copies_output, self.result_bits) {
            (true, _) => format!("%y = {store}"),
            (false, 8 | 16) => format!("%result = {store}\n{}", consumer("cast(%turned, to=f32)")),
            (false, _) if self.aligns_output => format!("%result = {store}\n%y = softmax(%result)"),
            (false, _) => format!("%result = {store}\n{}", consumer("neg(%turned)")),
        };
        format!(
            "{activations}
             {}
             {result}
             %bias = constant f32[1, 1, {n}] splat(0.5)
             %biased = add(%matmul, %bias)
             {ending}",
            self.weights()
        )
    }

    /// An operand that is computed at run time.
    fn operand(&self, name: &str, dtype: &str, shape: &str) -> String {
        let producer = match dtype {
            _ if self.copies_input => return format!("input {name} : {dtype}[{shape}]"),
            "f32" => format!("max(%{name}_source, 0)"),
            _ => format!("quantize(%{name}_source, 0.01, {dtype} 0)"),
        };
        format!("input {name}_source : f32[{shape}]\n%{name} = {producer}")
    }

    fn weights(&self) -> String {
        let Self { batch, k, n, .. } = *self;
        match (self.is_integer(), self.weight_bits) {
            (true, _) if !self.constant_weights => {
                self.operand("w", "i8", &format!("{batch}, {k}, {n}"))
            }
            _ if !self.constant_weights => self.operand("w", "f32", &format!("{batch}, {k}, {n}")),
            (_, 32) => format!("%w = broadcast(0.5, shape=[{k}, {n}])"),
            (_, 16) => {
                format!(
                    "%narrow = broadcast(bf16 0.5, shape=[{k}, {n}])\n%w = cast(%narrow, to=f32)"
                )
            }
            _ => format!("%w = broadcast(i8 3, shape=[{k}, {n}])"),
        }
    }
}

/// Reads `%result` through a view, which keeps `op` in a step of its own.
fn consumer(op: &str) -> String {
    format!("%turned = transpose(%result, axes=[0, 1, 2])\n%y = {op}")
}
