//! Random sequence models. Some have a layer through which padding reaches other positions.

use std::fmt::Write;

use fastrand::Rng;

pub const WIDTH: usize = 8;

pub struct Encoder {
    rng: Rng,
    source: String,
    nodes: usize,
    /// Its matmuls and attentions.
    pub gemms: usize,
    /// Whether every one of them can skip the padding.
    pub is_clean: bool,
    /// Whether the output has positions.
    pub has_positions: bool,
}

impl Encoder {
    /// It takes `ids` and `mask`, and gives `y`.
    pub fn random(seed: u64) -> Self {
        let source = "gir 1\ndim b = 3\ndim t = 7\ninput ids : i64[b, t]\ninput mask : i64[b, t]\n";
        let (rng, source) = (Rng::with_seed(seed), source.to_owned());
        let mut own = Self { rng, source, nodes: 0, gemms: 0, is_clean: true, has_positions: true };
        let mut x = own.embedding();
        for _ in 0..own.rng.usize(1..4) {
            x = own.attention(&x);
            x = if own.rng.usize(..5) == 0 { own.mixer(&x) } else { own.dense(&x) };
        }
        let y = own.head(&x);
        writeln!(own.source, "output y = {y}").unwrap();
        own
    }

    pub fn source(&self) -> &str {
        &self.source
    }

    fn node(&mut self, text: impl AsRef<str>) -> String {
        self.nodes += 1;
        writeln!(self.source, "%{} = {}", self.nodes, text.as_ref()).unwrap();
        format!("%{}", self.nodes)
    }

    /// Adds nodes one after another. `_` stands for the last.
    fn chain(&mut self, x: &str, steps: &[&str]) -> String {
        let step = |x: String, step: &&str| self.node(step.replace("(_", &format!("({x}")));
        steps.iter().fold(x.to_owned(), step)
    }

    fn weight(&mut self, shape: &str, size: f32) -> String {
        let seed = self.rng.u32(..);
        self.node(format!("constant f32[{shape}] random({seed}, -{size:?}, {size:?})"))
    }

    fn linear(&mut self, x: &str, width: usize) -> String {
        self.gemms += 1;
        let w = self.weight(&format!("{WIDTH}, {width}"), 0.6);
        self.node(format!("matmul({x}, {w})"))
    }

    fn embedding(&mut self) -> String {
        let (words, places) = (self.weight("50, 8", 1.0), self.weight("1, 64, 8", 1.0));
        let words = self.node(format!("gather({words}, %ids, axis=0)"));
        self.chain(&places, &["slice(_, counts=[1, t, 8])", &format!("add(_, {words})")])
    }

    fn dense(&mut self, x: &str) -> String {
        let (there, back): (&[&str], &[&str]) = match self.rng.usize(..4) {
            0 => (&["reshape(_, shape=[b*t, 8])"], &["reshape(_, shape=[b, t, 8])"]),
            1 => (
                &["transpose(_, axes=[1, 0, 2])", "reshape(_, shape=[b*t, 8])"],
                &["reshape(_, shape=[t, b, 8])", "transpose(_, axes=[1, 0, 2])"],
            ),
            _ => (&[], &[]),
        };
        let rows = self.chain(x, there);
        let rows = self.linear(&rows, WIDTH);
        let rows = self.node(format!("gelu({rows})"));
        let rows = self.chain(&rows, back);
        self.node(format!("add({rows}, {x})"))
    }

    /// A near miss: a layer that moves elements between positions or sequences.
    fn mixer(&mut self, x: &str) -> String {
        self.is_clean = false;
        let (taps, x) = (self.weight("8, 3, 8", 0.3), &self.dense(x));
        let conv = format!("conv(_, {taps}, before=[1], after=[1])");
        let mixed = match self.rng.usize(..7) {
            0 => self.chain(x, &[&conv]),
            1 => self.chain(x, &["reduce_max(_, axes=[1])"]),
            2 => self.chain(x, &["reduce_max(_, axes=[0])"]),
            3 => self.chain(x, &["scan_max(_, axis=1)"]),
            4 => self
                .chain(x, &["slice(_, starts=[0, t - 1, 0], counts=[b, t, 8], steps=[1, -1, 1])"]),
            5 => self.chain(x, &["pad(_, 0.0, before=[0, 1, 0])", "slice(_, counts=[b, t, 8])"]),
            _ => self.chain(x, &["reshape(_, shape=[b, 8, t])", "transpose(_, axes=[0, 2, 1])"]),
        };
        self.node(format!("add({mixed}, {x})"))
    }

