//! Interpreting a graph with error bounds, from the values that are known.

use std::collections::{HashMap, HashSet};

use graphc_ir::{
    Builder, DType, Extents, Graph, Limits, Node, Op, Result, RowFunction, Sizes, Tensor, Value,
    bail, decompose, interpret,
};

use crate::estimate::{ANYTHING, Estimate, epsilon};
use crate::{attention, control, maps, reductions, sensitivity};

pub(crate) struct Trace {
    pub graph: Graph,
    pub sizes: Sizes,
    /// For each loop and branch that has been run, its own value and then its results.
    pub results: HashMap<Value, Vec<Estimate>>,
    estimates: HashMap<Value, Estimate>,
    /// The constants that are just what the interpreter makes of them.
    pub exact_constants: HashSet<Value>,
    /// The literals that a pass has computed. In bodies, all others are exact.
    pub rounded_literals: HashSet<Op>,
    /// Whether attention rounds the operands of its matmuls to bf16.
    pub narrows_attention: bool,
    /// Whether the graph is the definition of a composite.
    is_inside_kernel: bool,
}

impl Trace {
    pub fn new(graph: Graph, sizes: &Sizes) -> Self {
        Self {
            graph,
            sizes: sizes.clone(),
            results: HashMap::new(),
            estimates: HashMap::new(),
            exact_constants: HashSet::new(),
            rounded_literals: HashSet::new(),
            narrows_attention: false,
            is_inside_kernel: false,
        }
    }

    /// A run of an optimised graph on `inputs`, none of whose run-time symbols is known yet.
    pub fn of_run(
        graph: &Graph,
        inputs: impl IntoIterator<Item = Estimate>,
        sizes: &Sizes,
    ) -> Self {
        Self::of_body(graph, inputs, sizes, HashSet::new())
    }

    /// The same, where a pass has computed some of the literals.
    pub fn of_body(
        graph: &Graph,
        inputs: impl IntoIterator<Item = Estimate>,
        sizes: &Sizes,
        rounded_literals: HashSet<Op>,
    ) -> Self {
        let mut trace = Self { rounded_literals, ..Self::new(graph.clone(), sizes) };
        trace.sizes.retain(|symbol, _| !graph.extents().run_time().contains(symbol));
        for value in graph.values().filter(|&value| graph[value].is_constant) {
            // Arithmetic on weights may be compiled too.
            if sensitivity::is_correctly_rounded(graph, value)
                && !trace.rounded_literals.contains(&graph[value].op)
                && graph[value].operands.iter().all(|x| trace.exact_constants.contains(x))
            {
                trace.exact_constants.insert(value);
            }
        }
        trace.estimates.extend(graph.inputs().iter().map(|&(_, input)| input).zip(inputs));
        trace
    }

    /// Finds the run-time symbols that are not yet known, and says whether one is in doubt.
    pub fn define_symbols(&mut self) -> Result<bool> {
        let mut is_doubtful = false;
        for binder in self.graph.binders().collect::<Vec<_>>() {
            is_doubtful |= self.estimate(binder)?.is_doubtful();
            interpret::check_guards_after(&self.graph[binder], &self.graph, &self.sizes)?;
        }
        Ok(is_doubtful)
    }

