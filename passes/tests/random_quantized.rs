//! `scale-fusion` on random spellings of quantised matmuls.
//!
//! The scales are powers of two and K is short, so every order of operations is exact.

use fastrand::Rng;
use graphc_ir::Function::{Add, Dequantize, Max, Mul, Quantize};
use graphc_ir::{
    Builder, DType, Dim, Extents, Graph, Limits, Op, Result, Shape, Sizes, Span, Tensor, Value,
    interpret,
};
use graphc_passes::{Context, PASSES, Settings};
use graphc_plan::machine::{Caches, Target};

struct QuantizedGenerator {
    builder: Builder,
    rng: Rng,
    inputs: Vec<Tensor>,
}

impl QuantizedGenerator {
    /// An input or a constant, with elements from `choices`.
    fn tensor(&mut self, dtype: DType, shape: &[Dim], choices: &[f64]) -> Result<Value> {
        let shape: Vec<_> = shape.iter().filter_map(Dim::as_usize).collect();
        let elements = std::iter::repeat_with(|| choices[self.rng.usize(..choices.len())]);
        let tensor = Tensor::from_floats(dtype, &shape, elements)?;
        if self.rng.u8(..3) > 0 {
            return self.builder.constant(tensor);
        }
        self.inputs.push(tensor.clone());
        self.builder.input(&format!("x{}", self.inputs.len()), tensor.ty())
    }

    /// A tensor that broadcasts to `shape`.
    fn parameter(&mut self, dtype: DType, shape: &[Dim], choices: &[f64]) -> Result<Value> {
        let rank = if self.rng.u8(..3) == 0 { 0 } else { shape.len() };
        let keep = |extent: &Dim| if self.rng.u8(..3) == 0 { extent.clone() } else { Dim::ONE };
        let shape: Shape = shape[..rank].iter().map(keep).collect();
        self.tensor(dtype, &shape, choices)
    }

    fn scale(&mut self, shape: &[Dim]) -> Result<Value> {
        self.parameter(DType::F32, shape, &[0.5, 1.0, 2.0, -1.0])
    }

    /// A shape with as many elements as `shape`.
    fn refactored(&mut self, shape: &[Dim]) -> Shape {
        let (mut rest, mut factors) =
            (shape.iter().filter_map(Dim::as_usize).product(), Vec::new());
        for factor in (0..self.rng.u8(..4)).map(|_| self.rng.usize(1..5)).collect::<Vec<_>>() {
            if rest % factor == 0_usize {
                rest /= factor;
                factors.push(factor);
            }
        }
        factors.insert(self.rng.usize(..=factors.len()), rest);
        factors.into_iter().map(Dim::from).collect()
    }

    /// Dequantised floats that come to `shape` by way of some views, a pad or a lookup.
    fn dequantized(&mut self, shape: &[Dim], steps: u8) -> Result<Value> {
        let (axis, mut source) = (self.rng.usize(..shape.len()), shape.to_vec());
        let (op, other) = match self.rng.u8(..6) {
            _ if steps == 0 => {
                let dtype = if self.rng.bool() { DType::U8 } else { DType::I8 };
                let integers = self.tensor(dtype, shape, &[0.0, 1.0, 2.0, 5.0, -3.0])?;
                let (scale, zero) =
                    (self.scale(shape)?, self.parameter(dtype, shape, &[0.0, 2.0])?);
                return self.builder.map(Dequantize, &[integers, scale, zero]);
            }
            0 => {
                let mut axes = Vec::from_iter(0..shape.len());
                self.rng.shuffle(&mut axes);
                axes.iter().zip(shape).for_each(|(&from, extent)| source[from] = extent.clone());
                (Op::Transpose(axes), None)
            }
            1 => {
                let mut spans: Vec<_> = shape.iter().map(Span::whole).collect();
                source[axis] = &shape[axis] * 2;
                (spans[axis].start, spans[axis].step) = (&source[axis] - 1, -2);
                (Op::Slice(spans), None)
            }
            2 if shape[axis] != 1 => {
                let mut widths = vec![(Dim::ZERO, Dim::ZERO); shape.len()];
                (widths[axis].0, source[axis]) = (Dim::ONE, &shape[axis] - 1);
                (Op::Pad(widths), Some(self.builder.scalar(DType::F32, 0.0)?))
            }
            3 => {
                source[axis] = 3.into();
                let indices = self.tensor(DType::I64, &shape[axis..=axis], &[0.0, 1.0, -1.0])?;
                (Op::Gather { axis }, Some(indices))
            }
            _ => {
                source = self.refactored(shape);
                (Op::Reshape(shape.to_vec()), None)
            }
        };
        let x = self.dequantized(&source, steps - 1)?;
        self.builder.add(op, &Vec::from_iter([x].into_iter().chain(other)))
    }

