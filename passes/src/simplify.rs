//! `simplify`: scalar algebra that holds for every operand, NaN, infinities and −0 included.
//!
//! So there is no `x · 0`, no `x − x`, no float `x + 0`, and nothing is reassociated.

use std::collections::BTreeMap;
use std::rc::Rc;
use std::sync::LazyLock;

use egg::{CostFunction, Extractor, Id, Language};
use graphc_ir::{Builder, DType, Function, Graph, Op, Result, Value, bail};
use rustc_hash::FxHashMap;

use crate::algebra::{ENode, Expression, Forms, Head, Rule, calculated, rule, saturate};
use crate::matching::{number, replace};
use crate::{Context, views};

/// Floats, integers and truth values each have their own laws.
#[derive(Clone, Copy, PartialEq, Eq, Hash)]
enum Domain {
    Float,
    Integer,
    Truth,
}

impl Domain {
    fn of(dtype: DType) -> Self {
        match dtype {
            DType::Bool => Self::Truth,
            _ if dtype.is_float() => Self::Float,
            _ => Self::Integer,
        }
    }

    fn rules(self) -> &'static [Rule] {
        static FLOAT: LazyLock<Vec<Rule>> = LazyLock::new(float_rules);
        static INTEGER: LazyLock<Vec<Rule>> = LazyLock::new(integer_rules);
        static TRUTH: LazyLock<Vec<Rule>> = LazyLock::new(truth_rules);
        match self {
            Self::Float => &FLOAT,
            Self::Integer => &INTEGER,
            Self::Truth => &TRUTH,
        }
    }
}

fn arithmetic_rules() -> Vec<Rule> {
    vec![
        rule("(add ?a ?b)", "(add ?b ?a)"),
        rule("(mul ?a ?b)", "(mul ?b ?a)"),
        rule("(mul ?a 1)", "?a"),
        rule("(div ?a 1)", "?a"),
        rule("(sub ?a 0)", "?a"),
        rule("(neg (neg ?a))", "?a"),
        rule("(mul ?a -1)", "(neg ?a)"),
        rule("(add ?a (neg ?b))", "(sub ?a ?b)"),
        rule("(sub ?a (neg ?b))", "(add ?a ?b)"),
        rule("(mul (neg ?a) (neg ?b))", "(mul ?a ?b)"),
        rule("(abs (abs ?a))", "(abs ?a)"),
        rule("(pow ?a 1)", "?a"),
        rule("(pow ?a 2)", "(mul ?a ?a)"),
        rule("(pow ?a 3)", "(mul (mul ?a ?a) ?a)"),
    ]
}

fn integer_rules() -> Vec<Rule> {
    let mut rules = arithmetic_rules();
    rules.push(rule("(add ?a 0)", "?a"));
    rules
}

fn float_rules() -> Vec<Rule> {
    let mut rules = arithmetic_rules();
    rules.extend([
        rule("(add ?a -0)", "?a"),
        rule("(abs (neg ?a))", "(abs ?a)"),
        rule("(pow ?a -1)", "(div 1 ?a)"),
        // A power of ½ differs from the root at −0 and −∞, which these bases never are.
        rule("(pow (abs ?a) 0.5)", "(sqrt (abs ?a))"),
        rule("(pow (mul ?a ?a) 0.5)", "(sqrt (mul ?a ?a))"),
        rule("(mul (silu ?a) ?b)", "(silu_mul ?a ?b)"),
        calculated("(div ?a ?b)", "(mul ?a ?result)", ["?b"], |[b]| exact_reciprocal(b)),
    ]);
    rules
}

fn truth_rules() -> Vec<Rule> {
    vec![
        rule("(and ?a ?b)", "(and ?b ?a)"),
        rule("(or ?a ?b)", "(or ?b ?a)"),
        rule("(and ?a 1)", "?a"),
        rule("(or ?a 0)", "?a"),
        rule("(not (not ?a))", "?a"),
    ]
}

/// The reciprocal of a power of two, if both are normal numbers in every float type.
fn exact_reciprocal(divisor: f64) -> Option<f64> {
    const F16_EXPONENTS: std::ops::RangeInclusive<i32> = -14..=14;
    F16_EXPONENTS.map(|n| 2_f64.powi(n)).any(|power| power == divisor.abs()).then(|| 1.0 / divisor)
}

struct OpCost;

impl CostFunction<ENode> for OpCost {
    type Cost = u64;

