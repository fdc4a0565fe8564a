//! The part of the verifier which sees that no kernel takes bytes for another type.

use graphc_ir::DType::{self, Bool, F32, I32, I64, U8};
use graphc_ir::{Result, bail, ensure};
use itertools::Itertools;

use crate::machine::{Argument, Contents, Routine, Stage};
use crate::{Call, Home, Nest, Packed, Place, Plan, Product, Step, Weight, Work};

/// Checks what is passed for each of `arguments`. `None` stands for a block that is absent.
fn check_arguments(arguments: &[Argument], given: &[Option<Contents>]) -> Result<()> {
    ensure!(given.len() == arguments.len(), Internal, "it takes {} block(s)", arguments.len());
    for (&Argument { name, contents, is_optional }, given) in arguments.iter().zip(given) {
        match *given {
            None => ensure!(is_optional, Internal, "{name} is missing"),
            Some(Contents::Elements(dtype)) => {
                ensure!(contents.admits(dtype), Internal, "{name} can't be {dtype}");
            }
            Some(other) => ensure!(other == contents, Internal, "{name} can't be taps"),
        }
    }
    Ok(())
}

impl Packed {
    pub(super) fn check_types(&self) -> Result<()> {
        let Routine::Pack { packing, .. } = self.kernel.routine else {
            bail!(Internal, "{} does not pack", self.kernel)
        };
        ensure!(packing == self.packing, Internal, "{} gives another layout", self.kernel);
        let arguments = self.kernel.routine.signature().inputs;
        let given = self.sources.iter().map(|x| Some(Contents::Elements(x.recipe.ty().dtype)));
        check_arguments(&arguments, &given.pad_using(arguments.len(), |_| None).collect_vec())
            .map_err(|error| error.within(self.kernel))
    }
}

impl Plan {
    pub(super) fn check_types(&self, step: &Step) -> Result<()> {
        for (index, (operand, at)) in step.nest.operands.iter().zip(&step.addresses).enumerate() {
            let product =
                if let Work::Product(product) = &step.nest.work { Some(product) } else { None };
            let packing = product.filter(|_| index == 1).map(|product| product.tile.tile().packing);
            let stored = match &self.buffers[at.buffer].home {
                Home::Input(position) => self.inputs[*position].1.dtype,
                Home::Output(position) => self.outputs[*position].1.dtype,
                Home::Weight(Weight::Plain(recipe)) => recipe.ty().dtype,
                Home::Weight(Weight::Packed(packed)) => {
                    let suits = packing.is_none_or(|packing| packing == packed.packing);
                    ensure!(suits, Internal, "x{index} is packed for another tile");
                    continue;
                }
                Home::Arena(_) => continue,
            };
            // A bitcast keeps the size, and an f32 matrix may be its own panel.
            let is_alike =
                stored.size() == operand.dtype.size() || (packing.is_some() && stored == F32);
            ensure!(is_alike, Internal, "x{index} takes {stored} for {}", operand.dtype);
        }
        step.nest.check_types()
    }
}

impl Nest {
    fn check_types(&self) -> Result<()> {
        match &self.work {
            Work::Rows(_) => {}
            Work::Product(product) => self.check_tile(product)?,
            Work::Attention(attention) => {
                let places = (0..4).map(Place::Operand).chain(attention.mask);
                places.into_iter().try_for_each(|place| self.expect(place, F32))?;
            }
            Work::Count(_) => self.expect(Place::Operand(0), I64)?,
            Work::Interpret(_, types) => {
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
            Place::Taps(_) => return Ok(Contents::Taps),
        };
        let Some(dtype) = dtype else { bail!(Internal, "there is no {place}") };
        Ok(Contents::Elements(dtype))
    }

    fn expect(&self, place: Place, dtype: DType) -> Result<()> {
        ensure!(
            self.contents(place)? == Contents::Elements(dtype),
            Internal,
            "{place} is no {dtype}"
        );
        Ok(())
    }

    fn check_call(&self, call: &Call) -> Result<()> {
        let signature = call.kernel.routine.signature();
        for (arguments, places) in
            [(signature.inputs, &call.inputs), (signature.outputs, &call.outputs)]
        {
            let given = places.iter().map(|place| place.map(|x| self.contents(x)).transpose());
            check_arguments(&arguments, &given.collect::<Result<Vec<_>>>()?)?;
        }
        call.indexed.iter().try_for_each(|by| self.expect(Place::Operand(by.indices), I64))
    }

    fn check_tile(&self, product: &Product) -> Result<()> {
        let (tile, epilogue) = (product.tile.tile(), &product.epilogue);
        let operands = [
            (Some(0), tile.activations),
            (Some(1), U8),
            (product.predicate, Bool),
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
        let stores = |dtype: DType| {
            dtype == tile.activations.accumulator() || tile.stages.contains(&Stage::Store(dtype))
        };
        let is_stored =
            matches!(self.contents(product.output)?, Contents::Elements(x) if stores(x));
        ensure!(is_stored, Internal, "{} can't store {}", product.tile, product.output);
        Ok(())
    }
}
