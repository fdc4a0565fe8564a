//! The text of a plan.

use std::fmt::{self, Display, Formatter};

use graphc_ir::{Causal, List, Name};
use itertools::Itertools;

use crate::{
    AttentionLoop, Axis, Epilogue, GemmLoop, HostWork, KernelCall, Nest, PageFormat, Place, Plan,
    Storage, Weight, Work,
};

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
            Self::Extents(index) => write!(f, "extents(x{index})"),
            Self::Scratch => f.write_str("scratch"),
        }
    }
}

impl Display for KernelCall {
    fn fmt(&self, f: &mut Formatter<'_>) -> fmt::Result {
        let signature = self.kernel.routine.signature();
        let [inputs, outputs] = [false, true].map(|are_outputs| {
            let formals = signature.iter().filter(|it| it.argument.is_output() == are_outputs);
            let mut given = formals.filter_map(|formal| {
                let (name, place) = (formal.argument, self.blocks.get(&formal.argument)?);
                Some(if formal.is_optional { format!("{name}={place}") } else { place.to_string() })
            });
            given.join(", ")
        });
        write!(f, "{outputs} = {}({inputs})", self.kernel)?;
        self.indexed.iter().try_for_each(|by| write!(f, " with x{}[x{}]", by.operand, by.indices))
    }
}

impl Display for Epilogue {
    fn fmt(&self, f: &mut Formatter<'_>) -> fmt::Result {
        let operands = [
            ("row zero", self.row_zero),
            ("column zero", self.column_zero),
            ("row scale", self.row_scale),
            ("column scale", self.column_scale),
            ("bias", self.bias),
            ("residual", self.residual),
        ];
        for (name, operand) in operands {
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
            Work::Gemm(gemm) => {
                let k = self.operands[GemmLoop::ACTIVATIONS].taps() * &gemm.k;
                format!(
                    "gemm {}",
                    List(&[&gemm.batch[..], &[gemm.m.clone(), k, gemm.n.clone()]].concat())
                )
            }
            Work::Attention(_) => {
                let [queries, keys] =
                    [AttentionLoop::QUERIES, AttentionLoop::KEYS].map(|at| &self.operands[at].axes);
                let queries = queries.iter().map(|axis| &axis.extent).collect_vec();
                format!("attention {} over {}", List(&queries), keys[3].extent)
            }
            Work::Iota(first) => format!("iota from {first}"),
            Work::Host(HostWork::Interpret(op, _)) => format!("interpret {}", op.name()),
            Work::Host(HostWork::Append(_)) => "append".to_owned(),
            Work::Host(HostWork::Journal(_)) => "journal".to_owned(),
            Work::Host(HostWork::Bind(symbol)) => format!("bind {}", Name(symbol)),
            Work::Host(HostWork::Control(control)) => format!("run c{control}"),
            Work::Host(HostWork::Result { control, position }) => {
                format!("result {position} of c{control}")
            }
        }
    }
}

impl Display for Plan {
    fn fmt(&self, f: &mut Formatter<'_>) -> fmt::Result {
        for (id, buffer) in self.buffers.iter().enumerate() {
            write!(f, "buffer b{id}, {} bytes: ", buffer.bytes)?;
            match &buffer.storage {
                Storage::Input(position) => {
                    writeln!(f, "input {}", Name(&self.inputs[*position].0))
                }
                Storage::Output(position) => {
                    writeln!(f, "output {}", Name(&self.outputs[*position].0))
                }
                Storage::Arena(slot) => writeln!(f, "slot {slot}"),
                Storage::Weight(id) => writeln!(f, "weight {}", self.weights[*id]),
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
                if !operand.window.is_empty() {
                    write!(f, " in windows of {}", List(&operand.window))?;
                }
            }
            writeln!(f)?;
            match &step.nest.work {
                Work::Rows(rows) => writeln!(f, "  in blocks of {}", List(&rows.block_extents()))?,
                Work::Gemm(gemm) => {
                    write!(f, "  in {} block(s) of rows", gemm.m_blocks)?;
                    if gemm.are_blocks_outermost {
                        write!(f, ", outermost")?;
                    }
                    gemm.kc.iter().try_for_each(|kc| write!(f, ", KC {kc}"))?;
                    if let Some(wide) = &gemm.widening {
                        write!(
                            f,
                            ", by {} and {} from {} rows",
                            wide.kernel, wide.microkernel, wide.from_rows
                        )?;
                    }
                    write!(f, "\n  {} = {}(x0, x1)", gemm.output, gemm.microkernel)?;
                    gemm.predicate.iter().try_for_each(|rows| write!(f, " where x{rows}"))?;
                    writeln!(f, "{}", gemm.epilogue)?;
                }
                Work::Attention(attention) => {
                    write!(
                        f,
                        "  in blocks of {} queries, by {}",
                        attention.block_rows, attention.kernels.microkernel
                    )?;
                    attention.mask.iter().try_for_each(|mask| write!(f, ", masked by {mask}"))?;
                    if let Some(Causal { offset, window, .. }) = &attention.attributes.causal {
                        write!(f, ", causal from {offset}")?;
                        window.iter().try_for_each(|keys| write!(f, " over {keys} keys"))?;
                    }
                    if let Some([PageFormat { tokens, dtype, .. }, _]) = attention.kernels.pages {
                        write!(f, ", on pages of {tokens} keys in {dtype}")?;
                    }
                    attention.spans.iter().try_for_each(|x| write!(f, ", ragged by x{x}"))?;
                    writeln!(f)?;
                }
                Work::Iota(_) | Work::Host(_) => {}
            }
            for call in step.nest.program().iter().flat_map(|program| &program.calls) {
                writeln!(f, "  {call}")?;
            }
        }
        for (index, control) in self.controls.iter().enumerate() {
            for (position, body) in control.bodies.iter().enumerate() {
                writeln!(f, "\nc{index}, {}:", control.flow.describe(position))?;
                let text = body.to_string();
                text.lines()
                    .try_for_each(|line| writeln!(f, "{}", format!("  {line}").trim_end()))?;
            }
        }
        Ok(())
    }
}