    fn cost<C: FnMut(Id) -> u64>(&mut self, term: &ENode, mut of_child: C) -> u64 {
        let own = match term.head {
            Head::Map(Function::Pow) => 1000,
            Head::Map(Function::Div) => 4,
            Head::Map(Function::Neg) => 1,
            Head::Map(_) => 2,
            _ => 0,
        };
        // A square computes its base once.
        let children = itertools::Itertools::dedup(term.children().iter());
        children.fold(own, |sum: u64, &child| sum.saturating_add(of_child(child)))
    }
}

/// A tree of maps of one type, whose inner values nothing else reads.
#[derive(Default)]
struct MapTree {
    expression: Expression,
    leaves: Vec<Value>,
    members: Vec<Value>,
}

impl MapTree {
    const MOST_MEMBERS: usize = 12;

    /// Adds the map `value`. The recursion is no deeper than the region is large.
    fn add_member(&mut self, graph: &Graph, value: Value, function: Function) -> Id {
        self.members.push(value);
        let mut children = Vec::new();
        for (position, &operand) in graph[value].operands.iter().enumerate() {
            let is_inner = self.members.len() < Self::MOST_MEMBERS
                && graph.sole_user(operand).is_some()
                && graph[operand].ty == graph[value].ty;
            let child = match function_of(graph, operand) {
                _ if position == 1 && operand == graph[value].operands[0] => children[0],
                Some(function) if is_inner => self.add_member(graph, operand, function),
                _ => self.add_leaf(graph, operand),
            };
            children.push(child);
        }
        self.expression.add(ENode::new(Head::Map(function), &children))
    }

    fn add_leaf(&mut self, graph: &Graph, value: Value) -> Id {
        const EXACT_INTEGERS: f64 = (1_u64 << 53) as f64;
        let head = match number(graph, value).filter(|number| number.abs() < EXACT_INTEGERS) {
            Some(number) => Head::number(number),
            None => {
                if !self.leaves.contains(&value) {
                    self.leaves.push(value);
                }
                Head::Leaf(self.leaves.iter().take_while(|&&leaf| leaf != value).count())
            }
        };
        self.expression.add(ENode::new(head, &[]))
    }
}

/// The function of `value`, if it is a map of operands of its own type.
fn function_of(graph: &Graph, value: Value) -> Option<Function> {
    let node = &graph[value];
    let Op::Map(function, dtype) = node.op else { return None };
    let is_closed = node.operands.iter().all(|&operand| graph[operand].ty.dtype == dtype);
    let is_plain = function.arity() <= 2 && !function.is_conversion();
    (is_closed && is_plain).then_some(function)
}

/// The cheapest form of `expression`, if it is cheaper.
fn cheaper(expression: &Expression, domain: Domain) -> Option<Rc<Expression>> {
    let mut forms = Forms::default();
    let root = forms.add_expr(expression);
    saturate(&mut forms, domain.rules(), |_| false);
    let (cost, best) = Extractor::new(&forms, OpCost).find_best(root);
    (cost < OpCost.cost_rec(expression)).then(|| Rc::new(best))
}

fn build(
    b: &mut Builder,
    expression: &Expression,
    leaves: &[Value],
    dtype: DType,
) -> Result<Value> {
    let mut values = Vec::new();
    for term in expression {
        let operands: Vec<_> = term.children().iter().map(|&id| values[usize::from(id)]).collect();
        values.push(match term.head {
            Head::Leaf(position) => leaves[position],
            Head::Number(bits) => b.scalar(dtype, f64::from_bits(bits))?,
            Head::Map(function) => b.add(Op::Map(function, dtype), &operands)?,
            head => bail!(Internal, "no rule makes {head:?}"),
        });
    }
    Ok(values[usize::from(expression.root())])
}

pub(crate) fn run(graph: &Graph, _: &mut Context) -> Result<Graph> {
    let mut is_taken = vec![false; graph.len()];
    let mut solved = FxHashMap::default();
    let mut matches = BTreeMap::new();
    for root in graph.live_values().into_iter().rev() {
        let Some(function) = function_of(graph, root).filter(|_| !is_taken[root.index()]) else {
            continue;
        };
        let mut region = MapTree::default();
        region.add_member(graph, root, function);
        region.members.iter().for_each(|member| is_taken[member.index()] = true);
        let best = (solved.entry((region.expression, Domain::of(graph[root].ty.dtype))))
            .or_insert_with_key(|(expression, domain)| cheaper(expression, *domain));
        if let Some(best) = best {
            matches.insert(root, (best.clone(), region.leaves));
        }
    }
    replace(graph, &matches, |builder, root, (best, leaves), replaced| {
        let ty = &graph[root].ty;
        let result = build(builder, best, &replaced.of(leaves), ty.dtype)?;
        // A number that is gone may have been what gave the result its shape.
        views::broadcast(builder, result, &ty.shape)
    })
}
