//! The part of the verifier which sees that no kernel takes bytes for another type.

use std::collections::BTreeMap;

use graphc_ir::DType::{self, Bool, F32, I32, I64, U8};
use graphc_ir::{Flow, Result, Type, bail, ensure};

use crate::machine::{Argument, Contents, EpilogueOp, Formal, Routine, RowFormat, ZeroType};
use crate::{
    Address, GemmLoop, HostWork, KernelCall, Nest, Packed, Place, Plan, Step, Storage, Weight, Work,
};

fn check_arguments(signature: &[Formal], mut given: BTreeMap<Argument, Contents>) -> Result<()> {
    for &Formal { argument, contents, is_optional } in signature {
        match given.remove(&argument) {
            None => ensure!(is_optional, Internal, "{argument} is missing"),
            Some(given) if contents.admits(given) => {}
            Some(Contents::Elements(dtype)) => bail!(Internal, "{argument} can't be {dtype}"),
            Some(Contents::Bits(_) | Contents::Taps) => bail!(Internal, "{argument} can't be taps"),
        }
    }
    given.keys().try_for_each(|extra| bail!(Internal, "it takes no {extra}"))
}

impl Packed {
    pub(crate) fn check_types(&self) -> Result<()> {
        let Routine::Pack { packing, .. } = self.kernel.routine else {
            bail!(Internal, "{} does not pack", self.kernel)
        };
        ensure!(packing == self.packing, Internal, "{} gives another layout", self.kernel);
        let has_zeros =
            self.groups.zeros == ZeroType::Uniform || self.sources.len() == Self::SOURCES.len();
        ensure!(has_zeros, Internal, "zero is missing");
        let sources = self.sources.iter().map(|source| source.recipe.ty().dtype);
        let blocks = Self::SOURCES.into_iter().zip(sources).chain([(Argument::Y, U8)]);
        let given = blocks.map(|(argument, dtype)| (argument, Contents::Elements(dtype))).collect();
        check_arguments(&self.kernel.routine.signature(), given)
            .map_err(|error| error.within(self.kernel))
    }
}

impl Plan {
    pub(crate) fn check_types(&self, step: &Step) -> Result<()> {
        for (index, (operand, at)) in step.nest.operands.iter().zip(&step.addresses).enumerate() {
            let packing = match &step.nest.work {
                Work::Gemm(gemm) if index == GemmLoop::PANELS => {
                    Some(gemm.microkernel.gemm().packing)
                }
                _ => None,
            };
            let stored = match self.buffers[at.buffer].storage {
                Storage::Input(position) => self.inputs[position].1.dtype,
                Storage::Output(position) if self.pages(position).is_some() => DType::U64,
                Storage::Output(position) => self.outputs[position].1.dtype,
                Storage::Weight(id) => match &self.weights[id] {
                    Weight::Plain(recipe) => recipe.ty().dtype,
                    Weight::Packed(packed) => {
                        let suits = packing.is_none_or(|packing| packing == packed.packing);
                        ensure!(suits, Internal, "x{index} is packed for another microkernel");
                        continue;
                    }
                },
                Storage::Arena(_) => continue,
            };
            // A bitcast keeps the size, and an f32 matrix may be its own panel.
            let is_alike =
                stored.size() == operand.dtype.size() || (packing.is_some() && stored == F32);
            ensure!(is_alike, Internal, "x{index} takes {stored} for {}", operand.dtype);
        }
        self.check_control_types(step)?;
        step.nest.check_types()
    }

    /// Whether the last operand of `step` is the output at this position.
    fn is_written_by(&self, step: &Step, output: usize) -> bool {
        let is_it = |at: &Address| self.buffers[at.buffer].storage == Storage::Output(output);
        step.addresses.last().is_some_and(|at| is_it(at) && at.offset == 0)
    }

    fn check_control_types(&self, step: &Step) -> Result<()> {
        let Work::Host(work) = &step.nest.work else { return Ok(()) };
        let types =
            step.nest.operands.iter().map(|operand| {
                Type::new(operand.dtype, operand.axes.iter().map(|axis| &axis.extent))
            });
        let (types, integer) = (Vec::from_iter(types), Type { dtype: I64, shape: Vec::new() });
        let fits = match *work {
            HostWork::Interpret(..) => true,
            HostWork::Append(output) => self.pages(output).is_some_and(|format| {
                let cache = &self.outputs[output].1.shape;
                let fits = |rows: &Type| {
                    (rows.dtype, rows.rank()) == (format.dtype, 4)
                        && [0, 1, 3].iter().all(|&axis| rows.shape[axis] == cache[axis])
                };
                matches!(&types[..], [rows, _] if fits(rows)) && self.is_written_by(step, output)
            }),
            HostWork::Journal(output) => {
                matches!(&types[..], [indices, _] if (indices.dtype, indices.rank()) == (I64, 1))
                    && self.is_written_by(step, output)
            }
            HostWork::Bind(_) => types == [integer.clone(), integer],
            HostWork::Control(position) => self.controls.get(position).is_some_and(|control| {
                let [first, operands @ .., value] = &types[..] else { return false };
                let (leading, index) =
                    if control.flow == Flow::If { (DType::Bool, 0) } else { (I64, 1) };
                let takes_them = |body: &Plan| {
                    let inputs = body.inputs.iter().skip(index).map(|(_, ty)| ty.dtype);
                    inputs.eq(operands.iter().map(|ty| ty.dtype))
                };
                (first.dtype, first.rank(), value) == (leading, 0, &integer)
                    && control.bodies.iter().all(|body| takes_them(body))
            }),
            HostWork::Result { control, position } => {
                let result = self.controls.get(control).and_then(|it| it.results.get(position));
                result.is_some_and(|result| types == [result.clone()])
            }
        };
        ensure!(fits, Internal, "its operands do not suit it");
        Ok(())
    }
}

