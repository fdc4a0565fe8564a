//! Compiling a plan's nests with Cranelift.

use std::fmt::Write;
use std::io;
use std::mem::ManuallyDrop;
use std::sync::Arc;

use cranelift_codegen::Context;
use cranelift_codegen::settings::{self, Configurable};
use cranelift_frontend::{FunctionBuilder, FunctionBuilderContext};
use cranelift_jit::{JITBuilder, JITModule};
use cranelift_module::{FuncId, Linkage, Module, default_libcall_names};
use graphc_ir::{Dim, Error, Result, Sizes, error};
use graphc_plan::{Nest, Plan, Stacked, Work};
use graphc_runtime::{Code, NestFn, StackedCode, StepCode, kernel_entry};
use itertools::Itertools;
use rustc_hash::FxHashMap;

use crate::emit::{Emitter, signature};
use crate::nests;

/// A module that frees its code when dropped, as `JITModule` does not.
struct Jit(ManuallyDrop<JITModule>);

impl Drop for Jit {
    fn drop(&mut self) {
        // SAFETY: the module is not used again, and its functions are reachable only through the
        // `Code` that owns it, so none is running.
        unsafe { ManuallyDrop::take(&mut self.0).free_memory() };
    }
}

// SAFETY: a shared `Jit` offers no access to the module at all.
unsafe impl Sync for Jit {}

fn internal(cause: impl std::fmt::Debug) -> Error {
    error!(Internal, "Cranelift failed: {cause:?}")
}

impl Jit {
    /// A module for this CPU that can call the kernels of `plan`.
    fn new(plan: &Plan) -> Result<Self> {
        let mut flags = settings::builder();
        let wanted = [
            ("opt_level", "speed"),
            ("enable_verifier", if cfg!(debug_assertions) { "true" } else { "false" }),
            ("enable_probestack", "true"),
            ("probestack_strategy", "inline"),
            ("is_pic", "false"),
            ("use_colocated_libcalls", "false"),
        ];
        wanted.iter().try_for_each(|(name, value)| flags.set(name, value)).map_err(internal)?;
        let host = cranelift_native::builder()
            .map_err(|why| error!(Unsupported, "no code can be generated for this CPU: {why}"))?;
        let isa = host.finish(settings::Flags::new(flags)).map_err(internal)?;

        let mut builder = JITBuilder::with_isa(isa, default_libcall_names());
        for kernel in plan.steps.iter().flat_map(|step| step.nest.kernels()).unique() {
            builder.symbol(kernel.to_string(), kernel_entry(kernel)? as *const u8);
        }
        Ok(Self(ManuallyDrop::new(JITModule::new(builder))))
    }

    /// Builds the function of `nest` in `context`, and returns the scratch memory that it needs.
    fn build(&mut self, nest: &Nest, symbols: &Sizes, context: &mut Context) -> Result<Dim> {
        let convention = self.0.isa().default_call_conv();
        context.clear();
        context.func.signature = signature(convention, 5, 1);
        let mut kernels = Vec::new();
        for kernel in nest.kernels().into_iter().unique() {
            let id = self.0.declare_function(
                &kernel.to_string(),
                Linkage::Import,
                &signature(convention, 1, 0),
            );
            kernels.push((
                kernel,
                self.0.declare_func_in_func(id.map_err(internal)?, &mut context.func),
            ));
        }
        let mut builder_context = FunctionBuilderContext::new();
        let emitter = Emitter::new(
            FunctionBuilder::new(&mut context.func, &mut builder_context),
            symbols,
            &kernels,
        );
        nests::emit(&emitter, nest);
        Ok(emitter.finish(self.0.target_config()))
    }

    fn define(&mut self, context: &mut Context) -> Result<FuncId> {
        let id = self.0.declare_anonymous_function(&context.func.signature).map_err(internal)?;
        self.0.define_function(id, context).map_err(|error| match error {
            cranelift_module::ModuleError::Allocation { err } => no_executable_memory(err),
            _ => internal(error),
        })?;
        Ok(id)
    }

    /// `text` with each kernel's name in place of its number.
    fn with_names(&self, mut text: String, separator: &str) -> String {
        for (id, declaration) in self.0.declarations().get_functions() {
            if let Some(name) = &declaration.name {
                text = text.replace(
                    &format!("u0:{}{separator}", id.as_u32()),
                    &format!("{name}{separator}"),
                );
            }
        }
        text
    }
}

