//! `causal`: finds the comparisons of positions in an attention's mask, so that no mask is built
//! for them and the keys that they rule out are never touched.

use std::collections::BTreeMap;

use graphc_ir::Function::{Abs, Add, And, Less, LessEqual, Not, Or, Select, Sub};
use graphc_ir::{Attention, Builder, Causal, DType, Dim, Graph, Op, Replacements, Result, Value};
use itertools::Itertools;

use crate::Context;
use crate::matching::{
    Filled, applied, is_non_negative, number, replace, small_constant, unbroadcast,
};

/// How deep an expression is searched.
const DEEPEST: usize = 6;
/// Positions are taken to be below this, so that sums of a few never wrap.
const LARGEST: u64 = 1 << 40;

pub(crate) fn run(graph: &Graph, _: &mut Context) -> Result<Graph> {
    let found = graph.computed_values().filter_map(|x| Some((x, Split::of(graph, x)?)));
    replace(graph, &BTreeMap::from_iter(found), |builder, value, split, replaced| {
        let mut operands = replaced.of(&graph[value].operands[..3]);
        operands.extend(split.mask(builder, replaced)?);
        builder.add(Op::Attention(split.attributes.clone()), &operands)
    })
}

/// A bool tensor, and the value that it must have.
type Condition = (Value, bool);

/// An attention whose mask was `inside` where some conditions hold, and elsewhere a fill.
struct Split {
    attributes: Attention,
    /// The conditions that its band does not stand for.
    conditions: Vec<Condition>,
    /// `None` is 0.
    inside: Option<Value>,
    fill: f64,
}

impl Split {
    fn of(graph: &Graph, value: Value) -> Option<Self> {
        let node = &graph[value];
        let (Op::Attention(old @ Attention { causal: None, .. }), &[q, k, _, mask]) =
            (&node.op, &node.operands[..])
        else {
            return None;
        };
        let Filled { x: inside, condition, keeps_where: truth, fill } =
            Filled::readings(graph, unexpanded(graph, mask))
                .find(|it| it.fill as f32 <= Attention::MASKED)?;

        let [queries, keys] = [q, k].map(|x| &graph.shape(x)[2]);
        let all = conjuncts(graph, (condition, truth), DEEPEST);
        let bounds = all.iter().map(|&condition| Bound::all_of(graph, condition)).collect_vec();
        let along = |bound: &&Bound, sign: i64| {
            bound.per_key == -sign && (bound.per_query == sign || *queries == 1)
        };
        let upper = bounds.iter().flatten().flatten().find(|bound| along(bound, 1));
        let lower = upper.and_then(|upper| {
            let mut candidates = bounds.iter().flatten().flatten().filter(|bound| along(bound, -1));
            candidates.find_map(|it| Some((it, (&upper.constant + &it.constant + 1).as_usize()?)))
        });
        let always_holds = |bound: &Bound| bound.always_holds(graph, queries, keys);
        let is_kept = |bound: &Bound| {
            Some(bound) != upper && Some(bound) != lower.unzip().0 && !always_holds(bound)
        };
        let conditions = (all.iter().zip(&bounds))
            .filter(|(_, bounds)| bounds.as_ref().is_none_or(|own| own.iter().any(is_kept)))
            .map(|(&condition, _)| condition)
            .collect_vec();

        let window = lower.filter(|(lower, _)| !always_holds(lower)).unzip().1;
        let causal =
            (upper.filter(|upper| window.is_some() || !always_holds(upper))).map(|upper| Causal {
                offset: upper.constant.clone(),
                window,
                fill: (fill as f32).into(),
            });
        (conditions.len() < all.len()).then(|| Self {
            attributes: Attention { causal, ..old.clone() },
            conditions,
            inside: Some(inside).filter(|&inside| number(graph, inside) != Some(0.0)),
            fill,
        })
    }

    /// What remains of the mask.
    fn mask(&self, b: &mut Builder, replaced: &Replacements) -> Result<Option<Value>> {
        let mut mask = self.inside.map(|inside| unbroadcast(b.graph(), replaced[inside]));
        for &(condition, truth) in &self.conditions {
            let inside = mask.map_or_else(|| b.scalar(DType::F32, 0.0), Ok)?;
            let fill = b.scalar(DType::F32, self.fill)?;
            let [yes, no] = if truth { [inside, fill] } else { [fill, inside] };
            mask = Some(b.map(Select, &[replaced[condition], yes, no])?);
        }
        mask.map(|mask| b.with_rank(mask, 4)).transpose()
    }
}

