//! Judging each pass: the graph after it must compute what the graph before it did.
//!
//! Error bounds grow useless over many layers, and one flipped rounding spreads. So the graphs are
//! compared piece by piece. A pass labels each node that it builds like the one that it replaces,
//! which pairs the nodes up. Once a pair is found to agree, both graphs go on from the same value.

use std::collections::{HashMap, HashSet};

use graphc_ir::Function::{Add, Cast, Dequantize, Mul, Sub};
use graphc_ir::{
    Attention, Control, Graph, Node, Op, Result, Sizes, Tensor, Value, error, interpret,
};
use graphc_passes::{Context, Pass, Settings};
use itertools::Itertools;

use crate::estimate::Difference;
use crate::trace::Trace;
use crate::{Report, describe};

/// The passes that change results, because the user asked for that.
const LOSSY: [&str; 3] = ["quantize", "quantize-activations", "precision"];

type Values = HashMap<Value, Tensor>;

pub(crate) fn judge(
    specialised: &Graph,
    passes: &[Pass],
    settings: &Settings,
    (inputs, sizes): (&[Tensor], &Sizes),
    report: &mut Report,
) -> Result<()> {
    let mut graph = specialised.clone();
    let mut known = Values::new();
    let mut sizes = sizes.clone();
    let (declared, run_time) = (graph.extents().symbols(), graph.extents().run_time());
    sizes.retain(|symbol, _| declared.contains_key(symbol) && !run_time.contains(symbol));
    let sizes = &mut sizes;
    judge_bodies(specialised, passes, settings, (inputs, sizes), report)?;
    for pass in passes.iter().filter(|pass| pass.is_required || settings.runs(pass.name)) {
        let (before, originals) = numbered(&graph)?;
        let after = pass.apply(&before, &mut Context::new(settings))?;
        report.passes += 1;
        if are_equal(&before, &after) {
            continue;
        }
        let renamed = originals.iter().zip(before.values());
        known = renamed.filter_map(|(old, new)| Some((new, known.remove(old)?))).collect();
        known.extend(given(&before, inputs));
        complete(&before, &mut known, sizes)?;

        // A pass may add run-time symbols.
        interpret::run_from_binding(&after, given(&after, inputs), &[], sizes)?;

        // Run-time scales are taken to be finite.
        let spreads_nan =
            pass.name == "scale-fusion" && has_scale_that_is_not_finite(&before, &known);
        let has_range = before.values().any(|value| matches!(before[value].op, Op::RangeEnd(_)));
        let is_lossy = LOSSY.contains(&pass.name)
            || (pass.name == "demand" && settings.skips_rows && has_range)
            || (pass.name == "attention" && have_masks_that_cancel(&before, &known));
        let compare = |known, sizes: &Sizes| Comparison {
            before: Trace::new(before.clone(), sizes),
            after: Trace::new(after.clone(), sizes),
            known,
            passed_on: Values::new(),
            twins: HashSet::new(),
            suspects: HashMap::new(),
            spreads_nan,
        };
        let mut comparison = compare(known, sizes);
        let mut change = comparison.run(is_lossy)?;
        // A value from before an earlier pass may be rounded otherwise than its operands now give.
        // That shows if this pass reads around it, so a change must also show on fresh values.
        if change.is_some() {
            let mut fresh = given(&before, inputs);
            complete(&before, &mut fresh, sizes)?;
            comparison = compare(fresh, sizes);
            change = comparison.run(is_lossy)?;
        }
        if let Some((value, difference)) = change {
            let node = describe(&graph, originals[value.index()]);
            return Err(error!(Internal, "the pass {} changes {node}: {difference}", pass.name));
        }
        known = comparison.passed_on;
        graph = with_labels_restored(&comparison.after.graph, &mut known, |number| {
            graph[originals[number]].label.clone()
        })?;
    }
    Ok(())
}

fn given(graph: &Graph, inputs: &[Tensor]) -> Values {
    graph.inputs().iter().map(|input| input.1).zip(inputs.iter().cloned()).collect()
}

/// Most passes leave most graphs as they are, and there is then nothing to judge.
fn are_equal(a: &Graph, b: &Graph) -> bool {
    (a.inputs(), a.outputs(), a.extents()) == (b.inputs(), b.outputs(), b.extents())
        && a.values().eq(b.values())
        && a.values().all(|value| {
            let (a, b) = (&a[value], &b[value]);
            (&a.operands, &a.label) == (&b.operands, &b.label) && are_ops_equal(&a.op, &b.op)
        })
}

/// Unlike `==`, this looks into bodies.
fn are_ops_equal(a: &Op, b: &Op) -> bool {
    let (Op::Control(a), Op::Control(b)) = (a, b) else { return a == b };
    let frame = |control: &Control| control.map_bodies(|_| Ok(())).ok();
    frame(a) == frame(b) && a.bodies.iter().zip(&b.bodies).all(|(a, b)| are_equal(a, b))
}

