//! What goes to standard error: errors, warnings, progress and, on request, how long each span took.

use std::collections::HashMap;
use std::fmt::{self, Display, Write as _};
use std::io::{self, IsTerminal, Write};
use std::sync::atomic::{AtomicU64, Ordering};
use std::sync::mpsc::{self, RecvTimeoutError};
use std::sync::{Mutex, MutexGuard, PoisonError};
use std::thread;
use std::time::{Duration, Instant};

use anstyle::{AnsiColor, Style};
use tracing::field::Field;
use tracing::span::{Attributes, Id, Record};
use tracing::{Event, Level, Metadata, Subscriber};

const ERASE_LINE: &str = "\r\x1b[K";

fn is_capable(stream: impl IsTerminal) -> bool {
    stream.is_terminal() && std::env::var_os("TERM").is_none_or(|name| name != "dumb")
}

/// `style` if `stream` is a terminal whose user wants colour, and otherwise no style.
pub(super) fn style_for(stream: impl IsTerminal, style: Style) -> Style {
    let is_unwanted = std::env::var_os("NO_COLOR").is_some_and(|value| !value.is_empty());
    if is_capable(stream) && !is_unwanted { style } else { Style::new() }
}

/// Text that may quote a model, without the characters that would command a terminal.
struct Inert<'a>(&'a str);

impl Display for Inert<'_> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.0.chars().try_for_each(|c| match c.is_control() && c != '\n' {
            true => c.escape_debug().fmt(f),
            false => f.write_char(c),
        })
    }
}

fn report(kind: &str, colour: AnsiColor, message: impl Display) {
    let style = style_for(io::stderr(), colour.on_default().bold());
    let erase = if is_capable(io::stderr()) { ERASE_LINE } else { "" };
    let message = Inert(&message.to_string()).to_string();
    // There is nowhere left to report that this failed.
    _ = writeln!(io::stderr(), "{erase}{style}{kind}:{style:#} {message}");
}

pub(super) fn error(message: impl Display) {
    report("error", AnsiColor::Red, message);
}

/// Does `work`. If that takes more than a second, a terminal shows `activity` and a clock meanwhile.
pub(super) fn busy<T>(activity: &str, work: impl FnOnce() -> T) -> T {
    if !is_capable(io::stderr()) {
        return work();
    }
    thread::scope(|scope| {
        let (_working, ended) = mpsc::channel::<()>();
        let show = move || {
            let mut seconds = 0;
            while ended.recv_timeout(Duration::from_secs(1)) == Err(RecvTimeoutError::Timeout) {
                seconds += 1;
                _ = write!(io::stderr(), "{ERASE_LINE}{activity}.. {seconds} s");
            }
            if seconds > 0 {
                _ = write!(io::stderr(), "{ERASE_LINE}");
            }
        };
        _ = thread::Builder::new().spawn_scoped(scope, show);
        work()
    })
}

/// Prints warnings from now on, and whatever else `GRAPHC_LOG` asks for.
pub(super) fn install() {
    let wanted = std::env::var("GRAPHC_LOG").ok().filter(|name| !name.is_empty());
    let level = wanted.as_deref().map_or(Ok(Level::WARN), str::parse);
    let logger = Logger {
        level: level.as_ref().map_or(Level::WARN, |&level| level.max(Level::WARN)),
        last_id: AtomicU64::new(0),
        spans: Mutex::default(),
    };
    _ = tracing::subscriber::set_global_default(logger);
    if level.is_err() {
        tracing::warn!("GRAPHC_LOG is none of warn, info, debug and trace");
    }
}

struct Logger {
    level: Level,
    last_id: AtomicU64,
    /// The title and start of each open span.
    spans: Mutex<HashMap<Id, (String, Instant)>>,
}

impl Logger {
    fn spans(&self) -> MutexGuard<'_, HashMap<Id, (String, Instant)>> {
        self.spans.lock().unwrap_or_else(PoisonError::into_inner)
    }
}

fn append_to(text: &mut String) -> impl FnMut(&Field, &dyn fmt::Debug) {
    move |field, value| match field.name() {
        "message" => _ = write!(text, "{value:?}"),
        name => _ = write!(text, " {name}={value:?}"),
    }
}

impl Subscriber for Logger {
    fn enabled(&self, metadata: &Metadata) -> bool {
        *metadata.level() <= self.level && metadata.target().starts_with("graphc")
    }

    fn new_span(&self, span: &Attributes) -> Id {
        let mut title = span.metadata().name().to_owned();
        span.record(&mut append_to(&mut title));
        let id = Id::from_u64(self.last_id.fetch_add(1, Ordering::Relaxed) + 1);
        self.spans().insert(id.clone(), (title, Instant::now()));
        id
    }

    fn try_close(&self, id: Id) -> bool {
        let mut spans = self.spans();
        let Some((title, start)) = spans.remove(&id) else { return false };
        let (ms, indent) = (start.elapsed().as_secs_f64() * 1e3, "  ".repeat(spans.len()));
        report("debug", AnsiColor::Blue, format_args!("{ms:10.3} ms  {indent}{title}"));
        true
    }

    fn event(&self, event: &Event) {
        let mut message = String::new();
        event.record(&mut append_to(&mut message));
        match *event.metadata().level() {
            Level::ERROR => error(message),
            Level::WARN => report("warning", AnsiColor::Yellow, message),
            level => report(&level.as_str().to_lowercase(), AnsiColor::Blue, message),
        }
    }

    fn record(&self, _: &Id, _: &Record) {}
    fn record_follows_from(&self, _: &Id, _: &Id) {}
    fn enter(&self, _: &Id) {}
    fn exit(&self, _: &Id) {}
}
