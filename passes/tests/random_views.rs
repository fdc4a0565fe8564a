//! Random graphs of views and maps keep their elements and their guards through the passes.

use fastrand::Rng;
use graphc_ir::{
    Builder, DType, Dim, Extents, Function, Graph, Limits, Reduction, Result, Shape, Sizes, Span,
    Tensor, Type, Value, interpret, text,
};
use graphc_passes::{Context, PASSES, Settings, optimise};
use graphc_plan::machine::{Caches, Target};
use itertools::Itertools;

const MOST_AXES: usize = 5;

fn sizes(n: i64) -> Sizes {
    Sizes::from([("n".into(), n)])
}

/// The prime and symbolic factors of `shape`, in order or shuffled, grouped into other axes.
fn regrouped(random: &mut Rng, shape: &[Dim]) -> Shape {
    let mut factors = Vec::new();
    for extent in shape {
        let mut rest = extent.clone();
        for prime in [2, 3].map(Dim::from) {
            while let Some(quotient) = rest.div_exact(&prime).filter(|_| rest != 0) {
                factors.push(prime.clone());
                rest = quotient;
            }
        }
        factors.push(rest);
    }
    if random.u8(..4) == 0 {
        random.shuffle(&mut factors);
    }
    let mut result = vec![Dim::ONE; random.usize(1..=MOST_AXES)];
    let axes = factors.iter().map(|_| random.usize(..result.len())).sorted();
    axes.zip(factors).for_each(|(axis, factor)| result[axis] = &result[axis] * factor);
    result
}

fn span(random: &mut Rng, extent: &Dim) -> Span {
    match (extent.as_constant(), random.u8(..3)) {
        (_, 0) => Span { start: extent - 1, count: extent.clone(), step: -1 },
        (Some(extent @ 1..), _) => {
            let (start, step) = (random.i64(..).rem_euclid(extent), random.i64(1..3));
            let count = random.i64(1..=(extent - 1 - start) / step + 1);
            Span { start: start.into(), count: count.into(), step }
        }
        _ => Span::new(0, extent - extent.constant_term().max(0)),
    }
}

fn step(random: &mut Rng, b: &mut Builder, earlier: &[Value]) -> Result<Value> {
    let x = earlier[earlier.len() - 1];
    let mut shape = b.shape(x);
    let axis = random.usize(..shape.len());
    let alike = earlier.iter().copied().filter(|&other| b.shape(other) == shape).collect_vec();
    let other = alike[random.usize(..alike.len())];
    match random.u8(..14) {
        0..3 => b.reshape(x, &regrouped(random, &shape)),
        3..7 => {
            let mut permutation = (0..shape.len()).collect_vec();
            random.shuffle(&mut permutation);
            b.transpose(x, &permutation)
        }
        7 => {
            shape.iter_mut().filter(|extent| **extent == 1).take(1).for_each(|one| *one = 2.into());
            b.broadcast(x, &shape)
        }
        8 => b.slice_axis(x, axis, span(random, &shape[axis])),
        9 => {
            let mut widths = vec![(Dim::ZERO, Dim::ZERO); shape.len()];
            widths[axis] = (random.i64(0..2).into(), random.i64(0..2).into());
            let fill = b.scalar(DType::F32, -1.0)?;
            b.pad(x, widths, fill)
        }
        10 => b.concat(&[x, other], axis),
        11 => {
            let max = b.reduce(Reduction::Max, other, &[axis])?;
            b.map(Function::Sub, &[x, max])
        }
        12 => {
            let mut varying = vec![1; shape.len()];
            varying[axis] = shape[axis].as_usize().unwrap_or(1);
            let counting = b.constant(Tensor::from_integers(DType::F32, &varying, 1..)?)?;
            b.map(Function::Add, &[counting, x])
        }
        _ => b.map(Function::Add, &[x, other]),
    }
}

fn random_graph(random: &mut Rng) -> Result<Graph> {
    let mut builder = Builder::new(Extents::new(sizes(2)), Limits::default());
    let first = if random.bool() { Dim::symbol("n") } else { Dim::ONE };
    let input = builder.input("x", Type::new(DType::F32, [first, 6.into(), 4.into()]))?;
    let mut values = vec![input];
    for _ in 0..random.usize(2..12) {
        values.push(step(random, &mut builder, &values)?);
    }
    let outputs = [values[values.len() - 1], values[random.usize(..values.len())]];
    builder.finish(["y", "inner"].map(String::from).into_iter().zip(outputs))
}

fn optimised(graph: &Graph) -> Result<Graph> {
    let settings = Settings::new(Target::new([], Caches::default()));
    optimise(graph.clone(), PASSES, &mut Context::new(&settings), |_, _| Ok(()))
}

#[test]
fn elements_and_guards_stay_the_same() -> Result<()> {
    for seed in 0..1000 {
        let before = random_graph(&mut Rng::with_seed(seed))?;
        let after = optimised(&before).map_err(|error| error.within(text::print(&before)))?;
        let both = || format!("{}\nbecame\n{}", text::print(&before), text::print(&after));
        assert_eq!(before.extents(), after.extents(), "{}", both());
        let holds = |sizes: &Sizes| before.extents().guards().iter().all(|g| g.holds(sizes));
        for sizes in [0, 1, 3].map(sizes).into_iter().filter(holds) {
            let shape = before[before.inputs()[0].1].ty.shape_at(&sizes).expect("a small input");
            let x = [Tensor::from_integers(DType::F32, &shape, 1..)?];
            let run = |graph| interpret::run(graph, &x, &sizes);
            assert_eq!(run(&before)?, run(&after)?, "{}", both());
        }
    }
    Ok(())
}

#[test]
fn a_long_chain_needs_no_deep_stack() -> Result<()> {
    const ROUNDS: usize = 4000;
    let mut builder = Builder::new(Extents::default(), Limits::default());
    let mut x = builder.input("x", Type::new(DType::F32, [2, 3]))?;
    for _ in 0..ROUNDS {
        let gate = builder.map(Function::Sigmoid, &[x])?;
        x = builder.map(Function::Mul, &[x, gate])?;
        x = builder.map_with(Function::Mul, x, 1.0)?;
        x = builder.transpose(x, &[1, 0])?;
    }
    let graph = builder.finish([("y".to_owned(), x)])?;
    let thread = std::thread::Builder::new().stack_size(256 << 10);
    let after = thread.spawn(move || optimised(&graph)).unwrap().join().unwrap()?;
    assert_eq!(after.len(), 1 + ROUNDS, "only the input and the activations are left");
    Ok(())
}