/// A lack of memory may pass, so it must not count as a denial, which is for good.
fn no_executable_memory(cause: io::Error) -> Error {
    match cause.kind() {
        io::ErrorKind::OutOfMemory | io::ErrorKind::WouldBlock => {
            error!(Limit, "out of memory for code")
        }
        _ => error!(Unsupported, "executable memory was denied: {cause}"),
    }
}

/// Compiles `plan`. Steps with the same nest share a function. An error of kind `Unsupported` means
/// that this process can run no generated code.
pub fn generate(plan: &Plan) -> Result<Code> {
    let (mut module, mut context) = (Jit::new(plan)?, Context::new());
    let mut compiled = FxHashMap::<Nest, (FuncId, Dim)>::default();
    let mut compile = |nest: &Nest, symbols: &Sizes| {
        if !compiled.contains_key(nest) {
            let scratch_bytes = module.build(nest, symbols, &mut context)?;
            compiled.insert(nest.clone(), (module.define(&mut context)?, scratch_bytes));
        }
        Ok::<_, Error>(compiled[nest].clone())
    };
    let (most_runs, mut steps) = (Stacked::sizes(Stacked::MOST_RUNS), Vec::new());
    for step in &plan.steps {
        let stacked =
            plan.stacked(step).map(|it| compile(&it.nest, &most_runs).map(|code| (it, code)));
        steps.push((compile(&step.nest, plan.extents.symbols())?, stacked.transpose()?));
    }
    // Cranelift's error hides that of the system call, which is the only one that can fail here.
    (module.0.finalize_definitions())
        .map_err(|_| no_executable_memory(io::Error::last_os_error()))?;

    let entry = |id| {
        let address = module.0.get_finalized_function(id);
        // SAFETY: it was compiled with this signature and the host's C calling convention.
        unsafe { std::mem::transmute::<*const u8, NestFn>(address) }
    };
    let at_most = |dim: &Dim| dim.evaluate(&most_runs).expect("it has no other symbol") as usize;
    let stacked_code = |(Stacked { nest, stacks }, (id, scratch_bytes))| StackedCode {
        entry: entry(id),
        scratch_bytes: at_most(&scratch_bytes).next_multiple_of(128),
        items: at_most(&nest.work_items()),
        stacks,
    };
    let function = |((id, scratch_bytes), stacked): (_, Option<_>)| StepCode {
        entry: entry(id),
        scratch_bytes,
        stacked: stacked.map(stacked_code),
    };
    let bodies = plan.bodies().map(|body| generate(body).map(Arc::new)).collect::<Result<_>>()?;
    Ok(Code::new(steps.into_iter().map(function).collect(), bodies, module))
}

/// A form in which generated code can be shown.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Listing {
    /// Cranelift's IR, after its optimiser.
    Clif,
    /// Machine instructions.
    Assembly,
}

/// The text of each distinct function of `plan`.
pub fn listing(plan: &Plan, form: Listing) -> Result<String> {
    let (mut module, mut context, mut text) = (Jit::new(plan)?, Context::new(), String::new());
    let mut users = plan.steps.iter().enumerate().into_group_map_by(|(_, step)| &step.nest);
    for nest in
        plan.steps.iter().map(|step| &step.nest).filter(|nest| !matches!(nest.work, Work::Host(_)))
    {
        let Some(steps) = users.remove(nest) else { continue };
        module.build(nest, plan.extents.symbols(), &mut context)?;
        context.set_disasm(form == Listing::Assembly);
        module.define(&mut context)?;
        let body = match context.compiled_code().and_then(|code| code.vcode.clone()) {
            Some(assembly) => {
                let callees = context.func.params.user_named_funcs().iter();
                let legend = callees.map(|(name, id)| format!("; {name} = {id}\n")).join("");
                module.with_names(legend, "\n") + &assembly
            }
            None => module.with_names(context.func.display().to_string(), " "),
        };
        let steps = steps.iter().map(|(index, _)| index).join(", ");
        writeln!(text, "; step {steps}: {}\n{body}", nest.summary()).map_err(internal)?;
    }
    for (index, control) in plan.controls.iter().enumerate() {
        for (position, body) in control.bodies.iter().enumerate() {
            let (when, inside) = (control.flow.describe(position), listing(body, form)?);
            write!(text, "; c{index}, {when}:\n\n{inside}").map_err(internal)?;
        }
    }
    Ok(text)
}
