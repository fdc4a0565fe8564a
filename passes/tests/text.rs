//! Runs the passes on every `tests/<pass>/*.gir`, as `docs/extending.md` describes.
//!
//! A file is a graph, with options in comments before it and what is expected in comments after:
//!
//! ```text
//! # passes: fold, cse      (default: the folder's name; `all` is the whole pipeline)
//! # isa: avx2              (default: reference)
//! # quantize: w8a8
//! # precision: bf16
//! # force: pad-mm=pad
//! # tolerance: 0           (default: 1e-5 of each output's greatest magnitude)
//! # inputs: 0.5 .. 2       (default: -2 .. 2 for floats, all of a byte, 0 .. 2 for the others)
//! gir 1
//! ..
//! # expect: unchanged      (or `# expect:` and then the graph)
//! ```
//!
//! The files of `lower/` go through every pass, and expect a plan.
//! `GRAPHC_BLESS=1` rewrites the expectations, except that `unchanged` is never rewritten.
//! `GRAPHC_ONLY=text` runs the files whose path holds `text`.

use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::{env, fs};

use graphc_heuristics::Forced;
use graphc_ir::{
    Constant, DType, Graph, Limits, Origin, Result, Sizes, Tensor, bail, ensure, error, interpret,
    text,
};
use graphc_lower::lower;
use graphc_passes::{Context, Note, PASSES, Precision, Quantization, Settings, optimise};
use graphc_plan::machine::{Caches, Isa, Target};
use itertools::Itertools;

const MARKER: &str = "# expect:";
const UNCHANGED: &str = "# expect: unchanged\n";

struct Directives {
    passes: String,
    settings: Settings,
    tolerance: f64,
    inputs: Option<(f64, f64)>,
}

impl Directives {
    fn read(source: &str, folder: &str) -> Self {
        let header = source.lines().take_while(|line| !line.starts_with("gir"));
        let options = header.filter_map(|line| line.strip_prefix("# ")?.split_once(": "));
        let get = |wanted| options.clone().find(|&(key, _)| key == wanted).map(|(_, value)| value);
        let number = |text: &str| text.trim().parse::<f64>().expect("a number");

        let isa = get("isa").map_or(Isa::Reference, |isa| isa.parse().expect("an isa"));
        let mut settings = Settings::new(target(isa));
        settings.quantization = get("quantize")
            .map(|it| if it == "a8" { Quantization::A8 } else { Quantization::W8A8 });
        settings.precision = get("precision").map_or(Precision::Full, |_| Precision::Bf16);
        if let Some((topic, choice)) = get("force").and_then(|forced| forced.split_once('=')) {
            let forced = Forced { topic: topic.parse().expect("a topic"), choice: choice.into() };
            settings.advisor.0.push(Arc::new(forced));
        }
        let inputs = get("inputs").map(|range| range.split_once("..").expect("a range"));
        Self {
            passes: get("passes").unwrap_or(folder).to_owned(),
            settings,
            tolerance: get("tolerance").map_or(1e-5, number),
            inputs: inputs.map(|(low, high)| (number(low), number(high))),
        }
    }
}

/// Any CPU can be described on any host.
fn target(isa: Isa) -> Target {
    let kernels = graphc_kernels::table().filter(|kernel| isa.includes(kernel.isa));
    Target::new(kernels, Caches::default())
}

fn run_passes(graph: &Graph, names: &str, context: &mut Context) -> Result<Graph> {
    if names == "all" {
        return optimise(graph.clone(), PASSES, context, |_, graph| graph.verify());
    }
    names.split(',').map(str::trim).try_fold(graph.clone(), |graph, name| {
        let pass = PASSES.iter().find(|pass| pass.name == name);
        let graph =
            (pass.ok_or_else(|| error!(Input, "no pass is named {name}"))?.run)(&graph, context)?;
        graph.verify().map(|()| graph)
    })
}

/// The graph's text without dead nodes, which a pass may leave behind.
fn print_live(graph: &Graph) -> Result<String> {
    let live = graph.rebuild(|builder, value, replaced| {
        builder.add(graph[value].op.clone(), &replaced.of(&graph[value].operands))
    });
    Ok(text::print(&live?))
}

/// What the file should end with: the result, and the refusals.
fn expectation(before: &Graph, after: &Graph, notes: &[Note]) -> Result<String> {
    let expectation = match print_live(after)? {
        printed if printed == print_live(before)? => UNCHANGED.to_owned(),
        printed => {
            let lines = printed.lines().skip(1).filter(|line| !line.is_empty());
            format!("{MARKER}\n{}", lines.map(|line| format!("#   {line}\n")).join(""))
        }
    };
    Ok(expectation + &refusals(notes))
}

/// The same for lowering: the plan, less the sizes of blocks, which are a matter of tuning.
fn plan_expectation(graph: &Graph, settings: &Settings) -> Result<String> {
    let mut context = Context::new(settings);
    let printed = lower(graph, &mut context)?.to_string();
    let lines = printed.lines().filter(|line| !line.is_empty() && !line.starts_with("  in "));
    let plan = lines.map(|line| format!("#   {line}\n")).join("");
    Ok(format!("{MARKER}\n{plan}{}", refusals(&context.notes)))
}

fn refusals(notes: &[Note]) -> String {
    let line = |note: &Note| match note {
        Note::Skipped { gemms, rows, .. } => {
            Some(format!("# skipped: all but {rows}, in {gemms}\n"))
        }
        Note::Refused { what, why, .. } => Some(format!("# refused: {what}: {why}\n")),
        _ => None,
    };
    notes.iter().filter_map(line).collect()
}