    /// Fails unless the graph's outputs can be these.
    pub fn judge_outputs<'t>(
        &mut self,
        outputs: impl IntoIterator<Item = &'t Tensor>,
    ) -> Result<()> {
        self.define_symbols()?;
        for ((name, value), actual) in self.graph.outputs().to_vec().into_iter().zip(outputs) {
            if let Some(difference) = self.estimate(value)?.difference(&actual.clone().into())? {
                bail!(Internal, "output {name:?} is not what its steps computed: {difference}");
            }
        }
        Ok(())
    }

    /// From now on `value` is `tensor`, whatever it was estimated to be.
    pub fn pin(&mut self, value: Value, tensor: Tensor) {
        self.estimates.insert(value, tensor.into());
    }

    /// What `wanted` may be, given the values that are pinned.
    pub fn estimate(&mut self, wanted: Value) -> Result<Estimate> {
        let is_known = |x: Value| match self.graph.control(x) {
            Some(_) => self.results.contains_key(&x) && self.estimates.contains_key(&x),
            None => self.estimates.contains_key(&x),
        };
        let mut order =
            self.graph.ancestors([wanted], |x| is_known(x) || self.exact_constants.contains(&x));
        order.retain(|&value| !is_known(value));
        for &value in &order {
            let estimate = if self.exact_constants.contains(&value) {
                interpret::run_from(&self.graph, HashMap::new(), &[value], &self.sizes)?
                    .remove(0)
                    .into()
            } else {
                self.run(value)?
            };
            self.estimates.insert(value, estimate);
        }
        let estimate = self.estimates[&wanted].clone();
        // Weights are too large to keep.
        for value in order.iter().filter(|&&value| self.graph[value].is_constant) {
            self.estimates.remove(value);
        }
        Ok(estimate)
    }

    fn run(&mut self, value: Value) -> Result<Estimate> {
        let node = &self.graph[value];
        Ok(match &node.op {
            Op::Bind(symbol) => {
                let size = self.estimates[&node.operands[0]].clone();
                if !self.sizes.contains_key(symbol) {
                    interpret::bind(symbol, size.value.to_integers()?[0], &mut self.sizes)?;
                }
                size
            }
            Op::Control(own) => {
                if !self.results.contains_key(&value) {
                    let operands = Vec::from_iter(node.operands.iter().map(|x| &self.estimates[x]));
                    let results =
                        control::estimate(own, &operands, &mut self.sizes, &self.rounded_literals)?;
                    self.results.insert(value, results);
                }
                self.results[&value][0].clone()
            }
            Op::Result(position, _) => self.results[&node.operands[0]][1 + position].clone(),
            _ => self.evaluate(node)?,
        })
    }

    fn evaluate(&self, Node { op, operands, ty, .. }: &Node) -> Result<Estimate> {
        let operands: Vec<_> = operands.iter().map(|x| &self.estimates[x]).collect();
        let op = &op.map_dims(|dim| dim.evaluate(&self.sizes).map_or(dim.clone(), Into::into));
        let are_exact = operands.iter().all(|x| x.bound.is_none());
        let is_bit_exact = are_exact && matches!(op, Op::RowScale(_) | Op::QuantizeRows(..));
        let is_empty = ty.shape_at(&self.sizes).is_some_and(|shape| shape.contains(&0));
        if op.is_composite() && !is_bit_exact && !is_empty {
            return self.composite(op, &operands);
        }
        let values: Vec<_> = operands.iter().map(|x| &x.value).collect();
        let result = interpret::evaluate(op, &values, ty, &self.sizes)?;
        if matches!(op, Op::Constant(_)) && ty.dtype.is_float() && !self.is_inside_kernel {
            // It is none of the exact constants, so a pass has computed and rounded it.
            let rounding = |x: f64| if x.is_finite() { x.abs() * epsilon(ty.dtype) } else { 0.0 };
            return Estimate::new(
                result.clone(),
                result.to_floats()?.into_iter().map(rounding).collect(),
            );
        }
        let are_integers = values.iter().all(|x| !x.dtype().is_float());
        if is_empty
            || is_bit_exact
            || (are_exact && (op.is_movement() || (are_integers && !ty.dtype.is_float())))
        {
            return Ok(result.into());
        }
        let has_doubtful_indices =
            matches!(op, Op::Gather { .. } | Op::Scatter { .. }) && operands[1].is_doubtful();
        let anything = || vec![ANYTHING; result.elements()];
        let bound = match *op {
            _ if has_doubtful_indices => anything(),
            Op::Constant(_)
            | Op::Reshape(_)
            | Op::Transpose(_)
            | Op::Broadcast(_)
            | Op::Slice(_)
            | Op::Pad(_)
            | Op::Concat { .. }
            | Op::Gather { .. }
            | Op::Scatter { combine: None } => self.moved_bounds(op, &operands, &result)?,
            Op::Map(graphc_ir::Function::Cast, _) if are_exact && are_integers => {
                return Ok(result.into());
            }
            Op::Map(function, _) => {
                maps::bound(function, &operands, &result, self.is_inside_kernel)?
            }
            Op::Sort { axis, .. } => reductions::positions(operands[0], &[axis], &result)?,
            Op::Reduce { ref axes, .. } if !ty.dtype.is_float() => {
                reductions::positions(operands[0], axes, &result)?
            }
            // Integers wrap, so one that is in doubt can make anything of a sum.
            Op::MatMul
            | Op::Conv { .. }
            | Op::Scan { .. }
            | Op::Pool { .. }
            | Op::Scatter { .. }
                if are_integers =>
            {
                anything()
            }
            Op::Suppress | Op::NonMaxSuppression { .. } => {
                match operands.iter().any(|x| x.is_doubtful()) {
                    true => anything(),
                    false => return Ok(result.into()),
                }
            }
            Op::RoiAlign(_) if operands[1].is_doubtful() || operands[2].is_doubtful() => anything(),
            Op::RoiAlign(attributes) => reductions::roi_align(attributes, &operands, &result)?,
            Op::Fft { .. } => reductions::fft(operands[0], &result)?,
            Op::MatMul | Op::Conv { .. } => {
                let narrows = self.is_inside_kernel && self.narrows_attention;
                let narrowing = if narrows { epsilon(DType::BF16) / 2.0 } else { 0.0 };
                reductions::gemm(op, [operands[0], operands[1]], &result, narrowing)?
            }
            Op::Reduce { reduction, .. }
            | Op::Scan { reduction, .. }
            | Op::Pool { reduction, .. }
            | Op::Scatter { combine: Some(reduction) } => {
                reductions::reduction(op, reduction, &operands, &result)?
            }
            Op::Input(..)
            | Op::Bind(_)
            | Op::Control(_)
            | Op::Result(..)
            | Op::Iota(_)
            | Op::Extents(_)
            | Op::Norm(_)
            | Op::Row(_)
            | Op::Attention(_)
            | Op::QuantizedMatMul(_)
            | Op::RangeEnd(_)
            | Op::Append
            | Op::RowScale(_)
            | Op::QuantizeRows(..) => bail!(Internal, "{} is exact or has a definition", op.name()),
        };
        Estimate::new(result, bound)
    }

    /// Each element's error bound goes where the element goes.
    fn moved_bounds(&self, op: &Op, operands: &[&Estimate], result: &Tensor) -> Result<Vec<f64>> {
        let mut bounds = operands.iter().map(|x| x.bound_tensor()).collect::<Result<Vec<_>>>()?;
        if matches!(op, Op::Gather { .. } | Op::Scatter { .. }) {
            bounds[1] = operands[1].value.clone();
        }
        let ty = graphc_ir::Type { dtype: DType::F64, ..result.ty() };
        interpret::evaluate(op, &bounds.iter().collect::<Vec<_>>(), &ty, &self.sizes)?.to_floats()
    }

    fn composite(&self, op: &Op, operands: &[&Estimate]) -> Result<Estimate> {
        let mut limits = Limits::default();
        limits.rank = usize::MAX;
        let mut builder = Builder::new(Extents::default(), limits);
        let input =
            |(index, x): (usize, &&Estimate)| builder.input(&index.to_string(), x.value.ty());
        let inputs = operands.iter().enumerate().map(input).collect::<Result<Vec<_>>>()?;
        let result = decompose(&mut builder, &op.at(&self.sizes), &inputs)?;
        let mut inside = Self {
            estimates: inputs.into_iter().zip(operands.iter().map(|&x| x.clone())).collect(),
            narrows_attention: self.narrows_attention,
            is_inside_kernel: true,
            ..Self::new(builder.finish([])?, &self.sizes)
        };
        let estimate = inside.estimate(result)?;
        let softmax =
            inside.graph.values().find(|&x| inside.graph[x].op == Op::Row(RowFunction::Softmax));
        match (op, operands, softmax) {
            (Op::Attention(_), &[_, keys, values, mask], Some(softmax)) => {
                let weights = inside.estimate(softmax)?.value;
                attention::allow_skipping(estimate, &weights, [keys, values, mask])
            }
            _ => Ok(estimate),
        }
    }
}
