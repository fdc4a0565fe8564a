//! Loops and branches with random bodies, and sizes from data.

use std::collections::BTreeMap;

use graphc_ir::{
    Body, Builder, Control, DType, Dim, Extents, Flow, Function, Limits, Op, Reduction, Result,
    Span, Symbol, Type, Value, ensure,
};

use super::Generator;

const DEEPEST: usize = 2;

impl Generator {
    /// The symbols that a body is given.
    fn given(&self) -> BTreeMap<Symbol, Dim> {
        let symbols = self.b.graph().extents().symbols().keys();
        symbols.map(|symbol| (symbol.clone(), Dim::symbol(symbol.clone()))).collect()
    }

    fn inside(&mut self) -> Result<Self> {
        ensure!(self.depth < DEEPEST, Limit, "too deep");
        let extents = Extents::new(self.b.graph().extents().symbols().clone());
        let b = Builder::new(extents, Limits::default());
        Ok(Self::new(b, self.rng.fork(), self.symbols.clone(), self.depth + 1))
    }

    fn new_symbol(&mut self, hint: i64) -> (Symbol, Dim) {
        let count = self.b.graph().extents().symbols().len();
        let symbol = Symbol::from(format!("r{}_{count}", self.depth));
        (symbol.clone(), self.b.extents().declare(symbol, hint))
    }

    /// A few moves from `x`, an f32. Their last value, and something of the type of `x` that reads it.
    fn wander(&mut self, x: Value) -> Result<[Value; 2]> {
        self.pool.push(x);
        self.make_moves(3);
        let last = self.pool[self.pool.len() - 1];
        let wide = self.b.cast(last, DType::F32)?;
        let bounded = self.b.map(Function::Tanh, &[wide])?;
        let sum = self.b.reduce(Reduction::Sum, bounded, &Vec::from_iter(0..self.b.rank(last)))?;
        let (sum, half) = (self.b.reshape(sum, &[])?, self.b.map_with(Function::Mul, x, 0.5)?);
        Ok([last, self.b.map(Function::Add, &[half, sum])?])
    }

    fn input_types(&self) -> Vec<Type> {
        self.b.graph().inputs().iter().map(|&(_, input)| self.b.graph()[input].ty.clone()).collect()
    }

    fn operands_for(&mut self, types: &[Type]) -> Result<Vec<Value>> {
        types.iter().map(|ty| self.operand(ty.dtype, &ty.shape)).collect()
    }

    fn into_body(self, outputs: &[Value]) -> Result<Body> {
        Ok(self.b.finish((0..).map(|at| format!("y{at}")).zip(outputs.to_vec()))?.into())
    }

    /// An i64 of rank 0 from data, from 0 to `most`.
    fn count_up_to(&mut self, most: &Dim) -> Result<Value> {
        let any = self.input(DType::I64, &[])?;
        let (natural, most) =
            (self.b.map_with(Function::Max, any, 0.0)?, self.b.extent(most, DType::I64)?);
        self.b.map(Function::Min, &[natural, most])
    }

    pub(super) fn looped(&mut self) -> Result<Value> {
        let x = self.subject(Some(DType::F32), 1..4)?;
        let (ty, sizes, mut body) = (self.b.graph()[x].ty.clone(), self.given(), self.inside()?);
        let [is_while, grows, is_counted] =
            [3, 3, 2].map(|odds| self.depth == 0 && self.one_in(odds));
        let index = body.input(DType::I64, &[])?;
        let carried = match grows {
            true => {
                let length = body.new_symbol(self.b.graph().extents().hint(&ty.shape[0])).1;
                body.input(DType::F32, &[&[length], &ty.shape[1..]].concat())?
            }
            false => body.input(DType::F32, &ty.shape)?,
        };
        // Only the carried value may have the axis that grows.
        let start = if grows { body.input(DType::F32, &ty.shape)? } else { carried };
        let [last, mut next] = body.wander(start)?;
        if grows {
            next = body.b.concat(&[carried, next], 0)?;
        }
        let mut outputs = vec![next, last];
        if is_while {
            outputs.push(body.b.map_with(Function::Less, index, self.rng.i64(0..4) as f64)?);
        }

        let most = if self.one_in(3) { self.short_extent() } else { self.rng.usize(..5).into() };
        let count =
            if is_counted { self.count_up_to(&most)? } else { self.b.extent(&most, DType::I64)? };
        let operands = [vec![count, x], self.operands_for(&body.input_types()[2..])?].concat();
        let (mut results, mut binds) = (vec![ty, body.b.graph()[last].ty.clone()], Vec::new());
        results[1].shape.insert(0, most);
        self.check_size(&results[1].shape)?;
        let body = body.into_body(&outputs)?;
        for (result, is_open) in results.iter_mut().zip([grows, is_while || is_counted]) {
            if is_open {
                let (symbol, dim) =
                    self.new_symbol(self.b.graph().extents().hint(&result.shape[0]));
                result.shape[0] = dim;
                binds.push(symbol);
            }
        }
        let flow = Flow::Loop { carried: 1, is_while };
        let results = self
            .b
            .control(Control { flow, bodies: vec![body], sizes, results, binds }, &operands)?;
        self.pool.push(results[1]);
        Ok(results[0])
    }

    pub(super) fn branched(&mut self) -> Result<Value> {
        let x = self.subject(Some(DType::F32), 0..4)?;
        let (mut types, sizes) = (vec![self.b.graph()[x].ty.clone()], self.given());
        let mut sides = Vec::new();
        for _ in 0..2 {
            let mut side = self.inside()?;
            let inputs = types.iter().map(|ty| side.input(ty.dtype, &ty.shape));
            let inputs = inputs.collect::<Result<Vec<_>>>()?;
            let [_, result] = side.wander(inputs[0])?;
            types = side.input_types();
            sides.push((side, result));
        }
        let mut bodies = Vec::new();
        for (mut side, result) in sides {
            for ty in &types[side.input_types().len()..] {
                side.input(ty.dtype, &ty.shape)?;
            }
            bodies.push(side.into_body(&[result])?);
        }
        let operands =
            [vec![self.input(DType::Bool, &[])?, x], self.operands_for(&types[1..])?].concat();
        types.truncate(1);
        let control = Control { flow: Flow::If, bodies, sizes, results: types, binds: Vec::new() };
        Ok(self.b.control(control, &operands)?[0])
    }

    /// The start of an axis, as long as data says.
    pub(super) fn sized_by_data(&mut self) -> Result<Value> {
        ensure!(self.depth == 0, Limit, "a body's results would need symbols");
        let x = self.subject(None, 1..5)?;
        let axis = self.rng.usize(..self.b.rank(x));
        let extent = self.b.shape(x)[axis].clone();
        let size = self.count_up_to(&extent)?;
        let (symbol, count) = self.new_symbol(self.b.graph().extents().hint(&extent));
        self.b.add(Op::Bind(symbol), &[size])?;
        self.b.slice_axis(x, axis, Span::whole(&count))
    }
}
