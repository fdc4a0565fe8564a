//! The one place that picks a GEMM's microkernels, and so the formats of its operands.
//!
//! Passes ask it what to prepare for, and lowering asks again once the graph is legal.

use std::cmp::Reverse;

use graphc_heuristics::tuning::gemm::{
    LONGEST_SPLIT_ROW, PAGE_TOKENS, WIDEN_FROM_ROWS, streams_weights,
};
use graphc_ir::{DType, Dim, Function, Graph, Op, Result, Value};
use graphc_plan::Widening;
use graphc_plan::machine::{
    Encoding, Groups, Kernel, Microkernel, Packing, Routine, ScaleType, ZeroType,
};
use graphc_plan::{PageFormat, Side};
use itertools::Itertools;

use crate::matching::{is_byte, number};
use crate::{NARROW_WEIGHTS, Precision, Settings};

/// How a matmul or conv is computed.
pub struct GemmFormat {
    /// The microkernels that can do it, the widest first. They differ only in MR and NR.
    pub microkernels: Vec<Kernel>,
}

impl GemmFormat {
    /// The first of the microkernels, which has the formats of them all.
    pub fn microkernel(&self) -> Microkernel {
        self.microkernels[0].gemm()
    }
}

/// Picks formats for the GEMMs of one graph.
pub struct GemmSelector<'a> {
    graph: &'a Graph,
    settings: &'a Settings,
    streams_weights: bool,
}

impl<'a> GemmSelector<'a> {
    /// A selector that has weighed all of the graph's weights against the cache.
    pub fn new(graph: &'a Graph, settings: &'a Settings) -> Self {
        let is_gemm = |&x: &Value| graph[x].op.is_gemm();
        let weights = graph.computed_values().filter(is_gemm).map(|x| &graph[graph[x].operands[1]]);
        let sizes = weights.filter(|w| w.is_constant).filter_map(|w| w.ty.elements().as_usize());
        let bytes = sizes.fold(0_usize, |sum, elements| sum.saturating_add(4 * elements));
        Self { graph, settings, streams_weights: streams_weights(bytes, settings.target.caches) }
    }

    /// Whether the weights of `gemm` come from memory in every run.
    pub fn streams(&self, gemm: Value) -> bool {
        self.streams_weights && self.graph[self.graph[gemm].operands[1]].is_constant
    }

    /// The format of a matmul or conv, unless no microkernel takes its types.
    pub fn select(&self, gemm: Value) -> Result<Option<GemmFormat>> {
        let (graph, node) = (self.graph, &self.graph[gemm]);
        let (x, w) = (node.operands[0], node.operands[1]);
        let microkernels = match (graph[x].ty.dtype, graph[w].ty.dtype) {
            _ if let Op::QuantizedMatMul(op) = node.op => {
                let activations = if op.int8_activations { DType::I8 } else { DType::F32 };
                self.best(activations, Encoding::scaled(op.bits))
            }
            (DType::BF16, _) => self.best(DType::BF16, Encoding::BF16),
            (DType::F32, _) if self.rounds_to_bf16(gemm) => self.best(DType::BF16, Encoding::BF16),
            (DType::F32, _) => match self.narrowed(gemm)? {
                Some(kernels) => kernels,
                None => self.for_floats(gemm),
            },
            (DType::I16, DType::I16) if node.op == Op::MatMul => {
                self.best(DType::I16, Encoding::I16)
            }
            (DType::I16, DType::I8) => self.best(DType::I16, Encoding::I8),
            (left, right) if is_byte(left) && is_byte(right) => {
                let row = graph.shape(x).last().filter(|_| node.op == Op::MatMul);
                self.for_bytes(gemm, row.and_then(Dim::as_usize))?
            }
            _ => Vec::new(),
        };
        Ok((!microkernels.is_empty()).then_some(GemmFormat { microkernels }))
    }

    /// The microkernel for both GEMMs of attention.
    pub fn for_attention(&self, head_size: &Dim) -> Kernel {
        let has_whole_steps = |kernel: &Kernel| {
            head_size.as_usize().is_some_and(|size| size % kernel.gemm().packing.interleave == 0)
        };
        let bf16 = self.bf16_on_request().filter(has_whole_steps);
        bf16.unwrap_or_else(|| self.best(DType::F32, Encoding::F32)[0])
    }

    /// The microkernel that reads a KV cache of this type, and the pages that it reads.
    pub fn for_cache(&self, side: Side, dtype: DType) -> (Kernel, PageFormat) {
        let encoding = if dtype == DType::F16 { Encoding::F16 } else { Encoding::F32 };
        let kernel = self.best(DType::F32, encoding)[0];
        let Packing { nr, lanes, .. } = kernel.gemm().packing;
        (kernel, PageFormat { side, dtype, nr, lanes, tokens: PAGE_TOKENS.next_multiple_of(nr) })
    }

