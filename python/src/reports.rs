//! graphc's errors and warnings, as Python's.

use std::cell::RefCell;
use std::ffi::CString;
use std::fmt;

use graphc::ErrorKind;
use pyo3::exceptions::PyUserWarning;
use pyo3::import_exception;
use pyo3::prelude::*;
use tracing::span::{Attributes, Id, Record};
use tracing::{Event, Level, Metadata, Subscriber};

import_exception!(graphc, CancelledError);
import_exception!(graphc, Error);
import_exception!(graphc, FileError);
import_exception!(graphc, InputError);
import_exception!(graphc, LimitError);
import_exception!(graphc, ModelError);
import_exception!(graphc, UnsupportedError);

pub fn exception(error: graphc::Error) -> PyErr {
    let message = error.to_string();
    match error.kind() {
        ErrorKind::Invalid => ModelError::new_err(message),
        ErrorKind::Unsupported => UnsupportedError::new_err(message),
        ErrorKind::Input => InputError::new_err(message),
        ErrorKind::Limit => LimitError::new_err(message),
        ErrorKind::Io => FileError::new_err(message),
        ErrorKind::Cancelled => CancelledError::new_err(message),
        _ => Error::new_err(message),
    }
}

thread_local! {
    /// They arise without the GIL, and so wait here.
    static WARNINGS: RefCell<Vec<String>> = const { RefCell::new(Vec::new()) };
}

pub fn raise_warnings(py: Python) -> PyResult<()> {
    /// Past the package's own method, to the line that called it.
    const STACK_LEVEL: i32 = 2;
    WARNINGS.take().into_iter().try_for_each(|message| {
        PyErr::warn(py, &py.get_type::<PyUserWarning>(), &CString::new(message)?, STACK_LEVEL)
    })
}

/// This module has a copy of `tracing` to itself, so nobody else has set a subscriber.
pub fn collect_warnings() {
    _ = tracing::subscriber::set_global_default(EventCollector);
}

struct EventCollector;

impl Subscriber for EventCollector {
    fn enabled(&self, metadata: &Metadata) -> bool {
        metadata.is_event() && *metadata.level() <= Level::WARN
    }

    fn event(&self, event: &Event) {
        event.record(&mut |_: &_, message: &dyn fmt::Debug| {
            WARNINGS.with_borrow_mut(|warnings| warnings.push(format!("{message:?}")));
        });
    }

    fn new_span(&self, _: &Attributes) -> Id {
        Id::from_u64(1)
    }

    fn record(&self, _: &Id, _: &Record) {}
    fn record_follows_from(&self, _: &Id, _: &Id) {}
    fn enter(&self, _: &Id) {}
    fn exit(&self, _: &Id) {}
}
