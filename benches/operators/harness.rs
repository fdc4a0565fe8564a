//! Timing a graph that is given as text.

use std::time::Duration;

use criterion::measurement::WallTime;
use criterion::{Bencher, BenchmarkGroup, BenchmarkId, Criterion, Throughput};
use graphc::{DType, Extent, Isa, Model, Options, Port, Result, Session, Tensor};
use itertools::Itertools;

/// There are hundreds of cases, and most take microseconds.
pub fn brief() -> Criterion {
    Criterion::default()
        .warm_up_time(Duration::from_millis(200))
        .measurement_time(Duration::from_secs(1))
        .sample_size(20)
}

/// Says so if none of the instruction sets that suit an operator is in use.
pub fn note_fallback(operator: &str, wanted: &[Isa]) {
    let cap = std::env::var("GRAPHC_ISA").ok().and_then(|name| name.parse::<Isa>().ok());
    let mut isas = graphc_kernels::host_isas();
    isas.retain(|&isa| cap.is_none_or(|cap| cap.includes(isa)));
    if !wanted.iter().any(|isa| isas.contains(isa)) {
        let (wanted, best) = (wanted.iter().join(" or "), isas.last().unwrap_or(&Isa::Reference));
        eprintln!("{operator}: there is no {wanted}, so it runs the fallback for {best}");
    }
}

/// The cases of one operator.
pub struct OperatorGroup<'a> {
    group: BenchmarkGroup<'a, WallTime>,
    shape: String,
}

impl<'a> OperatorGroup<'a> {
    pub fn new(criterion: &'a mut Criterion, name: &str) -> Self {
        Self { group: criterion.benchmark_group(name), shape: String::new() }
    }

    /// Starts on a shape that has this many operations or elements.
    pub fn case(&mut self, shape: &[usize], work: usize) {
        self.shape = shape.iter().join("x");
        self.group.throughput(Throughput::Elements(work as u64));
    }

    /// Times the graph whose nodes are `source`, and whose output is `%y`.
    pub fn time(&mut self, variant: &str, source: &str, options: Options) {
        let (options, mut ready) = (options.threads(1), None);
        self.group.bench_function(BenchmarkId::new(variant, &self.shape), |bencher| {
            // Cases that a filter leaves out are never compiled.
            let case =
                ready.get_or_insert_with(|| BenchCase::new(source, &options).expect("it compiles"));
            case.time(bencher);
        });
    }
}

struct BenchCase {
    session: Session,
    inputs: Vec<(String, Tensor)>,
    output: Tensor,
}

impl BenchCase {
    fn new(source: &str, options: &Options) -> Result<Self> {
        let model = Model::from_gir(&format!("gir 1\n{source}\noutput y = %y"))?;
        let session = Session::new(&model, options)?;
        let inputs = model.inputs().iter().map(|port| Ok((port.name.clone(), input(port)?)));
        let inputs = inputs.collect::<Result<Vec<_>>>()?;
        let views = inputs.iter().map(|(name, x)| (name.as_str(), x.view())).collect_vec();
        let output = session.run(&views)?["y"].clone();
        Ok(Self { session, inputs, output })
    }

    fn time(&mut self, bencher: &mut Bencher) {
        let inputs = self.inputs.iter().map(|(name, x)| (name.as_str(), x.view())).collect_vec();
        let mut outputs = [("y", self.output.view_mut().expect("there is memory"))];
        bencher.iter(|| self.session.run_into(&inputs, &mut outputs).expect("it runs"));
    }
}

fn input(port: &Port) -> Result<Tensor> {
    let size = |extent: &Extent| if let Extent::Fixed(size) = *extent { size } else { 1 };
    let shape = port.shape.iter().flatten().map(size).collect_vec();
    let mut rng = fastrand::Rng::with_seed(0);
    let draws = 0..shape.iter().product::<usize>();
    match port.dtype {
        Some(DType::U8) => Tensor::new(&shape, &draws.map(|_| rng.u8(..)).collect_vec()),
        Some(DType::I8) => Tensor::new(&shape, &draws.map(|_| rng.i8(..)).collect_vec()),
        _ => Tensor::new(&shape, &draws.map(|_| rng.f32() - 0.5).collect_vec()),
    }
}
