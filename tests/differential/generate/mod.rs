//! Random graphs. Each grows by a few *moves*: single ops, or whole patterns that passes look for.

mod control;
mod gemms;
mod images;
mod ops;
mod patterns;

use fastrand::Rng;
use graphc_ir::{
    Builder, Constant, DType, Dim, Extents, Function, Graph, Limits, Origin, Result, Shape, Span,
    Type, Value, ensure,
};
use strum::VariantArray;

/// Around the edges of vectors, tiles and panels.
const EDGES: [usize; 20] =
    [5, 6, 7, 8, 9, 12, 13, 15, 16, 17, 24, 25, 31, 32, 33, 48, 63, 64, 65, 97];
/// Beyond a strip, a block of rows and a KC block.
const LONG: [usize; 5] = [129, 257, 520, 1030, 1100];
const MOST_ELEMENTS: i64 = 20_000;

type Move = fn(&mut Generator) -> Result<Value>;

/// Each move, with how often it is made.
const MOVES: &[(usize, Move)] = &[
    (16, Generator::any_map),
    (10, Generator::arithmetic),
    (4, Generator::conversion),
    (8, Generator::view),
    (6, Generator::along_axes),
    (3, Generator::concat),
    (2, Generator::pad),
    (3, Generator::gather),
    (2, Generator::scatter),
    (1, Generator::counting),
    (1, Generator::suppress),
    (1, Generator::non_max_suppression),
    (1, Generator::roi_align),
    (1, Generator::fft),
    (2, Generator::pool),
    (7, Generator::float_gemm),
    (7, Generator::integer_gemm),
    (3, Generator::dequantized_gemm),
    (2, Generator::quantized_weights),
    (3, Generator::quantized_matmul),
    (1, Generator::quantized_table),
    (2, Generator::projections),
    (1, Generator::wide_conv),
    (2, Generator::image_layer),
    (2, Generator::outer_conv),
    (2, Generator::quantized_sum),
    (2, Generator::quantized_activation),
    (4, Generator::composite),
    (3, Generator::spelled_norm),
    (3, Generator::spelled_activation),
    (2, Generator::spelled_row_quantization),
    (1, Generator::rotary),
    (6, Generator::attention),
    (3, Generator::looped),
    (1, Generator::branched),
    (3, Generator::sized_by_data),
];

struct Generator {
    b: Builder,
    rng: Rng,
    symbols: Vec<Dim>,
    /// The values that later moves may read.
    pool: Vec<Value>,
    outputs: Vec<Value>,
    /// Whether the current move is to be a near miss of its pattern.
    is_spoiled: bool,
    /// The number of bodies around it.
    depth: usize,
}

pub fn graph(seed: u64) -> Graph {
    let mut rng = Rng::with_seed(!seed);
    let mut b = Builder::new(Extents::default(), Limits::default());
    let count = rng.usize(..3);
    let mut declare = |name: &str| b.extents().declare(name.into(), rng.i64(2..20));
    let symbols: Vec<_> = ["m", "n"].into_iter().take(count).map(&mut declare).collect();
    b.input("sizes", Type::new(DType::U8, &symbols)).unwrap();
    let mut generator = Generator::new(b, rng, symbols, 0);
    generator.make_moves(6);
    let Generator { b, pool, mut outputs, .. } = generator;
    let mut live = b.graph().ancestors(outputs.iter().copied(), |_| false);
    for value in pool.into_iter().rev() {
        if !live.contains(&value) {
            outputs.push(value);
            live.extend(b.graph().ancestors([value], |_| false));
        }
    }
    b.finish(outputs.into_iter().enumerate().map(|(index, x)| (format!("y{index}"), x))).unwrap()
}

impl Generator {
    fn new(b: Builder, rng: Rng, symbols: Vec<Dim>, depth: usize) -> Self {
        Self { b, rng, symbols, pool: Vec::new(), outputs: Vec::new(), is_spoiled: false, depth }
    }

    fn make_moves(&mut self, most: usize) {
        let mut moves = self.rng.usize(1..=most);
        while moves > 0 {
            moves -= usize::from(self.make_a_move().is_ok());
        }
    }

    fn make_a_move(&mut self) -> Result<()> {
        let weighted: Vec<_> =
            MOVES.iter().flat_map(|&(weight, make)| std::iter::repeat_n(make, weight)).collect();
        self.is_spoiled = self.one_in(3);
        let value = self.pick(&weighted)(self)?;
        self.check_size(&self.b.shape(value))?;
        self.pool.push(value);
        if self.one_in(8) {
            self.outputs.push(value);
        }
        Ok(())
    }

