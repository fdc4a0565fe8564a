//! Runs, and `OrtRunOptions`, which stop them.

use std::collections::BTreeMap;
use std::ffi::{CStr, CString, c_char, c_void};
use std::ptr::{NonNull, with_exposed_provenance_mut};
use std::sync::atomic::{AtomicBool, AtomicI32, Ordering::Relaxed};
use std::sync::{Arc, Mutex};

use graphc::internal::RawInput;

use crate::boundary::{Array, New, Out, accept, guarded, release, slot};
use crate::lock;
use crate::session::Session;
use crate::status::{Code, Result, Status, fail, invalid};
use crate::table::Api;
use crate::value::Value;

/// Only `terminate` has an effect. The rest is kept for callers that read it back.
#[derive(Default)]
pub struct RunOptions {
    terminate: Arc<AtomicBool>,
    tag: Mutex<CString>,
    verbosity: AtomicI32,
    severity: AtomicI32,
}

/// One run, with all that it needs.
pub struct Run {
    session: graphc::Session,
    terminate: Option<Arc<AtomicBool>>,
    inputs: Vec<(String, Value)>,
    /// Each with the value that it is to be written to, if there is one.
    outputs: Vec<(String, Option<Value>)>,
}

impl Run {
    pub fn new(
        session: &Session,
        options: Option<&RunOptions>,
        inputs: Vec<(String, Value)>,
        outputs: Vec<(String, Option<Value>)>,
    ) -> Result<Self> {
        let known = || session.model.outputs().iter().map(|port| port.name.as_str());
        if outputs.is_empty() {
            return invalid("no output is asked for");
        }
        if let Some((name, _)) = outputs.iter().find(|(name, _)| !known().any(|own| own == name)) {
            let known = Vec::from_iter(known()).join(", ");
            return invalid(format!("there is no output {name:?}; there are: {known}"));
        }
        let terminate = options.map(|options| options.terminate.clone());
        Ok(Self { session: session.native.clone(), terminate, inputs, outputs })
    }

    /// Gives the value of each output. The given ones are written to only once the model has read
    /// all its inputs, which may so share their memory, and only if all are right.
    pub fn finish(self) -> Result<Vec<Value>> {
        let results = self.compute()?;
        let each = || self.outputs.iter().map(|(name, given)| (name, given, &results[name]));
        for (name, given, result) in each() {
            given.iter().try_for_each(|given| given.check_fit(name, result))?;
        }
        let place = |(_, given, result): (_, &Option<Value>, &Value)| {
            given.as_ref().inspect(|given| given.overwrite(result)).unwrap_or(result).clone()
        };
        Ok(each().map(place).collect())
    }

    fn compute(&self) -> Result<BTreeMap<String, Value>> {
        let raw =
            self.inputs.iter().map(|(_, value)| value.as_input()).collect::<Result<Vec<_>>>()?;
        let names = self.inputs.iter().map(|(name, _)| name.as_str());
        let inputs = Vec::from_iter(names.zip(raw.iter().map(RawInput::view)));
        let terminate = self.terminate.clone();
        let should_stop = move || terminate.as_ref().is_some_and(|flag| flag.load(Relaxed));
        let outputs = graphc::cancellable(should_stop, || self.session.run(&inputs))?;
        outputs.into_vec().into_iter().map(|(name, x)| Ok((name, Value::of(x)?))).collect()
    }
}

type Names = Array<*mut c_char>;
type Values = Array<*mut Value>;

/// The caller's array of outputs, whose nulls a run replaces with new values.
struct Places(Values, usize);

// SAFETY: the caller of an asynchronous run leaves the array alone until it is called back.
unsafe impl Send for Places {}

impl Places {
    fn fill(&self, results: Vec<Value>) -> Result {
        let Self(places, count) = self;
        let given = places.slice(*count)?.to_vec();
        let place = |(given, result): (*mut Value, Value)| match given.is_null() {
            true => Box::into_raw(Box::new(result)),
            false => given,
        };
        places.fill(*count, given.into_iter().zip(results).map(place))
    }
}