    fn epilogue_step(&mut self, x: Value) -> Result<Value> {
        let shape = self.builder.shape(x);
        let scale = self.scale(&shape)?;
        match self.rng.u8(..7) {
            0 | 1 => {
                let shape = self.refactored(&shape);
                self.builder.reshape(x, &shape)
            }
            2 => self.builder.map(Add, &[scale, x]),
            3 => self.builder.map_with(Max, x, 0.0),
            4 => {
                let other = self.scale(&shape)?;
                let both = self.builder.map(Mul, &[scale, other])?;
                self.builder.map(Mul, &[both, x])
            }
            _ => self.builder.map(Mul, &[x, scale]),
        }
    }

    fn graph(mut self) -> Result<(Graph, Vec<Tensor>)> {
        let [batch, m, k, n] = [(); 4].map(|()| Dim::from([1, 2, 4, 6][self.rng.usize(..4)]));
        let steps = [self.rng.u8(..4), self.rng.u8(..4)];
        let a = self.dequantized(&[batch.clone(), m, k.clone()], steps[0])?;
        let unbatched = usize::from(self.rng.u8(..4) > 0);
        let b = self.dequantized(&[batch, k, n][unbatched..], steps[1])?;
        let mut y = self.builder.matmul(a, b)?;
        for _ in 0..self.rng.u8(..5) {
            y = self.epilogue_step(y)?;
        }
        if self.rng.bool() {
            let scale = self.builder.scalar(DType::F32, 0.5)?;
            let zero = self.builder.scalar(DType::U8, self.rng.u8(..2).into())?;
            y = self.builder.map(Quantize, &[y, scale, zero])?;
        }
        Ok((self.builder.finish([("y".to_owned(), y)])?, self.inputs))
    }
}

#[test]
fn random_quantized_matmuls_keep_their_values() {
    const GRAPHS: u64 = 1000;
    let settings = Settings::new(Target::new([], Caches::default()));
    let pass = PASSES.iter().find(|pass| pass.name == "scale-fusion").unwrap();
    let mut integer_gemms = 0;
    for seed in 0..GRAPHS {
        let builder = Builder::new(Extents::default(), Limits::default());
        let generator =
            QuantizedGenerator { builder, rng: Rng::with_seed(seed), inputs: Vec::new() };
        let (before, inputs) = generator.graph().unwrap();
        let after = (pass.run)(&before, &mut Context::new(&settings))
            .unwrap_or_else(|error| panic!("{error}\n{before}"));
        after.verify().unwrap();
        let [expected, actual] = [&before, &after].map(|graph| {
            interpret::run(graph, &inputs, &Sizes::new()).unwrap()[0].to_floats().unwrap()
        });
        assert_eq!(expected, actual, "{before}\n{after}");
        integer_gemms += u64::from(after.values().any(|x| after[x].ty.dtype == DType::I32));
    }
    assert!(integer_gemms > GRAPHS / 10, "only {integer_gemms} became integer GEMMs");
}
