//! The builder's loops and branches.

use graphc_frontend::{Tracer, Trip};
use graphc_ir::{self as ir, DType, Limits, Result, ensure, error};

use super::{Builder, Value, new_scope};

/// Has `body` build on `graph`, within the `outer` scopes and a new one that holds its `parameters`.
fn within(
    outer: &[u64],
    graph: &mut Tracer,
    parameters: &[ir::Value],
    body: impl FnOnce(&mut Builder, &[Value]) -> Result<Vec<Value>>,
) -> Result<Vec<ir::Value>> {
    let most = graph.graph().limits().nesting;
    ensure!(outer.len() <= most, Limit, "bodies are nested more than {most} deep");
    let scopes = [outer, &[new_scope()]].concat();
    let borrowed = std::mem::replace(graph, Tracer::declaring(Limits::default()));
    let mut inner = Builder { scopes: scopes.clone(), graph: borrowed };
    let parameters = Vec::from_iter(parameters.iter().map(|&node| inner.value(node)));
    let results = body(&mut inner, &parameters).and_then(|results| inner.nodes(&results));
    assert!(inner.scopes == scopes, "a body has replaced its builder");
    *graph = inner.graph;
    results
}

fn check_single(graph: &Tracer, x: ir::Value, dtype: DType, what: &str) -> Result<()> {
    let ty = &graph.graph()[x].ty;
    ensure!(
        ty.dtype == dtype && ty.elements() == 1,
        Invalid,
        "{what} is {ty}, and not one {dtype}"
    );
    Ok(())
}

/// Loops and branches. A body is compiled once. It may read any value from outside, but its own
/// values leave it only as its results.
impl Builder {
    /// Runs `body` `count` times, which is one i64.
    ///
    /// The body is given the trip's index and the carried values, which start as `initial`. It
    /// returns their next values, and then any others. The loop gives the last carried values, and
    /// then those others, stacked along a new first axis. A carried value may grow, and `body` is
    /// then called again to build on the more general shape.
    ///
    /// ```
    /// # use graphc::{Builder, DType, shape};
    /// # let mut graph = Builder::new();
    /// let steps = graph.input("steps", DType::F32, &shape!["length", 8])?;
    /// let state = graph.input("state", DType::F32, &shape![8])?;
    /// let count = graph.size("length")?;
    /// let results = graph.for_loop(count, &[state], |graph, index, carried| {
    ///     let step = graph.gather(steps, index, 0)?;
    ///     let sum = graph.add(carried[0], step)?;
    ///     let next = graph.tanh(sum)?;
    ///     Ok(vec![next, next])
    /// })?;
    /// assert_eq!(graph.shape(results[1])?, shape!["length", 8]);
    /// # Ok::<(), graphc::Error>(())
    /// ```
    pub fn for_loop(
        &mut self,
        count: Value,
        initial: &[Value],
        body: impl FnMut(&mut Self, Value, &[Value]) -> Result<Vec<Value>>,
    ) -> Result<Vec<Value>> {
        self.run_loop(false, count, initial, body)
    }

    /// As [`for_loop`](Self::for_loop), but the body's last result is one bool that says whether to
    /// make another trip, of `most` in all.
    pub fn while_loop(
        &mut self,
        most: Value,
        initial: &[Value],
        body: impl FnMut(&mut Self, Value, &[Value]) -> Result<Vec<Value>>,
    ) -> Result<Vec<Value>> {
        self.run_loop(true, most, initial, body)
    }

    fn run_loop(
        &mut self,
        is_while: bool,
        count: Value,
        initial: &[Value],
        mut body: impl FnMut(&mut Self, Value, &[Value]) -> Result<Vec<Value>>,
    ) -> Result<Vec<Value>> {
        let (op, outer) = (if is_while { "while_loop" } else { "for_loop" }, self.scopes.clone());
        let results = self.attempt(op, &[&[count], initial].concat(), |graph, operands| {
            check_single(graph, operands[0], DType::I64, "the count")?;
            graph.run_loop(operands[0], &operands[1..], |graph, index, carried| {
                let parameters = [&[index], carried].concat();
                let mut results = within(&outer, graph, &parameters, |inner, parameters| {
                    body(inner, parameters[0], &parameters[1..])
                })?;
                let too_few = || error!(Invalid, "its body gives too few values");
                let goes_on = is_while.then(|| results.pop().ok_or_else(too_few)).transpose()?;
                if let Some(goes_on) = goes_on {
                    check_single(graph, goes_on, DType::Bool, "its body's last result")?;
                }
                let (next, others) = results.split_at_checked(carried.len()).ok_or_else(too_few)?;
                for (&before, &after) in carried.iter().zip(next) {
                    let [before, after] = [before, after].map(|x| &graph.graph()[x].ty);
                    let is_alike = (before.dtype, before.rank()) == (after.dtype, after.rank());
                    ensure!(is_alike, Invalid, "it carries {before}, which becomes {after}");
                }
                Ok(Trip {
                    carried: next.into(),
                    collected: others.into(),
                    goes_on,
                    ignored: vec![],
                })
            })
        })?;
        Ok(results.into_iter().map(|node| self.value(node)).collect())
    }

    /// Runs one of two bodies, as one bool says, and gives its results. `body` is called once to
    /// build each, and is told which. Their results must agree in type and rank.
    pub fn branch(
        &mut self,
        condition: Value,
        mut body: impl FnMut(&mut Self, bool) -> Result<Vec<Value>>,
    ) -> Result<Vec<Value>> {
        let outer = self.scopes.clone();
        let results = self.attempt("branch", &[condition], |graph, operands| {
            check_single(graph, operands[0], DType::Bool, "the condition")?;
            graph.branch(operands[0], |graph, holds| {
                within(&outer, graph, &[], |inner, _| body(inner, holds))
            })
        })?;
        Ok(results.into_iter().map(|node| self.value(node)).collect())
    }
}
