//! Making weights. A large recipe is compiled like any graph, which is many times faster than
//! interpreting it.

use std::cmp::Reverse;
use std::collections::HashMap;

use graphc_heuristics::tuning::memory::{
    BULKY_FROM, BULKY_SHARE, COMPILE_ARITHMETIC_FROM, COMPILE_MOVES_FROM,
};
use graphc_ir::{Constant, ErrorKind, Limits, Op, Origin, Recipe, Result, Sizes};
use graphc_passes::{PASSES, Settings};
use graphc_plan::{Matrices, Plan, Weight};
use graphc_runtime::{Executable, Memory, Stored, WeightStore, Workspace, check_memory, pack};

use crate::{Host, Level, compile};

/// The weights of a plan, and then of each of its bodies. A body whose constants have a bad index
/// gets that error in their place, since it may never run.
pub(crate) fn of_plans(
    plans: &[&Plan],
    host: Host,
    limits: Limits,
) -> Result<Vec<Result<Vec<Stored>>>> {
    let all = Vec::from_iter(plans.iter().flat_map(|plan| plan.weights.iter().cloned()));
    if let Ok(stored) = unless_bad_index(fetch(&all, host, limits))? {
        let mut stored = stored.into_iter();
        let share = |plan: &&Plan| Ok(stored.by_ref().take(plan.weights.len()).collect());
        return Ok(plans.iter().map(share).collect());
    }
    let own = fetch(&plans[0].weights, host, limits)?;
    let bodies = plans[1..].iter().map(|body| unless_bad_index(fetch(&body.weights, host, limits)));
    [Ok(Ok(own))].into_iter().chain(bodies).collect()
}

/// Passes on every error but that of a bad index, which it holds back.
fn unless_bad_index<T>(result: Result<T>) -> Result<Result<T>> {
    match result {
        Err(error) if error.kind() != ErrorKind::Input => Err(error),
        result => Ok(result),
    }
}

/// Finds each of `weights` in the host's store, or makes it there.
fn fetch(weights: &[Weight], host: Host, limits: Limits) -> Result<Vec<Stored>> {
    let making = weights.iter().map(Weight::largest_step).max().unwrap_or(0);
    let made = weights.iter().map(|weight| weight.bytes() as u128).sum::<u128>();
    check_memory(made.max(making as u128), limits.memory)?;

    // A weight that needs much scratch memory is made while the others take up none yet.
    let is_bulky = |weight: &&Weight| {
        let is_read_in_place = matches!(weight, Weight::Plain(x) if x.as_constant().is_some());
        let bytes = weight.largest_step();
        !is_read_in_place && bytes >= BULKY_FROM && bytes as u128 * BULKY_SHARE >= made
    };
    let mut bulky = Vec::from_iter(weights.iter().filter(is_bulky).cloned());
    bulky.sort_by_key(|weight| Reverse(weight.largest_step()));
    let alike = bulky.chunk_by(|a, b| a.largest_step() == b.largest_step());
    let _held = alike.map(|alike| make(alike, host, limits)).collect::<Result<Vec<_>>>()?;
    make(weights, host, limits)
}

/// Fetches `weights` with scratch memory of their own.
fn make(weights: &[Weight], host: Host, limits: Limits) -> Result<Vec<Stored>> {
    let mut evaluator = Evaluator {
        host,
        limits,
        compiled: HashMap::new(),
        workspace: Workspace::default(),
        inputs: Vec::new(),
    };
    // Reused, which spares the page faults of new memory.
    let mut staging: [Memory; 3] = Default::default();
    host.store.fetch(weights, (host.sharing, host.pool), |weight, target| {
        let packed = match weight {
            Weight::Plain(recipe) => return evaluator.evaluate(recipe, target),
            Weight::Packed(packed) => packed,
        };
        let mut sources = Vec::new();
        for (Matrices { recipe, .. }, staging) in packed.sources.iter().zip(&mut staging) {
            if let Some(Origin::Memory(tensor)) = recipe.as_constant().map(Constant::origin) {
                sources.push(tensor.bytes());
                continue;
            }
            let bytes = staging.reserved(recipe.bytes())?;
            evaluator.evaluate(recipe, bytes)?;
            sources.push(bytes);
        }
        pack(packed, &sources, target)
    })
}

fn is_worth_compiling(recipe: &Recipe) -> bool {
    let only_moves = recipe.ops().all(Op::is_movement);
    let least = if only_moves { COMPILE_MOVES_FROM } else { COMPILE_ARITHMETIC_FROM };
    recipe.ops().nth(1).is_some() && recipe.largest_step() >= least
}

/// Carries out recipes. Those of equal layers share their code.
struct Evaluator<'a> {
    host: Host<'a>,
    limits: Limits,
    compiled: HashMap<Recipe, Option<Executable>>,
    workspace: Workspace,
    inputs: Vec<Memory>,
}

impl Evaluator<'_> {
    /// Writes the result of `recipe` to `target`, which has its size and suits its elements.
    fn evaluate(&mut self, recipe: &Recipe, target: &mut [u8]) -> Result<()> {
        if !is_worth_compiling(recipe) {
            return recipe.evaluate_into(target);
        }
        let (general, leaves) = recipe.generalised();
        let is_aligned = target.as_ptr().addr().is_multiple_of(recipe.ty().dtype.size());
        assert!(target.len() == recipe.bytes() && is_aligned);
        if !self.compiled.contains_key(&general) {
            self.compiled.insert(general.clone(), self.compile(&general)?);
        }
        let Some(executable) = &self.compiled[&general] else {
            return recipe.evaluate_into(target);
        };

        self.inputs.resize_with(self.inputs.len().max(leaves.len()), Memory::default);
        let mut addresses = Vec::new();
        for (leaf, memory) in leaves.iter().zip(&mut self.inputs) {
            let bytes = memory.reserved(leaf.bytes())?;
            leaf.evaluate_into(bytes)?;
            addresses.push(bytes.as_ptr().expose_provenance());
        }
        let ports = (&addresses[..], &[target.as_mut_ptr().expose_provenance()][..]);
        // SAFETY: the plan has no symbol. Its inputs have the types of `leaves`, which lie in
        // memory of their own, and its output has that of `target`, which is borrowed exclusively.
        unsafe { executable.run(&mut self.workspace, &Sizes::new(), ports, self.host.pool, None) }
    }

    fn compile(&self, recipe: &Recipe) -> Result<Option<Executable>> {
        let settings = &Settings {
            threads: self.host.settings.threads,
            disabled: PASSES.iter().map(|pass| pass.name.to_owned()).collect(),
            ..Settings::new(self.host.settings.target.clone())
        };
        // The host's store is locked while its weights are made.
        let store = WeightStore::default();
        let host = Host::new(settings, &store, self.host.pool);
        compile(recipe.to_graph(self.limits)?, settings, Level::Code)?.load(host)
    }
}
