//! The text of a plan.

use std::fmt::{self, Display, Formatter};

use graphc_ir::{List, Name};
use itertools::Itertools;

use crate::{Axis, Call, Epilogue, Home, Nest, Place, Plan, Product, Weight, Work};

impl Display for Axis {
    fn fmt(&self, f: &mut Formatter<'_>) -> fmt::Result {
        write!(f, "{}:{}", self.extent, self.stride)
    }
}

impl Display for Place {
    fn fmt(&self, f: &mut Formatter<'_>) -> fmt::Result {
        match self {
            Self::Operand(index) => write!(f, "x{index}"),
            Self::Temporary(index) => write!(f, "t{index}"),
            Self::Taps(index) => write!(f, "taps(x{index})"),
            Self::Table(index) => write!(f, "table(x{index})"),
        }
    }
}

impl Display for Call {
    fn fmt(&self, f: &mut Formatter<'_>) -> fmt::Result {
        let places = |places: &[Option<Place>]| {
            let present = places.iter().rposition(Option::is_some).map_or(0, |last| last + 1);
            let name = |place: &Option<Place>| place.map_or("_".into(), |place| place.to_string());
            places[..present].iter().map(name).join(", ")
        };
        write!(f, "{} = {}({})", places(&self.outputs), self.kernel, places(&self.inputs))?;
        self.indexed.iter().try_for_each(|by| write!(f, " with x{}[x{}]", by.operand, by.indices))
    }
}

impl Display for Epilogue {
    fn fmt(&self, f: &mut Formatter<'_>) -> fmt::Result {
        let stages = [
            ("row zero", self.row_zero),
            ("column zero", self.column_zero),
            ("row scale", self.row_scale),
            ("column scale", self.column_scale),
            ("bias", self.bias),
            ("residual", self.residual),
        ];
        for (name, operand) in stages {
            operand.iter().try_for_each(|operand| write!(f, ", {name} x{operand}"))?;
        }
        self.low.iter().try_for_each(|low| write!(f, ", at least {low}"))?;
        self.high.iter().try_for_each(|high| write!(f, ", at most {high}"))?;
        self.quantize.iter().try_for_each(|(scale, zero)| write!(f, ", quantize({scale}, {zero})"))
    }
}

impl Display for Weight {
    fn fmt(&self, f: &mut Formatter<'_>) -> fmt::Result {
        let recipe = match self {
            Self::Plain(recipe) => recipe,
            Self::Packed(packed) => &packed.sources[0].recipe,
        };
        write!(
            f,
            "{} from {}",
            recipe.ty(),
            recipe.ops().map(|op| op.name()).dedup().format(", ")
        )?;
        if let Self::Packed(packed) = self { write!(f, ", by {}", packed.kernel) } else { Ok(()) }
    }
}

impl Nest {
    /// A few words on the kind and size of the work.
    pub fn summary(&self) -> String {
        match &self.work {
            Work::Rows(rows) => format!("rows {}", List(&rows.extents)),
            Work::Product(product) => {
                let Product { outer, rows, columns, .. } = &**product;
                let depth = self.operands[0].taps() * &self.operands[0].axes.last().unwrap().extent;
                let extents = [&outer[..], &[rows.clone(), depth, columns.clone()]].concat();
                format!("product {}", List(&extents))
            }
            Work::Attention(_) => {
                let queries = self.operands[0].axes.iter().map(|axis| &axis.extent).collect_vec();
                format!("attention {} over {}", List(&queries), self.operands[1].axes[3].extent)
            }
            Work::Count(first) => format!("count from {first}"),
            Work::Interpret(op, _) => format!("interpret {}", op.name()),
        }
    }
}

impl Display for Plan {
    fn fmt(&self, f: &mut Formatter<'_>) -> fmt::Result {
        for (id, buffer) in self.buffers.iter().enumerate() {
            write!(f, "buffer b{id}, {} bytes: ", buffer.bytes)?;
            match &buffer.home {
                Home::Input(position) => writeln!(f, "input {}", Name(&self.inputs[*position].0)),
                Home::Output(position) => {
                    writeln!(f, "output {}", Name(&self.outputs[*position].0))
                }
                Home::Arena(slot) => writeln!(f, "slot {slot}"),
                Home::Weight(weight) => writeln!(f, "weight {weight}"),
            }?;
        }
        for (index, step) in self.steps.iter().enumerate() {
            write!(f, "\nstep {index}: {}", step.nest.summary())?;
            step.label.iter().try_for_each(|label| write!(f, " for {}", Name(label)))?;
            for (index, (operand, at)) in step.nest.operands.iter().zip(&step.addresses).enumerate()
            {
                let access = if operand.is_written { "writes" } else { "reads" };
                write!(f, "\n  x{index} {access} b{}", at.buffer)?;
                if at.offset != 0 {
                    write!(f, " + {}", at.offset)?;
                }
                write!(f, " as {}{}", operand.dtype, List(&operand.axes))?;
                if !operand.reach.is_empty() {
                    write!(f, " reaching {}", List(&operand.reach))?;
                }
            }
            writeln!(f)?;
            match &step.nest.work {
                Work::Rows(rows) => writeln!(f, "  in blocks of {}", List(&rows.block_extents()))?,
                Work::Product(product) => {
                    write!(f, "  in {} block(s) of rows", product.row_blocks)?;
                    product.block_depth.iter().try_for_each(|depth| write!(f, ", {depth} deep"))?;
                    if let Some(wide) = &product.widening {
                        write!(
                            f,
                            ", by {} and {} from {} rows",
                            wide.kernel, wide.tile, wide.from_rows
                        )?;
                    }
                    write!(f, "\n  {} = {}(x0, x1)", product.output, product.tile)?;
                    product.predicate.iter().try_for_each(|rows| write!(f, " where x{rows}"))?;
                    writeln!(f, "{}", product.epilogue)?;
                }
                Work::Attention(attention) => {
                    write!(
                        f,
                        "  in blocks of {} queries, by {}",
                        attention.block_rows, attention.tile
                    )?;
                    attention.mask.iter().try_for_each(|mask| write!(f, ", masked by {mask}"))?;
                    writeln!(f)?;
                }
                Work::Count(_) | Work::Interpret(..) => {}
            }
            for call in step.nest.program().iter().flat_map(|program| &program.calls) {
                writeln!(f, "  {call}")?;
            }
        }
        Ok(())
    }
}