impl Nest {
    fn check_types(&self) -> Result<()> {
        match &self.work {
            Work::Rows(_) => {}
            Work::Gemm(gemm) => self.check_microkernel(gemm)?,
            Work::Attention(attention) => {
                let cached = if attention.kernels.pages.is_some() { DType::U64 } else { F32 };
                let operands = (0..).map(Place::Operand).zip([F32, cached, cached, F32]);
                let mut places = operands.chain(attention.mask.zip(Some(F32)));
                places.try_for_each(|(place, dtype)| self.expect(place, dtype))?;
                attention.spans.iter().try_for_each(|&x| self.expect(Place::Operand(x), I64))?;
            }
            Work::Iota(_) => self.expect(Place::Operand(0), I64)?,
            Work::Host(HostWork::Bind(_) | HostWork::Control(_) | HostWork::Result { .. }) => {}
            Work::Host(HostWork::Append(_) | HostWork::Journal(_)) => {}
            Work::Host(HostWork::Interpret(_, types)) => {
                let mut pairs = (0..).map(Place::Operand).zip(types);
                pairs.try_for_each(|(place, ty)| self.expect(place, ty.dtype))?;
            }
        }
        let mut calls = self.program().into_iter().flat_map(|program| &program.calls);
        calls.try_for_each(|call| self.check_call(call).map_err(|error| error.within(call)))
    }

    fn contents(&self, place: Place) -> Result<Contents> {
        let dtype = match place {
            Place::Operand(index) | Place::Table(index) => {
                self.operands.get(index).map(|x| x.dtype)
            }
            Place::Temporary(index) => {
                self.program().and_then(|program| program.temporaries.get(index)).map(|x| x.dtype)
            }
            Place::Extents(index) => self.operands.get(index).map(|_| DType::U64),
            Place::Scratch => Some(U8),
            Place::Taps(_) => return Ok(Contents::Taps),
        };
        let Some(dtype) = dtype else { bail!(Internal, "there is no {place}") };
        Ok(Contents::Elements(dtype))
    }

    fn expect(&self, place: Place, dtype: DType) -> Result<()> {
        let is_right = self.contents(place)? == Contents::Elements(dtype);
        ensure!(is_right, Internal, "{place} is no {dtype}");
        Ok(())
    }

    fn check_call(&self, call: &KernelCall) -> Result<()> {
        let given = call.blocks.iter().map(|(&name, &place)| Ok((name, self.contents(place)?)));
        check_arguments(&call.kernel.routine.signature(), given.collect::<Result<_>>()?)?;
        call.indexed.iter().try_for_each(|by| self.expect(Place::Operand(by.indices), I64))
    }

    fn check_microkernel(&self, gemm: &GemmLoop) -> Result<()> {
        let (microkernel, epilogue) = (gemm.microkernel.gemm(), &gemm.epilogue);
        let operands = [
            (Some(GemmLoop::ACTIVATIONS), microkernel.activations),
            (Some(GemmLoop::PANELS), U8),
            (gemm.predicate, Bool),
            (epilogue.row_zero, I32),
            (epilogue.column_sums, I32),
            (epilogue.row_sums, I32),
            (epilogue.column_zero, I32),
            (epilogue.row_scale, F32),
            (epilogue.column_scale, F32),
            (epilogue.bias, F32),
            (epilogue.residual, F32),
        ];
        for (operand, dtype) in operands {
            operand.iter().try_for_each(|&operand| self.expect(Place::Operand(operand), dtype))?;
        }
        let can = |op| microkernel.epilogue.contains(&op);
        let stores = |dtype| dtype == microkernel.accumulator() || can(EpilogueOp::Store(dtype));
        let is_able = matches!(self.contents(gemm.output)?, Contents::Elements(x) if stores(x))
            && (epilogue.column_sums.is_some()
                || microkernel.row_format() != Some(RowFormat::Split))
            && (epilogue.row_zero.is_none() || can(EpilogueOp::RowZero));
        ensure!(is_able, Internal, "{} lacks a part of its epilogue", gemm.microkernel);
        Ok(())
    }
}
