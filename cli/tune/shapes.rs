//! Random probes, with sizes like those of real models and awkward ones too.

use fastrand::Rng;
use graphc_heuristics::Topic;
use graphc_tune::{Matmul, Probe, RowOp};

/// The bits of activations and of weights, each as often as it is drawn. On a CPU without bf16
/// products, the last comes out as the one before it.
const TYPES: [[usize; 2]; 10] =
    [[32, 32], [32, 32], [32, 32], [32, 32], [8, 8], [8, 8], [8, 8], [32, 8], [32, 16], [16, 16]];

/// A probe that is likely to raise a question on `topic`, and quick to time.
pub(super) fn draw(topic: Topic, rng: &mut Rng) -> Probe {
    match topic {
        Topic::NormStrategy => {
            let op = RowOp::Norm { centered: rng.u8(..3) > 0 };
            rows(rng, op, 32 << 10, 1 << 21)
        }
        // Beyond these sizes, threads always pay.
        Topic::Threads => match rng.u8(..6) {
            0 => rows(rng, RowOp::Softmax, 2048, 1 << 18),
            1 => rows(rng, RowOp::Norm { centered: true }, 2048, 1 << 18),
            2 => {
                let op = RowOp::Maps(rng.usize(1..=4));
                rows(rng, op, 2048, 1 << 18)
            }
            _ => Probe::Matmul(product(rng, [256, 1024, 1024], 1 << 23)),
        },
        Topic::PadMm => {
            let product = product(rng, [2048, 4096, 4096], 1 << 26);
            let Matmul { activation_bits, weight_bits, m, k, n, .. } = product;
            let constant_weights = activation_bits != weight_bits || rng.u8(..4) > 0;
            let is_batched = !constant_weights && m * k * n <= 1 << 22;
            Probe::Matmul(Matmul {
                batch: if is_batched { rng.usize(1..=12) } else { 1 },
                result_bits: if activation_bits == 8 && rng.bool() { 8 } else { 32 },
                constant_weights,
                copies_input: rng.u8(..4) == 0,
                copies_output: rng.u8(..4) == 0,
                aligns_output: rng.u8(..4) == 0,
                ..product
            })
        }
        _ => Probe::Matmul(product(rng, [4096, 8192, 4096], 1 << 28)),
    }
}

/// Even on a logarithmic scale. Half are round, as 64 and 768 are.
fn extent(rng: &mut Rng, least: usize, most: usize) -> usize {
    let size = (least as f64 * (most as f64 / least as f64).powf(rng.f64())).round() as usize;
    let unit = 1 << size.ilog2().saturating_sub(1);
    if rng.bool() { size } else { (size + unit / 2) / unit * unit }
}

fn rows(rng: &mut Rng, op: RowOp, widest: usize, most_elements: usize) -> Probe {
    let width = extent(rng, 4, widest);
    Probe::Rows { rows: extent(rng, 1, (most_elements / width).min(2048)), width, op }
}

fn product(rng: &mut Rng, [m, k, n]: [usize; 3], most_products: usize) -> Matmul {
    let [activation_bits, weight_bits] = TYPES[rng.usize(..TYPES.len())];
    let most_products = most_products * 32 / activation_bits;
    loop {
        let [m, k, n] = [extent(rng, 1, m), extent(rng, 8, k), extent(rng, 8, n)];
        if m * k * n <= most_products && (m * k).max(k * n).max(m * n) <= 1 << 22 {
            return Matmul {
                batch: 1,
                m,
                k,
                n,
                activation_bits,
                weight_bits,
                result_bits: 32,
                constant_weights: true,
                copies_input: false,
                copies_output: true,
                aligns_output: false,
            };
        }
    }
}