    /// Whether bytes are widened to 16 bits to be multiplied, so that 16-bit weights cost no more.
    pub fn widens_bytes(&self) -> bool {
        let isa = |encoding| self.best_for_weights(encoding).map(|kernel| kernel.isa);
        isa(Encoding::I16) >= isa(Encoding::I8)
    }

    /// Whether a conv of bytes would have its rows split, as a matmul with this K.
    pub(crate) fn would_split(&self, conv: Value, k: usize) -> Result<bool> {
        let microkernels = self.for_bytes(conv, Some(k))?;
        Ok(microkernels.first().is_some_and(|kernel| kernel.gemm().row_format().is_some()))
    }

    /// How to widen the panels of a `narrow` microkernel beforehand, if that pays for `m` rows.
    pub fn widening(&self, narrow: Kernel, m: &Dim) -> Option<Widening> {
        let Microkernel { activations, packing, mr, .. } = narrow.gemm();
        let has_few_rows = m.as_usize().is_some_and(|m| m < WIDEN_FROM_ROWS);
        if activations != DType::F32 || packing.encoding == Encoding::F32 || has_few_rows {
            return None;
        }
        let mut wide = self.best(DType::F32, Encoding::F32).into_iter();
        let microkernel = wide.find(|wide| wide.gemm().packing == packing.widened())?;
        let kernel = self.settings.target.find(Routine::Widen { packing })?;
        let is_free = self.settings.target.decodes_for_free && mr == microkernel.gemm().mr;
        (!is_free).then_some(Widening { kernel, microkernel, from_rows: WIDEN_FROM_ROWS })
    }