/// Judges the passes on each body alone, at the first inputs that it gets. Over all trips, the error
/// bounds may grow too wide to tell.
fn judge_bodies(
    graph: &Graph,
    passes: &[Pass],
    settings: &Settings,
    (inputs, sizes): (&[Tensor], &mut Sizes),
    report: &mut Report,
) -> Result<()> {
    let operands =
        graph.controls().flat_map(|(node, _)| graph[node].operands.clone()).collect_vec();
    let tensors = interpret::run_from_binding(graph, given(graph, inputs), &operands, sizes)?;
    let mut tensors = tensors.iter();
    for (node, control) in graph.controls() {
        let (operands, mut is_first) = (tensors.by_ref().take(graph[node].operands.len()), true);
        let run_body = |position: usize, inputs: Vec<Tensor>, sizes: &mut Sizes| {
            let body = &control.bodies[position];
            let outputs = interpret::run(body, &inputs, sizes)?;
            if std::mem::take(&mut is_first) {
                judge(body, passes, settings, (&inputs, sizes), report)?;
            }
            Ok(outputs)
        };
        interpret::run_control(control, &operands.collect_vec(), &mut sizes.clone(), run_body)
            .map_err(|error| error.at_node(&graph[node].label, true))?;
    }
    Ok(())
}

/// A copy of `graph` in which each node is labelled with its position, and the original of each.
fn numbered(graph: &Graph) -> Result<(Graph, Vec<Value>)> {
    let mut originals: Vec<_> = graph.inputs().iter().map(|input| input.1).collect();
    let copy = graph.rebuild(|builder, value, replaced| {
        builder.set_label(Some(originals.len().to_string().into()));
        originals.push(value);
        builder.copy(graph, value, replaced)
    })?;
    Ok((copy, originals))
}

fn number(node: &Node) -> Option<usize> {
    node.label.as_ref()?.parse().ok()
}

/// Undoes [`numbered`], and has `known` follow the nodes to their new positions.
fn with_labels_restored(
    graph: &Graph,
    known: &mut Values,
    label: impl Fn(usize) -> Option<std::sync::Arc<str>>,
) -> Result<Graph> {
    let mut old = std::mem::take(known);
    graph.rebuild(|builder, value, replaced| {
        builder.set_label(number(&graph[value]).and_then(&label));
        let new = builder.copy(graph, value, replaced)?;
        known.extend(old.remove(&value).map(|tensor| (new, tensor)));
        Ok(new)
    })
}

/// Interprets the nodes that are not yet known, but for the constants.
fn complete(graph: &Graph, known: &mut Values, sizes: &Sizes) -> Result<()> {
    let is_missing = |value: &Value| !graph[*value].is_constant && !known.contains_key(value);
    let missing: Vec<_> = graph.values().filter(is_missing).collect();
    let tensors = interpret::run_from(graph, known.clone(), &missing, sizes)?;
    known.extend(missing.into_iter().zip(tensors));
    Ok(())
}

fn has_scale_that_is_not_finite(graph: &Graph, known: &Values) -> bool {
    let is_not_finite = |x: &Value| {
        let elements = known.get(x).and_then(Tensor::as_slice::<f32>);
        elements.is_some_and(|elements| elements.iter().any(|x| !x.is_finite()))
    };
    // Conversions, and their products with any number of scales.
    let mut converted = HashSet::new();
    graph.values().any(|value| {
        let Node { op, operands, .. } = &graph[value];
        let scales = matches!(op, Op::Map(Dequantize, _))
            || (matches!(op, Op::Map(Mul, _)) && operands.iter().any(|x| converted.contains(x)));
        if scales || matches!(op, Op::Map(Cast | Sub, _)) {
            converted.insert(value);
        }
        scales && operands.iter().any(is_not_finite)
    })
}

/// Whether a sum takes back a mask that had absorbed a score. Attention adds up its masks first, and
/// so keeps that score.
fn have_masks_that_cancel(graph: &Graph, known: &Values) -> bool {
    let floats = |x: &Value| known.get(x).and_then(Tensor::as_slice::<f32>).unwrap_or_default();
    let is_huge = |x: f32| x.abs() >= -Attention::MASKED;
    let mut sums = graph.values().filter(|&x| matches!(graph[x].op, Op::Map(Add, _)));
    sums.any(|sum| {
        let mut terms = graph[sum].operands.iter().filter(|&&x| graph[x].ty == graph[sum].ty);
        let cancels = |(&x, &y): (&f32, &f32)| is_huge(x) && y.is_finite() && !is_huge(y);
        terms.any(|term| floats(term).iter().zip(floats(&sum)).any(cancels))
    })
}

/// The literals of a graph and of its bodies.
fn all_literals(graph: &Graph) -> HashSet<Op> {
    let own = graph.values().map(|x| &graph[x].op).filter(|op| matches!(op, Op::Constant(_)));
    let bodies = graph.controls().flat_map(|(_, control)| &control.bodies);
    own.cloned().chain(bodies.flat_map(|body| all_literals(body))).collect()
}