fn named<T>(names: Names, values: Vec<T>) -> Result<Vec<(String, T)>> {
    let names = names.each::<&str>(values.len())?;
    Ok(names.into_iter().map(str::to_owned).zip(values).collect())
}

fn prepare(
    (session, options): (&Session, Option<&RunOptions>),
    (input_names, inputs, input_count): (Names, Values, usize),
    (output_names, Places(outputs, count)): (Names, &Places),
) -> Result<Run> {
    let inputs = inputs.each::<&Value>(input_count)?.into_iter().cloned().collect();
    let given = outputs.each::<Option<&Value>>(*count)?.into_iter().map(Option::<&_>::cloned);
    Run::new(session, options, named(input_names, inputs)?, named(output_names, given.collect())?)
}

/// `RunAsyncCallbackFn`, which is given the status to release.
type Callback = unsafe extern "C" fn(*mut c_void, *mut *mut Value, usize, Option<Box<Status>>);

fn start(run: Run, places: Places, callback: NonNull<()>, data: *mut c_void) -> Result {
    // SAFETY: the caller gave a function of this type.
    let callback: Callback = unsafe { std::mem::transmute(callback) };
    let data = data.expose_provenance();
    let spawned = std::thread::Builder::new().spawn(move || {
        let places = places;
        let status = guarded(|| Ok(places.fill(run.finish()?)));
        let count = if status.is_none() { places.1 } else { 0 };
        // SAFETY: the caller gave this function for this data and these outputs.
        unsafe { callback(with_exposed_provenance_mut(data), places.0.address(), count, status) };
    });
    spawned.map(drop).or_else(|cause| fail(Code::Fail, format!("can't start a thread: {cause}")))
}

pub fn fill(api: &mut Api) {
    api.Run = slot(|session, options, names, inputs, count, wanted, output_count, outputs| {
        let places = Places(outputs, output_count);
        places
            .fill(prepare((session, options), (names, inputs, count), (wanted, &places))?.finish()?)
    });
    api.RunAsync = slot(
        |session, options, names, inputs, count, wanted, output_count, outputs, callback, data| {
            let places = Places(outputs, output_count);
            let run = prepare((session, options), (names, inputs, count), (wanted, &places))?;
            start(run, places, callback, data)
        },
    );

    api.CreateRunOptions = slot(|out: New<RunOptions>| {
        out.give(RunOptions { severity: (-1).into(), ..Default::default() })
    });
    api.ReleaseRunOptions = release::<RunOptions>();
    macro_rules! store {
        ($field:ident, $($argument:ident)?, $value:expr) => {
            slot(|options: &RunOptions $(, $argument)?| -> Result {
                options.$field.store($value, Relaxed);
                Ok(())
            })
        };
    }
    api.RunOptionsSetTerminate = store!(terminate, , true);
    api.RunOptionsUnsetTerminate = store!(terminate, , false);
    api.RunOptionsSetRunLogSeverityLevel = store!(severity, level, level);
    api.RunOptionsSetRunLogVerbosityLevel = store!(verbosity, level, level);
    api.RunOptionsGetRunLogSeverityLevel =
        slot(|options: &RunOptions, out: Out<i32>| out.set(options.severity.load(Relaxed)));
    api.RunOptionsGetRunLogVerbosityLevel =
        slot(|options: &RunOptions, out: Out<i32>| out.set(options.verbosity.load(Relaxed)));
    api.RunOptionsSetRunTag = slot(|options: &RunOptions, tag: &CStr| -> Result {
        *lock(&options.tag) = tag.to_owned();
        Ok(())
    });
    api.RunOptionsGetRunTag =
        slot(|options: &RunOptions, out: Out<*const c_char>| out.set(lock(&options.tag).as_ptr()));
    api.AddRunConfigEntry = accept();
}