/// What `value` repeats or adds leading axes to.
fn unexpanded(graph: &Graph, value: Value) -> Value {
    let long = |x| graph.shape(x).iter().skip_while(|extent| **extent == 1);
    let source = |&x: &Value| match graph[x].op {
        Op::Broadcast(_) => Some(graph[x].operands[0]),
        Op::Reshape(_) => Some(graph[x].operands[0]).filter(|&source| long(source).eq(long(x))),
        _ => None,
    };
    let chain = std::iter::successors(Some(value), source).take(DEEPEST);
    chain.filter(|&x| graph[x].ty.rank() <= 4).last().unwrap_or(value)
}

/// Conditions that all hold just where `condition` does.
fn conjuncts(graph: &Graph, (value, truth): Condition, depth: usize) -> Vec<Condition> {
    let value = unexpanded(graph, value);
    match (applied(graph, value, Not), applied(graph, value, if truth { And } else { Or })) {
        (Some([x]), _) if depth > 0 => conjuncts(graph, (x, !truth), depth - 1),
        (_, Some([x, y])) if depth > 0 => {
            [x, y].map(|part| conjuncts(graph, (part, truth), depth - 1)).concat()
        }
        _ => vec![(value, truth)],
    }
}

/// `per_query · query + per_key · key + constant`. As a condition, it says that this is not
/// negative.
#[derive(Clone, Default, PartialEq)]
struct Bound {
    per_query: i64,
    per_key: i64,
    constant: Dim,
}

impl Bound {
    /// The bounds that a comparison of positions comes to.
    fn all_of(graph: &Graph, (value, truth): Condition) -> Option<Vec<Self>> {
        let Op::Map(function @ (Less | LessEqual), _) = graph[value].op else { return None };
        let [x, y] = applied(graph, value, function)?;
        let [low, high] = if truth { [x, y] } else { [y, x] };
        let mut high = Self::of(graph, high, DEEPEST)?;
        high.constant = high.constant - i64::from((function == Less) == truth);
        Some(match applied(graph, low, Abs) {
            Some([x]) => {
                let x = Self::of(graph, x, DEEPEST)?;
                vec![high.plus(-1, &x), high.plus(1, &x)]
            }
            None => vec![high.plus(-1, &Self::of(graph, low, DEEPEST)?)],
        })
    }

    /// `value`, whose last axes are the queries and the keys, if it is such a sum.
    fn of(graph: &Graph, value: Value, depth: usize) -> Option<Self> {
        let node = &graph[value];
        let operand =
            |position: usize| Self::of(graph, node.operands[position], depth.checked_sub(1)?);
        let counting = |step: i64, constant: Dim| {
            let long = node.ty.shape.iter().rev().positions(|extent| *extent != 1);
            match long.at_most_one().ok()? {
                None => Some(Self { constant, ..Self::default() }),
                Some(0) => Some(Self { per_query: 0, per_key: step, constant }),
                Some(1) => Some(Self { per_query: step, per_key: 0, constant }),
                Some(_) => None,
            }
        };
        let bound = match &node.op {
            _ if node.ty.dtype != DType::I64 => None,
            Op::Iota(_) => counting(1, Dim::ZERO),
            Op::Extents(dims) if dims.len() == 1 => counting(0, dims[0].clone()),
            Op::Broadcast(_) => operand(0),
            Op::Map(Add, _) => Some(operand(0)?.plus(1, &operand(1)?)),
            Op::Map(Sub, _) => Some(operand(0)?.plus(-1, &operand(1)?)),
            Op::Slice(spans) if spans.len() == 1 && spans[0].step == 1 => operand(0)
                .and_then(|x| counting(x.per_key, x.constant + &spans[0].start * x.per_key)),
            Op::Reshape(_) if unexpanded(graph, value) != value => operand(0),
            Op::Reshape(_)
                if graph.shape(node.operands[0]).iter().filter(|x| **x != 1).count() < 2 =>
            {
                operand(0).and_then(|x| counting(x.per_query + x.per_key, x.constant))
            }
            _ => {
                let integers = small_constant(graph, value)?.to_integers().ok()?;
                let counts = integers.windows(2).all(|two| two[0].checked_add(1) == Some(two[1]));
                counting(1, (*integers.first().filter(|_| counts)?).into())
            }
        };
        bound.filter(|bound| bound.constant.constant_term().unsigned_abs() < LARGEST)
    }

    fn plus(&self, factor: i64, other: &Self) -> Self {
        Self {
            per_query: self.per_query + factor * other.per_query,
            per_key: self.per_key + factor * other.per_key,
            constant: &self.constant + &other.constant * factor,
        }
    }

    fn always_holds(&self, graph: &Graph, queries: &Dim, keys: &Dim) -> bool {
        let lowest = (queries - 1) * self.per_query.min(0) + (keys - 1) * self.per_key.min(0);
        is_non_negative(graph, &(lowest + &self.constant))
    }
}