    /// Why an f32 GEMM would be no faster in bf16.
    pub fn bf16_obstacle(&self, gemm: Value) -> Option<&'static str> {
        let (node, w) = (&self.graph[gemm], self.graph[gemm].operands[1]);
        let is_depthwise = matches!(node.op, Op::Conv { groups: 2.., .. })
            && self.graph.shape(w).last() == Some(&Dim::ONE);
        if self.bf16_on_request().is_none() {
            Some("the CPU has no bf16 dot product")
        } else if matches!(node.op, Op::QuantizedMatMul(_)) {
            Some("the weights are narrower still")
        } else {
            is_depthwise.then_some("a depthwise conv has no dot products")
        }
    }

    fn rounds_to_bf16(&self, gemm: Value) -> bool {
        self.settings.runs("precision") && self.bf16_obstacle(gemm).is_none()
    }

    /// Dot products of bf16 flush subnormals, so they are used only on request, and only if native.
    fn bf16_on_request(&self) -> Option<Kernel> {
        let is_wanted = self.settings.precision == Precision::Bf16;
        let best = is_wanted.then(|| self.best(DType::BF16, Encoding::BF16))?;
        best.into_iter().find(Kernel::is_tuned)
    }

    /// The f32 microkernels. A flat one keeps more sums going in a matmul of a row or two. It costs
    /// a second copy of weights that taller matmuls share, so those must be few enough for the cache.
    fn for_floats(&self, gemm: Value) -> Vec<Kernel> {
        let (node, w) = (&self.graph[gemm], self.graph[gemm].operands[1]);
        let first_row_axis = if self.graph[w].ty.rank() == 2 { 0 } else { node.ty.rank() - 2 };
        let rows: Dim = node.ty.shape[first_row_axis..node.ty.rank() - 1].iter().product();
        let rows = rows.as_usize().filter(|_| node.op == Op::MatMul && !self.streams(gemm));
        let suits = |it: &Kernel| is_flat(it) && rows.is_some_and(|m| m <= it.gemm().mr);
        match self.newest(DType::F32, Encoding::F32).into_iter().find(suits) {
            Some(flat) => vec![flat],
            None => self.best(DType::F32, Encoding::F32),
        }
    }

    /// The microkernels for any number of rows in these formats, the widest first.
    fn best(&self, activations: DType, encoding: Encoding) -> Vec<Kernel> {
        let tall = self.newest(activations, encoding).into_iter().filter(|it| !is_flat(it));
        tall.sorted_by_key(|kernel| Reverse(kernel.gemm().packing.nr)).collect()
    }

    /// The microkernels of the best instruction set that has any for these formats.
    fn newest(&self, activations: DType, encoding: Encoding) -> Vec<Kernel> {
        let formats = |kernel: &Kernel| (kernel.gemm().activations, kernel.gemm().packing.encoding);
        let all =
            self.settings.target.microkernels().filter(|it| formats(it) == (activations, encoding));
        all.max_set_by_key(|kernel| kernel.isa)
    }

    /// A microkernel of the best instruction set that has one, whatever its activations.
    fn best_for_weights(&self, encoding: Encoding) -> Option<Kernel> {
        let all = self.settings.target.microkernels();
        all.filter(|kernel| kernel.gemm().packing.encoding == encoding).max_by_key(|it| it.isa)
    }

    /// The microkernels for a GEMM of bytes, with the length of its rows if they are whole and fixed.
    /// The weights are read only on a CPU where their range matters.
    fn for_bytes(&self, gemm: Value, row: Option<usize>) -> Result<Vec<Kernel>> {
        let (graph, node) = (self.graph, &self.graph[gemm]);
        let (x, w) = (node.operands[0], node.operands[1]);
        let general = self.best_for_weights(Encoding::I8);
        let faster = |encoding| {
            self.best_for_weights(encoding).filter(|it| Some(it.isa) >= general.map(|it| it.isa))
        };
        let split = faster(Encoding::U8).filter(|_| row.is_some_and(|k| k <= LONGEST_SPLIT_ROW));
        // A range that is found at run time leaves most activations mild, and so faster when split.
        // Those that `legalise` made signed to be split must not now be taken for unsigned.
        let is_dynamic = node.operands.get(2).is_some_and(|&zero| !graph[zero].is_constant);
        let prefers_small = graph[x].ty.dtype == DType::U8 && !is_dynamic;
        let small = faster(Encoding::I7).filter(|_| split.is_none() || prefers_small);
        let chosen =
            if small.is_some() && self.has_seven_bits(w)? { small } else { split.or(general) };
        let chosen = chosen.map(|kernel| kernel.gemm());
        Ok(chosen.map_or_else(Vec::new, |it| self.best(it.activations, it.packing.encoding)))
    }

    fn has_seven_bits(&self, w: Value) -> Result<bool> {
        if !self.graph[w].is_constant {
            return Ok(false);
        }
        for value in self.graph.ancestors([w], |_| false) {
            match &self.graph[value].op {
                Op::Constant(constant) if constant.are_bytes_within(Encoding::I7_BOUND)? => {}
                op if op.is_view() || matches!(op, Op::Concat { .. } | Op::Pad(_)) => {}
                _ => return Ok(false),
            }
        }
        Ok(true)
    }

    /// The microkernels for 16-bit weights, if those would lose no bit and save time.
    fn narrowed(&self, gemm: Value) -> Result<Option<Vec<Kernel>>> {
        let (graph, w) = (self.graph, self.graph[gemm].operands[1]);
        if !self.streams(gemm) || !self.settings.runs(NARROW_WEIGHTS) {
            return Ok(None);
        }
        let kernels = match narrowest_type(graph, w)? {
            DType::BF16 => self.best(DType::F32, Encoding::BF16),
            DType::F16 => self.best(DType::F32, Encoding::F16),
            _ => return Ok(None),
        };
        let k_axis = graph[w].ty.rank() - if graph[gemm].op == Op::MatMul { 2 } else { 1 };
        let has_whole_steps = |kernel: &Kernel| {
            graph.shape(w)[k_axis].div_exact(&kernel.gemm().packing.interleave.into()).is_some()
        };
        Ok(kernels.iter().all(has_whole_steps).then_some(kernels))
    }

    /// The groups of a legal GEMM's packed weights, with the narrowest headers that round nothing.
    pub fn groups(&self, gemm: Value) -> Result<Groups> {
        let (graph, node) = (self.graph, &self.graph[gemm]);
        let (Op::QuantizedMatMul(op), &[_, codes, scales, zeros]) = (&node.op, &node.operands[..])
        else {
            return Ok(Groups::NONE);
        };
        let scales = match narrowest_type(graph, scales)? {
            DType::BF16 => ScaleType::BF16,
            DType::F16 => ScaleType::F16,
            _ => ScaleType::F32,
        };
        let (zeros, least) = match (graph[zeros].ty.dtype.range(), number(graph, zeros)) {
            (None, _) => (ZeroType::F32, 0),
            (Some(_), Some(uniform)) => (ZeroType::Uniform, uniform as i32),
            (Some((least, _)), None) => (ZeroType::U8, least as i32),
        };
        let zero_base = least + Encoding::scaled(op.bits).sign_offset(graph[codes].ty.dtype);
        Ok(Groups { size: op.group as u32, scales, zeros, zero_base })
    }
}

/// Whether a microkernel has at least twice as many vectors as rows.
fn is_flat(kernel: &Kernel) -> bool {
    let Microkernel { mr, packing, .. } = kernel.gemm();
    2 * mr <= packing.nr / packing.lanes
}

/// A 16-bit type that is known to hold every element of the f32 constant `w`, or else f32.
fn narrowest_type(graph: &Graph, w: Value) -> Result<DType> {
    let mut types = Vec::new();
    for value in graph.ancestors([w], |x| graph[x].ty.dtype.is_half()) {
        match &graph[value].op {
            _ if graph[value].ty.dtype.is_half() => types.push(graph[value].ty.dtype),
            // A zero, as padding is, suits either type.
            Op::Constant(zero) if zero.shape().is_empty() && zero.load()?.bytes() == [0; 4] => {}
            Op::Constant(constant) => types.push(constant.narrowest()?),
            Op::Concat { .. } | Op::Pad(_) | Op::Map(Function::Cast, DType::F32) => {}
            op if op.is_view() => {}
            _ => return Ok(DType::F32),
        }
    }
    Ok(types.into_iter().all_equal_value().unwrap_or(DType::F32))
}
