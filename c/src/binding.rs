//! `OrtIoBinding`: inputs and outputs that are named once, for many runs.

use std::ffi::c_char;
use std::sync::Mutex;

use crate::boundary::{New, Out, accept, release, slot};
use crate::lock;
use crate::memory::{Heap, MemoryInfo};
use crate::run::{Run, RunOptions};
use crate::session::Session;
use crate::status::{Result, invalid};
use crate::table::Api;
use crate::value::Value;

#[derive(Default)]
struct Bound {
    inputs: Vec<(String, Value)>,
    /// One without a value gets a new one in each run.
    outputs: Vec<(String, Option<Value>)>,
    /// Those of the last run, if no output has been bound since.
    results: Option<Vec<Value>>,
}

/// A run takes it as a constant, and yet leaves its results there.
type Binding = Mutex<Bound>;

/// A name keeps the place where it was first bound.
fn bind<T>(list: &mut Vec<(String, T)>, name: &str, value: T) -> Result {
    match list.iter_mut().find(|(own, _)| own == name) {
        Some((_, old)) => *old = value,
        None => list.push((name.to_owned(), value)),
    }
    Ok(())
}

fn bind_output(binding: &Binding, name: &str, value: Option<Value>) -> Result {
    let bound = &mut *lock(binding);
    bound.results = None;
    bind(&mut bound.outputs, name, value)
}

fn run(session: &Session, options: Option<&RunOptions>, binding: &Binding) -> Result {
    let bound = &mut *lock(binding);
    bound.results = None;
    let run = Run::new(session, options, bound.inputs.clone(), bound.outputs.clone())?;
    bound.results = Some(run.finish()?);
    Ok(())
}

fn values(binding: &Binding, heap: Heap, out: Out<*mut Box<Value>>, count: Out<usize>) -> Result {
    let bound = lock(binding);
    let given = || bound.outputs.iter().map(|(_, value)| value.clone()).collect();
    let Some(values) = bound.results.clone().or_else(given) else {
        return invalid("an output has no value until the binding is run");
    };
    count.set(values.len())?;
    out.set(heap.array(values.into_iter().map(Box::new).collect())?)
}

/// The names follow each other in one buffer, with nothing between them.
fn names(
    binding: &Binding,
    heap: Heap,
    buffer: Out<*mut c_char>,
    lengths: Out<*mut usize>,
    count: Out<usize>,
) -> Result {
    let bound = lock(binding);
    let names = || bound.outputs.iter().map(|(name, _)| name);
    buffer.set(heap.array(names().flat_map(|name| name.bytes()).collect())?.cast())?;
    lengths.set(heap.array(names().map(String::len).collect())?)?;
    count.set(bound.outputs.len())
}

pub fn fill(api: &mut Api) {
    api.CreateIoBinding = slot(|_: &Session, out: New<Binding>| out.give(Binding::default()));
    api.ReleaseIoBinding = release::<Binding>();
    api.BindInput = slot(|binding: &Binding, name: &str, value: &Value| {
        bind(&mut lock(binding).inputs, name, value.clone())
    });
    api.BindOutput =
        slot(|binding, name, value: &Value| bind_output(binding, name, Some(value.clone())));
    api.BindOutputToDevice = slot(|binding, name, _: &MemoryInfo| bind_output(binding, name, None));
    api.ClearBoundInputs = slot(|binding: &Binding| lock(binding).inputs.clear());
    api.ClearBoundOutputs = slot(|binding: &Binding| {
        let bound = &mut *lock(binding);
        (bound.outputs, bound.results) = Default::default();
    });
    api.SynchronizeBoundInputs = accept();
    api.SynchronizeBoundOutputs = accept();
    api.RunWithBinding = slot(run);
    api.GetBoundOutputValues = slot(values);
    api.GetBoundOutputNames = slot(names);
}