    fn check_size(&self, shape: &[Dim]) -> Result<()> {
        let hints = |dim| self.b.graph().extents().hint(dim).max(1);
        let elements = shape.iter().map(hints).fold(1, i64::saturating_mul);
        ensure!(elements <= MOST_ELEMENTS && shape.len() < 7, Limit, "too large");
        Ok(())
    }

    fn one_in(&mut self, count: usize) -> bool {
        self.rng.usize(..count) == 0
    }

    fn pick<T: Clone>(&mut self, choices: &[T]) -> T {
        choices[self.rng.usize(..choices.len())].clone()
    }

    /// Whether this is the place where a pattern goes wrong.
    fn slips(&mut self) -> bool {
        self.is_spoiled && self.one_in(6)
    }

    /// An intermediate of a pattern, which may be shared or changed.
    fn inner(&mut self, x: Value) -> Result<Value> {
        match self.slips().then(|| self.rng.u8(..4)) {
            Some(0) => self.outputs.push(x),
            Some(1) if self.check_size(&self.b.shape(x)).is_ok() => self.pool.push(x),
            Some(2) if self.b.dtype(x) != DType::Bool => return self.b.map(Function::Neg, &[x]),
            _ => {}
        }
        Ok(x)
    }

    /// A function within a pattern. Its operands come in any order that keeps the meaning, unless
    /// the pattern slips.
    fn map(&mut self, function: Function, operands: &[Value]) -> Result<Value> {
        use Function::*;
        let mut operands = operands.to_vec();
        let commutes = matches!(function, Add | Mul | Min | Max);
        if operands.len() == 2 && if commutes { self.rng.bool() } else { self.slips() } {
            operands.reverse();
        }
        let result = self.b.map(function, &operands)?;
        self.check_size(&self.b.shape(result))?;
        self.inner(result)
    }

    fn map_with(&mut self, function: Function, x: Value, number: f64) -> Result<Value> {
        let number = if self.slips() { number * self.pick(&[1.01, -1.0, 2.0]) } else { number };
        let number = self.b.scalar(self.b.dtype(x), number)?;
        self.map(function, &[x, number])
    }

    fn fixed_extent(&mut self) -> usize {
        match self.rng.u8(..60) {
            0 => 0,
            1..9 => 1,
            9..30 => self.rng.usize(2..5),
            30..57 => self.pick(&EDGES),
            _ => self.pick(&LONG),
        }
    }

    fn extent(&mut self) -> Dim {
        if self.symbols.is_empty() || !self.one_in(3) {
            return self.fixed_extent().into();
        }
        let symbol = self.pick(&self.symbols.clone());
        if self.one_in(8) { symbol * self.rng.i64(1..3) + self.rng.i64(0..3) } else { symbol }
    }

    fn short_extent(&mut self) -> Dim {
        if self.one_in(4) { self.extent() } else { self.rng.usize(1..4).into() }
    }

    fn shape(&mut self, rank: usize) -> Shape {
        (0..rank)
            .map(|axis| if axis + 2 < rank { self.short_extent() } else { self.extent() })
            .collect()
    }

    /// A shape that broadcasts to `shape`.
    fn part_of(&mut self, shape: &[Dim]) -> Shape {
        let last = shape.len().saturating_sub(1);
        let style = self.rng.u8(..8);
        let keeps = |axis: usize| match style {
            0 | 1 => axis == last,
            2 => axis != last,
            3 => self.rng.bool(),
            _ => true,
        };
        let kept = (0..shape.len()).map(keeps).zip(shape);
        let part = kept.map(|(keeps, dim)| if keeps { dim.clone() } else { Dim::ONE });
        part.take(if style == 4 { 0 } else { usize::MAX }).collect()
    }

    fn dtype(&mut self) -> DType {
        if self.one_in(3) { self.pick(DType::VARIANTS) } else { DType::F32 }
    }

    fn input(&mut self, dtype: DType, shape: &[Dim]) -> Result<Value> {
        self.check_size(shape)?;
        let is_known = !shape.iter().any(|dim| self.b.graph().extents().is_run_time(dim));
        ensure!(is_known, Invalid, "no input has a size that the run gives");
        let name = format!("x{}", self.b.graph().inputs().len());
        self.b.input(&name, Type::new(dtype, shape))
    }

    /// A constant drawn from `low..high`, or an input if the shape is symbolic.
    fn drawn(&mut self, dtype: DType, shape: &[Dim], (low, high): (f64, f64)) -> Result<Value> {
        self.check_size(shape)?;
        let Some(shape) = shape.iter().map(Dim::as_usize).collect::<Option<Vec<_>>>() else {
            return self.input(dtype, shape);
        };
        let origin = Origin::Random { seed: self.rng.u64(..1000), low, high };
        let constant = Constant::new(dtype, &shape, origin)?;
        if constant.bytes() < 64 {
            self.b.constant(constant.load()?)
        } else {
            self.b.constant(constant)
        }
    }

