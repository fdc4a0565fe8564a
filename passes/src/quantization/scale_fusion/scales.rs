//! Sorting the factors that scale a GEMM's accumulators into a scale per row and a scale per
//! column.

use graphc_ir::Function::{Add, Mul};
use graphc_ir::{Builder, DType, Dim, Graph, Op, Result, Value};

use crate::quantization::Refusal;
use crate::quantization::parameters::Parameters;
use crate::quantization::spread::Spread;

/// How many nodes deep a factor is taken apart.
const DEEPEST: usize = 4;

const MOST_FACTORS: usize = 8;

/// Factors, in the shape of the accumulators. Each side has at most one that is not constant.
#[derive(Clone, Default)]
pub(super) struct Scales {
    /// In the order in which the graph applies them.
    written: Vec<Spread>,
    row: Vec<Spread>,
    column: Vec<Spread>,
}

impl Scales {
    pub fn has_column(&self) -> bool {
        !self.column.is_empty()
    }

    /// These and one more. `shapes` holds the shape that `factor` broadcasts to, and that of the
    /// accumulators.
    pub fn times(
        &self,
        graph: &Graph,
        parameters: &mut Parameters,
        factor: Value,
        [written_shape, shape]: [&[Dim]; 2],
        has_bias: bool,
    ) -> Result<Self, Refusal> {
        let in_shape =
            |part: Spread| part.broadcast(written_shape).reshaped(shape).filter(Spread::is_plain);
        let with = |depth| {
            let parts = split(graph, factor, depth).into_iter().map(in_shape);
            let written =
                self.written.iter().cloned().map(Some).chain(parts).collect::<Option<_>>();
            Self::sorted(
                graph,
                written.ok_or("a scale is shared by part of an axis")?,
                shape.len() - 1,
            )
        };
        // Taken too far apart, a factor has more parts that are not constant than there are sides.
        let scales = (0..DEEPEST)
            .rev()
            .fold(with(DEEPEST), |found, depth| found.or_else(|_| with(depth)))?;
        let is_split = scales.written.len() > self.written.len() + 1;

        if has_bias && !scales.row.iter().all(Spread::is_scalar) {
            return Err("its integer bias is scaled by row");
        }
        let sorted = scales.row.iter().chain(&scales.column).map(|part| part.value);
        let is_as_written = !is_split
            && !has_bias
            && scales.row.len().max(scales.column.len()) == 1
            && sorted.eq(scales.written.iter().map(|part| part.value));
        if is_as_written || scales.may_be_reordered(graph, parameters) {
            Ok(scales)
        } else {
            Err("its constant scales are not known to stay in range")
        }
    }

    fn sorted(graph: &Graph, written: Vec<Spread>, last: usize) -> Result<Self, Refusal> {
        let is_runtime = |part: &Spread| !graph[part.value].is_constant;
        let (mut row, mut column) = (Vec::new(), Vec::new());
        for part in written.iter().filter(|part| !part.is_scalar()).cloned() {
            match (part.varies_along(last), part.varies_outside(last)) {
                (true, true) => return Err("a scale varies along both rows and columns"),
                (true, false) => column.push(part),
                (false, _) => row.push(part),
            }
        }
        for part in written.iter().filter(|part| part.is_scalar()).cloned() {
            // Constants are multiplied together once, before any run.
            let suits_row = if is_runtime(&part) {
                !row.iter().any(is_runtime)
            } else {
                row.is_empty() && column.iter().any(is_runtime)
            };
            if suits_row { &mut row } else { &mut column }.push(part);
        }
        let is_simple = |side: &[Spread]| side.iter().filter(|part| is_runtime(part)).count() <= 1;
        if written.len() > MOST_FACTORS || !is_simple(&row) || !is_simple(&column) {
            return Err("it has too many scales");
        }
        Ok(Self { written, row, column })
    }

    /// Whether the constants are finite, and none of their products leaves the normal f32s.
    fn may_be_reordered(&self, graph: &Graph, parameters: &mut Parameters) -> bool {
        let constants = self.written.iter().filter(|part| graph[part.value].is_constant);
        let (mut absmax, mut finest) = (1.0, 1.0);
        for constant in constants {
            let Some(bounds) = parameters.bounds(graph, constant.value) else { return false };
            absmax *= bounds.absmax().max(1.0);
            finest *= bounds.finest.min(1.0);
        }
        absmax * f64::from(i32::MAX) <= f32::MAX.into() && finest >= f32::MIN_POSITIVE.into()
    }

    /// Builds `(accumulators + bias) · scales` as `accumulators · row · column + bias · scales`.
    pub fn apply(
        &self,
        builder: &mut Builder,
        accumulators: Value,
        bias: Option<&Spread>,
    ) -> Result<Value> {
        let sides = [product(builder, &self.row)?, product(builder, &self.column)?];
        let scaled = |builder: &mut Builder, integers, sides: [Option<Value>; 2]| {
            let floats = builder.cast(integers, DType::F32)?;
            sides.into_iter().flatten().try_fold(floats, |x, scale| builder.map(Mul, &[x, scale]))
        };
        let result = scaled(builder, accumulators, sides)?;
        let Some(bias) = bias else { return Ok(result) };
        let bias = bias.build(builder)?;
        // The column scale first, since it is usually constant.
        let bias = scaled(builder, bias, [sides[1], sides[0]])?;
        builder.map(Add, &[result, bias])
    }
}

fn product(builder: &mut Builder, factors: &[Spread]) -> Result<Option<Value>> {
    let mut values = factors.iter().map(|part| part.build(builder)).collect::<Result<Vec<_>>>()?;
    values.sort_by_key(|&value| !builder.graph()[value].is_constant);
    let Some((&first, rest)) = values.split_first() else { return Ok(None) };
    rest.iter().try_fold(first, |product, &x| builder.map(Mul, &[product, x])).map(Some)
}

/// Factors whose product is `value`, each spread over its shape. A constant vector is left whole.
fn split(graph: &Graph, value: Value, depth: usize) -> Vec<Spread> {
    let (node, shape) = (&graph[value], graph.shape(value));
    let parts_of = |position: usize| split(graph, node.operands[position], depth - 1).into_iter();
    let parts = match node.op {
        _ if depth == 0 => None,
        Op::Broadcast(_) => Some(parts_of(0).map(|part| part.broadcast(shape)).collect()),
        Op::Reshape(_) => parts_of(0).map(|part| part.reshaped(shape)).collect(),
        Op::Map(Mul, _) if !node.is_constant || shape.iter().filter(|&n| *n != 1).count() > 1 => {
            Some(parts_of(0).chain(parts_of(1)).map(|part| part.broadcast(shape)).collect())
        }
        _ => None,
    };
    parts.unwrap_or_else(|| vec![Spread::new(graph, value, shape)])
}