/// The size hints, and a few others at which the graph's guards hold.
fn sizes_to_try(graph: &Graph) -> Vec<Sizes> {
    const MOST: usize = 6;
    let (hints, guards) = (graph.extents().symbols(), graph.extents().guards());
    let changes: [fn(i64) -> i64; 5] = [|n| n, |n| n + 1, |_| 1, |n| 2 * n + 3, |n| 2 * n];
    let together =
        changes.map(|change| hints.iter().map(|(name, &n)| (name.clone(), change(n))).collect());
    let alone = itertools::iproduct!(changes, hints).map(|(change, (name, &n))| {
        hints.clone().into_iter().chain([(name.clone(), change(n))]).collect()
    });
    let holds = |sizes: &Sizes| guards.iter().all(|guard| guard.holds(sizes));
    together.into_iter().chain(alone).filter(holds).unique().take(MOST).collect()
}

fn seeded_inputs(graph: &Graph, sizes: &Sizes, range: Option<(f64, f64)>) -> Result<Vec<Tensor>> {
    let input = |(seed, (_, value)): (u64, &(String, _))| {
        let ty = &graph[*value].ty;
        let (low, high) = range.unwrap_or(match ty.dtype {
            DType::U8 => (0.0, 256.0),
            DType::I8 => (-128.0, 128.0),
            dtype if dtype.is_float() => (-2.0, 2.0),
            _ => (0.0, 2.0),
        });
        let shape = ty.shape_at(sizes).expect("small inputs");
        Constant::new(ty.dtype, &shape, Origin::Random { seed, low, high })?.load()
    };
    (1000..).zip(graph.inputs()).map(input).collect()
}

fn compare(expected: &Tensor, actual: &Tensor, tolerance: f64) -> Result<()> {
    ensure!(expected.ty() == actual.ty(), Internal, "{} became {}", expected.ty(), actual.ty());
    if tolerance < 1e-3 && !expected.dtype().is_float() {
        ensure!(expected == actual, Internal, "{expected:?} became {actual:?}");
    }
    let (expected, actual) = (expected.to_floats()?, actual.to_floats()?);
    let absmax =
        expected.iter().filter(|x| x.is_finite()).fold(0.0, |absmax, x| x.abs().max(absmax));
    for (index, (old, new)) in expected.into_iter().zip(actual).enumerate() {
        let is_same = old == new || (old.is_nan() && new.is_nan());
        let is_near = (old - new).abs() <= tolerance * absmax;
        ensure!(is_same || is_near, Internal, "element {index} was {old} and became {new}");
    }
    Ok(())
}

fn check_meaning(before: &Graph, after: &Graph, options: &Directives) -> Result<()> {
    for sizes in sizes_to_try(before) {
        let inputs = seeded_inputs(before, &sizes, options.inputs)?;
        let expected = interpret::run(before, &inputs, &sizes)?;
        let actual = interpret::run(after, &inputs, &sizes)?;
        ensure!(expected.len() == actual.len(), Internal, "the number of outputs changed");
        for ((name, _), expected, actual) in itertools::izip!(before.outputs(), expected, actual) {
            compare(&expected, &actual, options.tolerance)
                .map_err(|error| error.within(format!("output {name} at {sizes:?}")))?;
        }
    }
    Ok(())
}

fn check_file(path: &Path) -> Result<()> {
    let (source, folder) = (fs::read_to_string(path).unwrap(), path.parent().unwrap());
    let (input, expected) = source.split_at(source.find(MARKER).unwrap_or(source.len()));
    let options = Directives::read(input, folder.file_name().unwrap().to_str().unwrap());
    let before = text::parse(input, Some(&mut graphc_ir::DataFolder::of(path)), Limits::default())?;
    let mut context = Context::new(&options.settings);
    let lowers = options.passes == "lower";
    let after = run_passes(&before, if lowers { "all" } else { &options.passes }, &mut context)?;
    let actual = match lowers {
        true => plan_expectation(&after, &options.settings)?,
        false => expectation(&before, &after, &context.notes)?,
    };
    check_meaning(&before, &after, &options)
        .map_err(|error| error!(Internal, "{error}\n{actual}"))?;

    let must_stay = expected.starts_with(UNCHANGED.trim_end()) && !actual.starts_with(UNCHANGED);
    if actual.lines().ne(expected.trim_end().lines()) {
        if must_stay || env::var_os("GRAPHC_BLESS").is_none() {
            bail!(Internal, "the result differs (GRAPHC_BLESS=1 accepts it). It is:\n{actual}");
        }
        fs::write(path, format!("{}\n\n{actual}", input.trim_end())).unwrap();
    }
    Ok(())
}

fn entries(folder: PathBuf) -> impl Iterator<Item = PathBuf> {
    fs::read_dir(folder).into_iter().flatten().map(|entry| entry.unwrap().path()).sorted()
}

#[test]
fn passes_do_what_their_files_expect() {
    let only = env::var("GRAPHC_ONLY").unwrap_or_default();
    let files = entries(Path::new(env!("CARGO_MANIFEST_DIR")).join("tests"))
        .flat_map(entries)
        .filter(|path| path.extension().is_some_and(|extension| extension == "gir"))
        .filter(|path| path.to_string_lossy().contains(&only))
        .collect_vec();
    assert!(!files.is_empty(), "no file's path holds {only:?}");
    let failures = files
        .iter()
        .filter_map(|path| Some(check_file(path).err()?.within(path.display())))
        .join("\n\n");
    assert!(failures.is_empty(), "{failures}");
}
