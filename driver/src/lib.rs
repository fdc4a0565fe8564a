//! The compiler's driver: [`compile`] takes a graph through every level, and gives an [`Artifact`].

mod weights;

use std::sync::Arc;

use graphc_ir::{ErrorKind, Extents, Graph, Result, Type, Value};
use graphc_passes::{Context, Note, PASSES, Pass, Settings};
use graphc_plan::Plan;
use graphc_runtime::{Code, Executable, Policy, Pool, Sharing, WeightStore};

/// How far to compile.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Level {
    /// The graph, after this many of the [`PASSES`].
    Passes(usize),
    /// The plan.
    Plan,
    /// Machine code, unless this process may run none.
    Code,
}

impl Level {
    /// The graph after every pass.
    pub const OPTIMISED: Self = Self::Passes(PASSES.len());
}

/// Is shown the graph after each pass.
pub type PassObserver<'a> = &'a mut dyn FnMut(&Pass, &Graph) -> Result<()>;

/// What to make of a graph.
#[allow(missing_docs)]
pub struct Goal<'a> {
    pub level: Level,
    /// Pairs the position of an input with that of the output which will be its next value.
    pub state: &'a [(usize, usize)],
    pub observer: Option<PassObserver<'a>>,
}

impl From<Level> for Goal<'_> {
    fn from(level: Level) -> Self {
        Self { level, state: &[], observer: None }
    }
}

/// A compiled graph. It holds no weight: its plan lists their recipes, by id.
#[allow(missing_docs)]
pub struct Artifact {
    pub inputs: Vec<(String, Type)>,
    pub outputs: Vec<(String, Type)>,
    /// The symbolic dimensions, and the guards under which all of this is valid.
    pub extents: Extents,
    pub plan: Option<Arc<Plan>>,
    pub code: Option<Arc<Code>>,
    pub provenance: Provenance,
}

/// How an artifact came about, for reports and for the interpreter. Machine code runs without it.
pub struct Provenance {
    /// The graph as it was given.
    pub imported: Graph,
    /// The graph after the passes, which the plan's values belong to.
    pub optimised: Graph,
    /// What was chosen and refused.
    pub notes: Vec<Note>,
}

/// Compiles `imported`. Every graph that graphc runs or prints goes through here.
pub fn compile<'a>(
    imported: Graph,
    settings: &Settings,
    goal: impl Into<Goal<'a>>,
) -> Result<Artifact> {
    let (Goal { level, state, mut observer }, mut context) = (goal.into(), Context::new(settings));
    context.state = state.to_vec();
    let passes = if let Level::Passes(count) = level { &PASSES[..count] } else { PASSES };
    let observe =
        |pass: &Pass, graph: &Graph| observer.as_mut().map_or(Ok(()), |show| show(pass, graph));
    let optimised = graphc_passes::optimise(imported.clone(), passes, &mut context, observe)?;

    let lower =
        || tracing::debug_span!("lower").in_scope(|| graphc_lower::lower(&optimised, &mut context));
    let plan = (level >= Level::Plan).then(lower).transpose()?;
    let generate =
        |plan| tracing::debug_span!("codegen").in_scope(|| graphc_codegen::generate(plan));
    let code = match plan.as_ref().filter(|_| level == Level::Code).map(generate) {
        Some(Err(error)) if error.kind() == ErrorKind::Unsupported => {
            tracing::warn!("{error}; the model runs on the interpreter, which is far slower");
            None
        }
        code => code.transpose()?,
    };

    let ports = |ports: &[(String, Value)]| {
        ports.iter().map(|(name, value)| (name.clone(), optimised[*value].ty.clone())).collect()
    };
    Ok(Artifact {
        inputs: ports(optimised.inputs()),
        outputs: ports(optimised.outputs()),
        extents: optimised.extents().clone(),
        plan: plan.map(Arc::new),
        code: code.map(Arc::new),
        provenance: Provenance { imported, optimised, notes: context.notes },
    })
}

/// Where an artifact is to run.
#[derive(Clone, Copy)]
#[allow(missing_docs)]
pub struct Host<'a> {
    pub settings: &'a Settings,
    pub store: &'a WeightStore,
    pub sharing: Sharing<'a>,
    /// Helps to make the weights.
    pub pool: &'a Pool,
    /// Whether each run verifies the plan, and fills its working memory with NaN.
    pub is_paranoid: bool,
}

impl<'a> Host<'a> {
    /// A host without a disk cache, which is not paranoid.
    pub fn new(settings: &'a Settings, store: &'a WeightStore, pool: &'a Pool) -> Self {
        Self { settings, store, sharing: Sharing::default(), pool, is_paranoid: false }
    }
}

impl Artifact {
    /// Fetches or makes the weights, and links them with the code, if there is any.
    pub fn load(&self, host: Host) -> Result<Option<Executable>> {
        let (Some(plan), Some(code)) = (&self.plan, &self.code) else { return Ok(None) };
        let (limits, _span) =
            (*self.provenance.imported.limits(), tracing::debug_span!("weights").entered());
        let weights = weights::of_plans(&plan.with_bodies(), host, limits)?;
        let policy = Policy { memory_limit: limits.memory, is_paranoid: host.is_paranoid };
        Executable::new(plan.clone(), code.clone(), weights, policy).map(Some)
    }
}
