//! Carrying out large recipes with generated code, which is many times faster than interpreting.

use std::collections::HashMap;

use graphc_ir::{Function, Op, Recipe, Reduction, Result, Sizes};
use graphc_passes::{Context, PASSES, Settings};
use graphc_runtime::{Executable, Memory, WeightStore, Workspace};

use super::Shared;

/// The bytes from which compiling pays, for a recipe that only moves them and one that computes.
const LEAST_MOVED: usize = 1 << 20;
const LEAST_COMPUTED: usize = 256 << 10;

/// The recipes of one compilation. Those of equal layers share their code.
pub(super) struct Recipes<'a> {
    session: &'a Shared,
    compiled: HashMap<Recipe, Executable>,
    workspace: Workspace,
    inputs: Vec<Memory>,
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
    let least = if recipe.ops().any(computes) { LEAST_COMPUTED } else { LEAST_MOVED };
    recipe.as_constant().is_none()
        && recipe.ops().all(|op| moves(op) || computes(op))
        && recipe.largest_step() >= least
}

impl<'a> Recipes<'a> {
    pub fn new(session: &'a Shared) -> Self {
        Self {
            session,
            compiled: HashMap::new(),
            workspace: Workspace::default(),
            inputs: Vec::new(),
        }
    }

    /// Writes the result of `recipe` to `target`, which has its size and suits its elements.
    pub fn evaluate(&mut self, recipe: &Recipe, target: &mut [u8]) -> Result<()> {
        if !is_worth_compiling(recipe) {
            return recipe.evaluate_into(target);
        }
        let is_aligned = target.as_ptr().addr().is_multiple_of(recipe.ty().dtype.size());
        assert!(target.len() == recipe.bytes() && is_aligned);
        let (general, constants) = recipe.generalised();
        if !self.compiled.contains_key(&general) {
            self.compiled.insert(general.clone(), self.compile(&general)?);
        }

        self.inputs.resize_with(self.inputs.len().max(constants.len()), Memory::default);
        let mut addresses = Vec::new();
        for (constant, memory) in constants.iter().zip(&mut self.inputs) {
            let bytes = memory.room(constant.bytes())?;
            constant.load_into(bytes)?;
            addresses.push(bytes.as_ptr().expose_provenance());
        }
        let ports = (&addresses[..], &[target.as_mut_ptr().expose_provenance()][..]);
        // SAFETY: the plan has no symbol. Its inputs have the types of `constants`, which lie in
        // memory of their own, and its output has that of `target`, which is borrowed exclusively.
        unsafe {
            self.compiled[&general].run(
                &mut self.workspace,
                &Sizes::new(),
                ports,
                &self.session.pool,
                None,
            )
        }
    }

    fn compile(&self, recipe: &Recipe) -> Result<Executable> {
        let (own, limits) = (&self.session.settings, self.session.model.0.limits);
        let settings = Settings {
            threads: own.threads,
            disabled: PASSES.iter().map(|pass| pass.name.to_owned()).collect(),
            ..Settings::new(own.target.clone())
        };
        let mut context = Context::new(&settings);
        let graph = graphc_passes::optimise(recipe.to_graph(limits)?, &mut context, |_, _| Ok(()))?;
        let plan = graphc_lower::lower(&graph, &[], &mut context)?;
        let code = graphc_codegen::generate(&plan)?;
        let weights = (&WeightStore::default(), &mut Recipe::evaluate_into as _);
        Executable::new(plan, code, weights, limits.memory, false)
    }
}
