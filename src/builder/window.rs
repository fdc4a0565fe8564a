//! The builder's convolutions and pools.

use graphc_frontend::Tracer;
use graphc_ir::{self as ir, Dim, Function, Op, Reduction, Result, ensure};

use super::{Builder, Value};

/// How the kernel of a convolution or a pool slides. Each list has an entry for each spatial axis.
///
/// ```
/// let halving = graphc::Window::new().strides(&[2, 2]).padding(&[(1, 1), (1, 1)]);
/// ```
#[derive(Clone, Debug, Default)]
#[must_use]
pub struct Window {
    strides: Option<Vec<usize>>,
    dilations: Option<Vec<usize>>,
    padding: Option<Vec<(usize, usize)>>,
}

impl Window {
    /// Strides and dilations of 1, and no padding.
    pub fn new() -> Self {
        Self::default()
    }

    /// Sets the steps from one position of the kernel to the next.
    pub fn strides(self, strides: &[usize]) -> Self {
        Self { strides: Some(strides.to_vec()), ..self }
    }

    /// Sets the steps from one tap of the kernel to the next.
    pub fn dilations(self, dilations: &[usize]) -> Self {
        Self { dilations: Some(dilations.to_vec()), ..self }
    }

    /// Sets the padding before and after each axis.
    pub fn padding(self, padding: &[(usize, usize)]) -> Self {
        Self { padding: Some(padding.to_vec()), ..self }
    }

    fn over(&self, graph: &Tracer, x: ir::Value) -> ir::Window {
        let axes = graph.rank(x).saturating_sub(2);
        let steps = |steps: &Option<Vec<_>>| steps.clone().unwrap_or_else(|| vec![1; axes]);
        let padding = self.padding.clone().unwrap_or_else(|| vec![(0, 0); axes]);
        ir::Window {
            strides: steps(&self.strides),
            dilations: steps(&self.dilations),
            padding: padding.iter().map(|&(before, after)| (before.into(), after.into())).collect(),
        }
    }
}

fn pool(
    graph: &mut Tracer,
    reduction: Reduction,
    x: ir::Value,
    kernel: &[usize],
    window: &Window,
) -> Result<ir::Value> {
    let window = window.over(graph, x);
    graph.add(Op::Pool { reduction, kernel: kernel.to_vec(), window }, &[x])
}

/// Convolutions and pools. Channels come last, so PyTorch's tensors need a
/// [`transpose`](Self::transpose), which costs nothing for a weight.
impl Builder {
    /// Convolves `x [N, spatial.., C]` with `w [O, kernel.., C / groups]`, to `[N, spatial.., O]`.
    /// The padding is zeros, and the types are as for [`matmul`](Self::matmul).
    pub fn conv(&mut self, x: Value, w: Value, window: &Window, groups: usize) -> Result<Value> {
        self.apply("conv", [x, w], |graph, [x, w]| {
            let window = window.over(graph, x);
            graph.add(Op::Conv { window, groups }, &[x, w])
        })
    }

    /// The greatest of each window of `x [N, spatial.., C]`. The padding takes no part.
    pub fn max_pool(&mut self, x: Value, kernel: &[usize], window: &Window) -> Result<Value> {
        self.apply("max_pool", [x], |graph, [x]| pool(graph, Reduction::Max, x, kernel, window))
    }

    /// The mean of each window of the floats `x [N, spatial.., C]`. The padding counts as zeros.
    pub fn average_pool(&mut self, x: Value, kernel: &[usize], window: &Window) -> Result<Value> {
        self.apply("average_pool", [x], |graph, [x]| {
            ensure!(graph.dtype(x).is_float(), Invalid, "it takes floats");
            let sums = pool(graph, Reduction::Sum, x, kernel, window)?;
            let taps = graph.extent(&kernel.iter().copied().product::<Dim>(), graph.dtype(x))?;
            graph.map(Function::Div, &[sums, taps])
        })
    }
}
