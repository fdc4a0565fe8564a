//! `graphc._native`: sessions for Python. The classes that users see are in `graphc/`.

mod arrays;
mod cancel;
mod dlpack;
mod fork;
mod openmp;
mod reports;
mod session;
mod state;
mod torch;

#[pyo3::pymodule]
mod _native {
    use pyo3::prelude::*;

    #[pymodule_export]
    use crate::session::{Model, Session};
    #[pymodule_export]
    use crate::state::State;
    #[pymodule_export]
    use crate::torch::{Host, Loaded, Runner, Weight};

    #[pymodule_init]
    fn init(module: &Bound<PyModule>) -> PyResult<()> {
        crate::reports::collect_warnings();
        crate::cancel::count_interrupts();
        #[cfg(unix)]
        crate::fork::guard_forks()?;
        module.add("DATA_FOLDER_KEY", graphc::internal::DATA_FOLDER_KEY)?;
        module.add("ONNX_RUNTIME_VERSION", graphc::internal::ONNX_RUNTIME_VERSION)?;
        module.add("VERSION", env!("CARGO_PKG_VERSION"))
    }
}
