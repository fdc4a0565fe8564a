//! `OrtEnv`, which has the log and a default number of threads, and what the library says of itself.

use std::ffi::{CStr, c_char, c_void};
use std::io::{self, Write};
use std::ptr::with_exposed_provenance_mut;
use std::sync::atomic::{AtomicI32, Ordering::Relaxed};
use std::sync::{Arc, Mutex, Weak};

use crate::boundary::{New, Out, accept, c_string, release, slot};
use crate::lock;
use crate::status::Result;
use crate::table::Api;

/// Of `OrtLoggingLevel`. It is all that graphc logs.
const WARNING: i32 = 2;

type Text = *const c_char;

/// `OrtLoggingFunction`: its own parameter, the level, a category, the log's name, a place and the
/// message.
type Logger = unsafe extern "system" fn(*mut c_void, i32, Text, Text, Text, Text);

struct Log {
    level: AtomicI32,
    /// The addresses of a [`Logger`] and of its parameter. Without them, the log is standard error.
    custom: Option<[usize; 2]>,
}

/// That of the latest environment.
static LOG: Mutex<Weak<Log>> = Mutex::new(Weak::new());

/// Is given each warning whole.
struct Warnings;

impl Write for Warnings {
    fn write(&mut self, line: &[u8]) -> io::Result<usize> {
        let log = lock(&LOG).upgrade();
        let text = String::from_utf8_lossy(line);
        match log.filter(|log| log.level.load(Relaxed) <= WARNING).map(|log| log.custom) {
            None => {}
            Some(None) => write!(io::stderr(), "graphc: warning: {}", text.trim_start())?,
            // SAFETY: the caller gave this function and its parameter, and the environment lives.
            Some(Some([logger, parameter])) => unsafe {
                let logger: Logger = std::mem::transmute(with_exposed_provenance_mut::<()>(logger));
                let (name, message) = (c"graphc".as_ptr(), c_string(text.trim()));
                let parameter = with_exposed_provenance_mut(parameter);
                logger(parameter, WARNING, name, name, c"".as_ptr(), message.as_ptr());
            },
        }
        Ok(line.len())
    }

    fn flush(&mut self) -> io::Result<()> {
        Ok(())
    }
}

/// `OrtThreadingOptions`.
#[derive(Clone, Copy, Default)]
pub struct Threading {
    pub threads: usize,
}

pub struct Environment {
    log: Arc<Log>,
    /// For the sessions that ask for no threads of their own.
    pub threading: Threading,
}

type Address = *mut c_void;

fn create(level: i32, custom: [Address; 2], threading: Threading, out: New<Environment>) -> Result {
    // This library has a copy of `tracing` to itself, so only an earlier call has set a subscriber.
    let lines = tracing_subscriber::fmt().without_time().with_level(false).with_target(false);
    _ = lines.with_max_level(tracing::Level::WARN).with_writer(|| Warnings).try_init();
    let custom = (!custom[0].is_null()).then(|| custom.map(Address::expose_provenance));
    let log = Arc::new(Log { level: level.into(), custom });
    *lock(&LOG) = Arc::downgrade(&log);
    out.give(Environment { log, threading })
}

const STANDARD_ERROR: [Address; 2] = [std::ptr::null_mut(); 2];

pub fn fill(api: &mut Api) {
    api.CreateEnv = slot(|level: i32, _: Address, out| {
        create(level, STANDARD_ERROR, Threading::default(), out)
    });
    api.CreateEnvWithCustomLogger = slot(|logger, parameter, level: i32, _: Address, out| {
        create(level, [logger, parameter], Threading::default(), out)
    });
    api.CreateEnvWithGlobalThreadPools =
        slot(|level: i32, _: Address, threading: &Threading, out| {
            create(level, STANDARD_ERROR, *threading, out)
        });
    api.CreateEnvWithCustomLoggerAndGlobalThreadPools =
        slot(|logger, parameter, level: i32, _: Address, threading: &Threading, out| {
            create(level, [logger, parameter], *threading, out)
        });
    api.UpdateEnvWithCustomLogLevel = slot(|environment: &Environment, level: i32| -> Result {
        environment.log.level.store(level, Relaxed);
        Ok(())
    });
    api.ReleaseEnv = release::<Environment>();

    api.CreateThreadingOptions = slot(|out: New<Threading>| out.give(Threading::default()));
    api.SetGlobalIntraOpNumThreads = slot(|threading: &mut Threading, threads: i32| -> Result {
        threading.threads = threads.try_into().unwrap_or(0);
        Ok(())
    });
    api.ReleaseThreadingOptions = release::<Threading>();

    const BUILD: &str = concat!("graphc ", env!("CARGO_PKG_VERSION"), "\0");
    api.GetBuildInfoString = slot(|| BUILD.as_ptr());
    api.GetAvailableProviders = slot(|names: Out<*const Text>, count: Out<i32>| {
        const CPU: &CStr = c"CPUExecutionProvider";
        const NAMES: &[Text] = &[CPU.as_ptr()];
        names.set(NAMES.as_ptr()).and(count.set(1))
    });
    api.ReleaseAvailableProviders = accept();

    api.DisableTelemetryEvents = accept();
    api.EnableTelemetryEvents = accept();
    api.SetGlobalInterOpNumThreads = accept();
    api.SetGlobalIntraOpThreadAffinity = accept();
    api.SetGlobalSpinControl = accept();
    api.SetLanguageProjection = accept();
}