struct Comparison {
    before: Trace,
    after: Trace,
    /// A value for each node before the pass, and the same for its twin after it.
    known: Values,
    passed_on: Values,
    /// The pairs that agree.
    twins: HashSet<(Value, Value)>,
    /// The nodes that differ from their likely twins, or are computed from such nodes. The pairing
    /// is only a guess, so this counts only if it lasts until an output.
    suspects: HashMap<Value, (Value, Difference)>,
    spreads_nan: bool,
}

impl Comparison {
    /// The first node whose value the pass changed. If `is_lossy`, what it changed is not judged.
    fn run(&mut self, is_lossy: bool) -> Result<Option<(Value, Difference)>> {
        let (before, after) = (self.before.graph.clone(), self.after.graph.clone());
        for (&(_, old), &(_, new)) in before.inputs().iter().zip(after.inputs()) {
            self.pair(old, new);
        }
        let is_literal = |graph: &Graph, x: Value| matches!(graph[x].op, Op::Constant(_));
        let literals: HashSet<_> = before.values().filter(|&x| is_literal(&before, x)).collect();
        let ops: HashSet<_> = literals.iter().map(|&x| &before[x].op).collect();
        let kept = after.values().filter(|&x| is_literal(&after, x) && ops.contains(&after[x].op));
        self.after.exact_constants.extend(kept);
        self.before.exact_constants.extend(&literals);
        self.after.rounded_literals = &all_literals(&after) - &all_literals(&before);
        let (olds, live): (Vec<_>, _) = (before.values().collect(), after.live_values());
        let likely_twin = |new: Value| {
            number(&after[new]).map(|at| olds[at]).filter(|&old| before[old].ty == after[new].ty)
        };
        // A replacement is built last, after its operands. It may be dead, as a view that has sunk is.
        let last: HashMap<_, _> =
            after.values().filter_map(|new| Some((likely_twin(new)?, new))).collect();
        for new in live {
            let inherited = after[new].operands.iter().find_map(|x| self.suspects.get(x)).cloned();
            self.suspects.extend(inherited.map(|suspicion| (new, suspicion)));
            let Some(old) = likely_twin(new).filter(|old| last[old] == new) else { continue };
            if self.is_copy(old, new) {
                self.pair(old, new);
            } else if !is_lossy && !after[new].is_constant && !before[old].is_constant {
                self.compare(old, new)?;
            }
        }
        for (&(_, old), &(_, new)) in before.outputs().iter().zip(after.outputs()) {
            if !is_lossy && !self.twins.contains(&(old, new)) {
                self.compare(old, new)?;
            }
            if let Some(suspicion) = self.suspects.remove(&new) {
                return Ok(Some(suspicion));
            }
        }
        Ok(None)
    }

    /// Whether `new` applies the same op to the twins of the operands of `old`.
    fn is_copy(&self, old: Value, new: Value) -> bool {
        let (old, new) = (&self.before.graph[old], &self.after.graph[new]);
        let are_twins = |(&old, &new): (&Value, &Value)| {
            let op = &self.before.graph[old].op;
            self.twins.contains(&(old, new))
                || (matches!(op, Op::Constant(_)) && *op == self.after.graph[new].op)
        };
        // That two loops make as many trips says nothing of their results.
        if let (Op::Result(..), [old_loop], [new_loop]) =
            (&old.op, &old.operands[..], &new.operands[..])
            && !self.is_copy(*old_loop, *new_loop)
        {
            return false;
        }
        are_ops_equal(&old.op, &new.op)
            && old.operands.len() == new.operands.len()
            && old.operands.iter().zip(&new.operands).all(are_twins)
    }

    fn pair(&mut self, old: Value, new: Value) {
        self.twins.insert((old, new));
        self.suspects.remove(&new);
        if let Some(tensor) = self.known.get(&old) {
            self.before.pin(old, tensor.clone());
            self.after.pin(new, tensor.clone());
            self.passed_on.insert(new, tensor.clone());
        } else {
            self.before.exact_constants.insert(old);
            self.after.exact_constants.insert(new);
        }
    }

    fn compare(&mut self, old: Value, new: Value) -> Result<()> {
        let (expected, mut actual) = (self.before.estimate(old)?, self.after.estimate(new)?);
        // A sum of no terms hides its scales.
        let hides = || self.known.values().any(|tensor| tensor.elements() == 0);
        if self.spreads_nan && (!expected.is_finite()? || hides()) {
            actual = actual.unbounded_where(|y| !y.is_finite())?;
        }
        if let Some(difference) = expected.difference(&actual)? {
            self.suspects.entry(new).or_insert((old, difference));
        } else if !self.known.contains_key(&old) {
            // A constant output. Pairing it would make both exact, and they may differ a little.
        } else if !self.suspects.contains_key(&new)
            || expected.value == actual.value
            || (expected.is_sharp()? && actual.is_sharp()?)
        {
            self.pair(old, new);
        }
        Ok(())
    }
}