    fn heads(&mut self, x: &str, count: usize, gain: f32) -> String {
        let (flat, split) =
            (self.linear(x, 4 * count), format!("reshape(_, shape=[b, t, {count}, 4])"));
        self.chain(
            &flat,
            &[&format!("mul(_, {gain:?})"), &split, "transpose(_, axes=[0, 2, 1, 3])"],
        )
    }

    fn attention(&mut self, x: &str) -> String {
        let normal = self.node(format!("layer_norm({x}, epsilon=0.00001)"));
        // Scores this large outweigh a mask of -10,000.
        let gain = if self.rng.usize(..8) == 0 { 2e4 } else { 1.0 };
        let groups = self.rng.usize(1..3);
        let q = self.heads(&normal, 2, gain);
        let [k, v] = [(); 2].map(|()| self.heads(&normal, groups, 1.0));
        let (mask, replaces) = (self.mask(), self.rng.usize(..4) == 0);
        self.gemms += 1;
        let flags = format!("scale=0.5, zero_nan=true, mask_replaces={replaces}");
        let heads = self.node(format!("attention({q}, {k}, {v}, {mask}, {flags})"));
        let add = format!("add(_, {x})");
        self.chain(
            &heads,
            &["transpose(_, axes=[0, 2, 1, 3])", "reshape(_, shape=[b, t, 8])", &add],
        )
    }

    fn mask(&mut self) -> String {
        let fill = self.rng.choice(["-inf", "-3.4028235e38", "-10000.0", "-65504.0"]).unwrap();
        let live = self.chain("%mask", &["cast(_, to=bool)", "reshape(_, shape=[b, 1, 1, t])"]);
        let positions = self.node("iota(length=t)");
        let query = self.chain(&positions, &["reshape(_, shape=[1, 1, t, 1])"]);
        let key = self.chain(&positions, &["reshape(_, shape=[1, 1, 1, t])"]);
        let (causal, distance) = (format!("less_equal(_, {query})"), format!("sub(_, {key})"));
        let and_live = format!("and(_, {live})");
        let kind = self.rng.usize(..10);
        let live = match kind {
            0 | 1 => self.chain(&key, &[&causal, &and_live]),
            2 => self.chain(&query, &[&distance, "abs(_)", "less(_, i64 3)", &and_live]),
            // Masks that differ from the one that the option names.
            3 => self.chain("%ids", &["less(_, i64 35)", "reshape(_, shape=[b, 1, 1, t])"]),
            4 => self.chain(&key, &["equal(_, i64 0)", &format!("or(_, {live})")]),
            5 => self.chain("%mask", &["cast(_, to=bool)", "reshape(_, shape=[b, 1, t, 1])"]),
            _ => live,
        };
        self.is_clean &= kind != 5;
        let mask = self.node(format!("select({live}, 0.0, {fill})"));
        if kind != 6 {
            return mask;
        }
        let bias = self.weight("1, 2, 64, 64", 2.0);
        self.chain(&bias, &["slice(_, counts=[1, 2, t, t])", &format!("add(_, {mask})")])
    }

    fn head(&mut self, x: &str) -> String {
        let kind = self.rng.usize(..10);
        if kind > 5 {
            return self.linear(x, 5);
        }
        self.has_positions = false;
        let weights = self.chain("%mask", &["cast(_, to=f32)", "reshape(_, shape=[b, t, 1])"]);
        let pooled = match kind {
            0 => self.chain(x, &["slice(_, counts=[b, 1, 8])"]),
            1 => self.chain(x, &[&format!("mul(_, {weights})"), "reduce_sum(_, axes=[1])"]),
            2 => {
                let masked = format!("select(_, {x}, -9.0)");
                self.chain(&weights, &["cast(_, to=bool)", &masked, "reduce_max(_, axes=[1])"])
            }
            3 => self.chain(&weights, &["reshape(_, shape=[b, 1, t])", &format!("matmul(_, {x})")]),
            4 => {
                // Each sequence picks a row of the whole batch, from either end.
                let picks = ["reduce_sum(_, axes=[1])", "sub(_, i64 1)"];
                let (rows, flat) = (self.chain("%mask", &picks), "reshape(_, shape=[b*t, 8])");
                self.chain(x, &[flat, &format!("gather(_, {rows}, axis=0)")])
            }
            _ => {
                self.is_clean = false;
                self.chain(x, &["reduce_sum(_, axes=[1])"])
            }
        };
        // This width is also a length in the tests, and must not be taken for positions.
        let flat = self.chain(&pooled, &["reshape(_, shape=[b, 8])"]);
        self.chain(&flat, &["tanh(_)"])
    }
}