    fn constant(&mut self, dtype: DType, shape: &[Dim]) -> Result<Value> {
        if shape.iter().all(|dim| *dim == 1) && self.one_in(3) {
            let number =
                self.pick(&[0.0, 0.0, 1.0, 1.0, -1.0, 2.0, 0.5, -0.0, f64::INFINITY, f64::NAN]);
            let scalar = self.b.scalar(dtype, number)?;
            return self.b.reshape(scalar, shape);
        }
        let range = match dtype {
            DType::Bool => (0.0, 2.0),
            DType::U8 => (0.0, 256.0),
            // Weights of 7 bits have kernels of their own.
            DType::I8 => {
                self.pick(&[(-128.0, 128.0), (-128.0, 128.0), (-64.0, 65.0), (-64.0, 66.0)])
            }
            _ if dtype.is_float() => (-1.5, 1.5),
            _ => (-3.0, 9.0),
        };
        self.drawn(dtype, shape, range)
    }

    /// What `make` gives, often behind a view.
    fn viewed(
        &mut self,
        dtype: DType,
        shape: &[Dim],
        make: fn(&mut Self, DType, &[Dim]) -> Result<Value>,
    ) -> Result<Value> {
        let (mut source, rank) = (shape.to_vec(), shape.len());
        match self.rng.u8(..if rank == 0 { 1 } else { 12 }) {
            1 | 2 => {
                let permutation = self.permutation(rank);
                permutation.iter().zip(shape).for_each(|(&from, dim)| source[from] = dim.clone());
                let x = make(self, dtype, &source)?;
                self.b.transpose(x, &permutation)
            }
            3 => {
                let (axis, step) = (self.rng.usize(..rank), self.pick(&[1_i64, 1, 2, -1]));
                source[axis] = &shape[axis] * step.abs() + 3;
                let start = if step < 0 { shape[axis].clone() } else { Dim::ONE };
                let x = make(self, dtype, &source)?;
                self.b.slice_axis(x, axis, Span { start, count: shape[axis].clone(), step })
            }
            4 => {
                source[self.rng.usize(..rank)] = Dim::ONE;
                let x = make(self, dtype, &source)?;
                self.b.broadcast(x, shape)
            }
            _ => make(self, dtype, shape),
        }
    }

    fn permutation(&mut self, rank: usize) -> Vec<usize> {
        let mut permutation: Vec<_> = (0..rank).collect();
        self.rng.shuffle(&mut permutation);
        permutation
    }

    /// A value of this very type: an earlier one, a constant or an input.
    fn operand(&mut self, dtype: DType, shape: &[Dim]) -> Result<Value> {
        let wanted = Type::new(dtype, shape);
        let mut earlier = self.pool.clone();
        earlier.retain(|&x| self.b.graph()[x].ty == wanted);
        match self.rng.u8(..4) {
            1.. if !earlier.is_empty() => Ok(self.pick(&earlier)),
            0 => self.viewed(dtype, shape, Self::constant),
            _ => self.viewed(dtype, shape, Self::input),
        }
    }

    /// Mostly a constant.
    fn weight(&mut self, dtype: DType, shape: &[Dim]) -> Result<Value> {
        if self.one_in(4) {
            self.operand(dtype, shape)
        } else {
            self.viewed(dtype, shape, Self::constant)
        }
    }

    /// An operand that broadcasts to `x`.
    fn beside(&mut self, x: Value, dtype: DType) -> Result<Value> {
        let shape = self.part_of(&self.b.shape(x));
        if shape == self.b.shape(x) {
            self.operand(dtype, &shape)
        } else {
            self.weight(dtype, &shape)
        }
    }

    /// A value to go on from, with a rank in `ranks`. It is usually a recent one.
    fn subject(&mut self, dtype: Option<DType>, ranks: std::ops::Range<usize>) -> Result<Value> {
        let mut earlier = self.pool.clone();
        earlier.retain(|&x| ranks.contains(&self.b.rank(x)));
        if earlier.is_empty() || self.one_in(6) {
            let rank = self.rng.usize(ranks.start..ranks.end.min(5));
            let (dtype, shape) = (dtype.unwrap_or_else(|| self.dtype()), self.shape(rank));
            let x = self.operand(dtype, &shape)?;
            self.pool.push(x);
            return Ok(x);
        }
        let x = if self.rng.bool() { earlier[earlier.len() - 1] } else { self.pick(&earlier) };
        dtype.map_or(Ok(x), |dtype| self.b.cast(x, dtype))
    }
}
