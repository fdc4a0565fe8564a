//! What goes to standard error: errors, warnings, progress and, on request, how long each span took.

use std::fmt;
use std::io::{self, Write};
use std::sync::LazyLock;
use std::time::Duration;

use anstyle::AnsiColor;
use indicatif::{MultiProgress, ProgressBar, ProgressStyle};
use tracing::{Event, Level, Subscriber};
use tracing_subscriber::filter::Targets;
use tracing_subscriber::fmt::format::{DefaultFields, FmtSpan, Writer};
use tracing_subscriber::fmt::{FmtContext, FormatEvent, FormatFields, FormattedFields};
use tracing_subscriber::prelude::*;
use tracing_subscriber::registry::LookupSpan;

static BARS: LazyLock<MultiProgress> = LazyLock::new(MultiProgress::new);

/// Shows `bar` on a terminal, below the log's lines.
pub(super) fn progress(bar: ProgressBar, template: &str) -> ProgressBar {
    BARS.add(bar.with_style(ProgressStyle::with_template(template).expect("the template is valid")))
}

/// Does `work`, while a terminal shows `activity` and a clock.
pub(super) fn busy<T>(activity: &'static str, work: impl FnOnce() -> T) -> T {
    if BARS.is_hidden() {
        return work();
    }
    let spinner = progress(ProgressBar::new_spinner().with_message(activity), "{msg}.. {elapsed}");
    spinner.enable_steady_tick(Duration::from_secs(1));
    work()
}

/// Prints errors and warnings from now on, and whatever else `GRAPHC_LOG` asks for.
pub(super) fn install() {
    let wanted = std::env::var("GRAPHC_LOG").ok().filter(|name| !name.is_empty());
    let level = wanted.as_deref().map_or(Ok(Level::WARN), str::parse);
    let most = level.as_ref().map_or(Level::WARN, |&level| level.max(Level::WARN));
    let lines = tracing_subscriber::fmt::layer().with_span_events(FmtSpan::CLOSE);
    tracing_subscriber::registry()
        .with(lines.event_format(Line).with_writer(|| AboveBars).log_internal_errors(false))
        .with(Targets::new().with_target("graphc", most))
        .init();
    if level.is_err() {
        tracing::warn!("GRAPHC_LOG is none of warn, info, debug and trace");
    }
}

/// The form `warning: message`. Below warnings, the spans come before the message.
struct Line;

impl<S: Subscriber + for<'a> LookupSpan<'a>> FormatEvent<S, DefaultFields> for Line {
    fn format_event(
        &self,
        context: &FmtContext<'_, S, DefaultFields>,
        mut line: Writer<'_>,
        event: &Event<'_>,
    ) -> fmt::Result {
        let (kind, colour, spans) = match *event.metadata().level() {
            Level::ERROR => ("error", AnsiColor::Red, None),
            Level::WARN => ("warning", AnsiColor::Yellow, None),
            _ => ("debug", AnsiColor::Blue, context.event_scope()),
        };
        let mut message = String::new();
        for span in spans.into_iter().flat_map(|spans| spans.from_root()) {
            let extensions = span.extensions();
            message += match extensions.get::<FormattedFields<DefaultFields>>() {
                Some(fields) if !fields.is_empty() => fields,
                _ => span.name(),
            };
            message += ": ";
        }
        context.format_fields(Writer::new(&mut message), event)?;
        let style = colour.on_default().bold();
        write!(line, "{style}{kind}:{style:#} ")?;
        // A message may quote a model, whose control characters would command a terminal.
        message.chars().try_for_each(|c| match c.is_control() && c != '\n' {
            true => write!(line, "{}", c.escape_debug()),
            false => line.write_char(c),
        })?;
        writeln!(line)
    }
}

struct AboveBars;

impl Write for AboveBars {
    fn write(&mut self, line: &[u8]) -> io::Result<usize> {
        BARS.suspend(|| anstream::stderr().write_all(line)).map(|()| line.len())
    }

    fn flush(&mut self) -> io::Result<()> {
        Ok(())
    }
}
