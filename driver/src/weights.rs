//! Making weights. A large recipe is compiled like any graph, which is many times faster than
//! interpreting it.

use std::collections::HashMap;

use graphc_heuristics::tuning::memory::{COMPILE_ARITHMETIC_FROM, COMPILE_MOVES_FROM};
use graphc_ir::{Constant, Function, Limits, Op, Origin, Recipe, Reduction, Result, Sizes};
use graphc_passes::{PASSES, Settings};
use graphc_plan::{Matrices, Weight};
use graphc_runtime::{Executable, Memory, Stored, WeightStore, Workspace, check_memory, pack};

use crate::{Host, Level, compile};

/// Finds each of `weights` in the host's store, or makes it there.
pub(crate) fn fetch(weights: &[Weight], host: Host, limits: Limits) -> Result<Vec<Stored>> {
    let making = weights.iter().map(Weight::largest_step).max().unwrap_or(0);
    let made = weights.iter().map(|weight| weight.bytes() as u128).sum::<u128>();
    check_memory(made.max(making as u128), limits.memory)?;

    let mut evaluator = Evaluator {
        host,
        limits,
        compiled: HashMap::new(),
        workspace: Workspace::default(),
        inputs: Vec::new(),
    };
    // Reused, which spares the page faults of new memory.
    let mut staging: [Memory; 3] = Default::default();
    host.store.fetch(weights, |weight, target| {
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

/// Whether a recipe is large, and has only ops whose kernels give the interpreter's very bits.
/// The one exception is a matmul, which may sum in any order.
fn is_worth_compiling(recipe: &Recipe) -> bool {
    use Function::{Abs, Bitcast, Cast, Dequantize, Div, Max, Xor};
    let moves =
        |op: &Op| op.is_view() || matches!(op, Op::Constant(_) | Op::Concat { .. } | Op::Pad(_));
    let computes = |op: &Op| {
        matches!(
            op,
            Op::Map(Abs | Cast | Bitcast | Div | Max | Xor | Dequantize, _)
                | Op::Reduce { reduction: Reduction::Max, .. }
                | Op::RowScale(_)
                | Op::QuantizeRows(..)
                | Op::MatMul
        )
    };
    let least =
        if recipe.ops().any(computes) { COMPILE_ARITHMETIC_FROM } else { COMPILE_MOVES_FROM };
    recipe.as_constant().is_none()
        && recipe.ops().all(|op| moves(op) || computes(op))
        && recipe.largest_step() >= least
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
        // With no tensor to take as an input, the compiled graph would need this very weight.
        let parts = is_worth_compiling(recipe).then(|| recipe.generalised());
        let Some((general, constants)) = parts.filter(|(_, constants)| !constants.is_empty())
        else {
            return recipe.evaluate_into(target);
        };
        let is_aligned = target.as_ptr().addr().is_multiple_of(recipe.ty().dtype.size());
        assert!(target.len() == recipe.bytes() && is_aligned);
        if !self.compiled.contains_key(&general) {
            self.compiled.insert(general.clone(), self.compile(&general)?);
        }
        let Some(executable) = &self.compiled[&general] else {
            return recipe.evaluate_into(target);
        };

        self.inputs.resize_with(self.inputs.len().max(constants.len()), Memory::default);
        let mut addresses = Vec::new();
        for (constant, memory) in constants.iter().zip(&mut self.inputs) {
            let bytes = memory.reserved(constant.bytes())?;
            constant.load_into(bytes)?;
            addresses.push(bytes.as_ptr().expose_provenance());
        }
        let ports = (&addresses[..], &[target.as_mut_ptr().expose_provenance()][..]);
        // SAFETY: the plan has no symbol. Its inputs have the types of `constants`, which lie in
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
        let host =
            Host { settings, store: &WeightStore::default(), is_paranoid: false, ..self.host };
        compile(recipe.to_graph(self.limits)?, settings, Level::Code)?.load(host)
    }
}
