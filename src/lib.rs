//! graphc compiles a tensor graph, at run time, into native code for this CPU and for the shapes
//! that it is given.
//!
//! [Load](Model::load) or [build](Builder) a [`Model`], open a [`Session`] on it, and run it:
//!
//! ```
//! use graphc::{Builder, DType, Options, Session, TensorView};
//!
//! let mut graph = Builder::new();
//! let x = graph.input("x", DType::F32, &["batch".into(), 2.into()])?;
//! let w = graph.constant(TensorView::new(&[2, 2], &[1.0_f32, -1.0, 2.0, -2.0])?)?;
//! let product = graph.matmul(x, w)?;
//! let y = graph.relu(product)?;
//! let model = graph.finish(&[("y", y)])?;
//!
//! let session = Session::new(&model, &Options::new())?;
//! let outputs = session.run(&[("x", TensorView::new(&[1, 2], &[3.0_f32, 4.0])?)])?;
//! assert_eq!(outputs["y"].as_slice::<f32>()?, [11.0, 0.0]);
//! # Ok::<(), graphc::Error>(())
//! ```
//!
//! What this documentation shows keeps working in every later release. What it hides, and the
//! other `graphc-*` crates, serve graphc's own command and tests, and may change at any time.

mod builder;
mod checkpoint;
mod config;
mod explain;
mod extent;
mod frozen;
#[doc(hidden)]
pub mod internal;
mod model;
mod options;
mod session;
mod tensor;
mod trial;
mod weights;

pub use builder::{Builder, Quantized, Value, Window};
pub use extent::Extent;
pub use graphc_heuristics::{Answer, Heuristic, Question, Topic};
pub use graphc_ir::{DType, Element, Error, ErrorKind, Limits, Result, cancellable};
pub use graphc_passes::{KvCache, Precision, Quantization};
pub use graphc_plan::machine::Isa;
pub use half::{bf16, f16};
pub use model::{Model, Port};
pub use options::Options;
pub use session::{Outputs, Session, State};
pub use tensor::{Tensor, TensorView, TensorViewMut};
pub use weights::{Weight, Weights};

#[cfg(doctest)]
#[doc = include_str!("../README.md")]
struct Readme;

#[cfg(doctest)]
#[doc = include_str!("../docs/builder.md")]
struct BuildingModels;

#[cfg(doctest)]
#[doc = include_str!("../docs/control-flow.md")]
struct ControlFlow;

#[cfg(doctest)]
#[doc = include_str!("../docs/demand.md")]
struct Demand;

#[cfg(doctest)]
#[doc = include_str!("../docs/language-models.md")]
struct LanguageModels;
