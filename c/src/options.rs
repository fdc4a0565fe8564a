//! `OrtSessionOptions`. A setting that can't change a result is accepted.

use std::collections::BTreeMap;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::sync::{Mutex, MutexGuard};

use graphc::Options;
use graphc::internal::configure;

use crate::boundary::{Array, New, Out, accept, release, slot};
use crate::environment::Environment;
use crate::lock;
use crate::status::{Code, Result, fail, invalid};
use crate::table::Api;

#[derive(Clone, Default)]
pub struct Settings {
    threads: usize,
    has_global_threads: bool,
    pub entries: BTreeMap<String, String>,
    /// The sizes that ports show for named dimensions.
    pub sizes: BTreeMap<String, i64>,
}

impl Settings {
    pub fn options(&self, environment: &Environment) -> Result<Options> {
        let threads =
            if self.has_global_threads { environment.threading.threads } else { self.threads };
        let add = |options, (key, value): (&String, &String)| configure(options, key, value);
        Ok(self.entries.iter().try_fold(Options::new().threads(threads), add)?)
    }
}

#[derive(Default)]
pub struct SessionOptions {
    settings: Mutex<Settings>,
    /// Another thread sets it while a session is opened.
    is_cancelled: AtomicBool,
}

impl SessionOptions {
    pub fn settings(&self) -> MutexGuard<'_, Settings> {
        lock(&self.settings)
    }

    pub fn check_cancelled(&self) -> Result {
        match self.is_cancelled.load(Relaxed) {
            true => fail(Code::ModelLoadCanceled, "loading the model was cancelled"),
            false => Ok(()),
        }
    }

    fn add_entry(&self, key: &str, value: &str) -> Result {
        _ = configure(Options::new(), key, value)?;
        self.settings().entries.insert(key.to_owned(), value.to_owned());
        Ok(())
    }

    /// Without a buffer, it only says how large one must be.
    fn get_entry(&self, key: &str, buffer: Array<u8>, size: &mut usize) -> Result {
        let Some(value) = self.settings().entries.get(key).cloned() else {
            return invalid(format!("there is no config entry {key:?}"));
        };
        let room = std::mem::replace(size, value.len() + 1);
        match buffer.address().is_null() {
            true => Ok(()),
            false if room < *size => invalid(format!("the entry {key:?} takes {size} bytes")),
            false => buffer.fill(room, value.bytes().chain([0])),
        }
    }
}

pub fn fill(api: &mut Api) {
    api.CreateSessionOptions = slot(|out: New<SessionOptions>| out.give(SessionOptions::default()));
    api.CloneSessionOptions = slot(|options: &SessionOptions, out: New<SessionOptions>| {
        let settings = options.settings().clone().into();
        out.give(SessionOptions { settings, ..SessionOptions::default() })
    });
    api.ReleaseSessionOptions = release::<SessionOptions>();

    api.SetIntraOpNumThreads = slot(|options: &SessionOptions, threads: i32| -> Result {
        options.settings().threads = threads.try_into().unwrap_or(0);
        Ok(())
    });
    api.DisablePerSessionThreads = slot(|options: &SessionOptions| -> Result {
        options.settings().has_global_threads = true;
        Ok(())
    });
    api.AddFreeDimensionOverrideByName =
        slot(|options: &SessionOptions, name: &str, size| -> Result {
            options.settings().sizes.insert(name.to_owned(), size);
            Ok(())
        });
    api.SessionOptionsSetLoadCancellationFlag =
        slot(|options: &SessionOptions, cancels| -> Result {
            options.is_cancelled.store(cancels, Relaxed);
            Ok(())
        });
    api.AddSessionConfigEntry = slot(SessionOptions::add_entry);
    api.GetSessionConfigEntry = slot(SessionOptions::get_entry);
    api.HasSessionConfigEntry = slot(|options: &SessionOptions, key: &str, out: Out<i32>| {
        out.set(options.settings().entries.contains_key(key).into())
    });

    api.AddFreeDimensionOverride = accept();
    api.DisableCpuMemArena = accept();
    api.DisableMemPattern = accept();
    api.DisableProfiling = accept();
    api.EnableCpuMemArena = accept();
    api.EnableMemPattern = accept();
    api.SessionOptionsSetEpSelectionPolicy = accept();
    api.SetDeterministicCompute = accept();
    api.SetInterOpNumThreads = accept();
    api.SetSessionExecutionMode = accept();
    api.SetSessionGraphOptimizationLevel = accept();
    api.SetSessionLogId = accept();
    api.SetSessionLogSeverityLevel = accept();
    api.SetSessionLogVerbosityLevel = accept();
    api.SetUserLoggingFunction = accept();
}
