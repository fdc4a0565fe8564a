//! Aligned tables.

use std::io::{self, Write};

use anstream::{AutoStream, ColorChoice};
use anstyle::Style;
use itertools::Itertools;

/// Prints `rows` under `titles`. A column whose title starts with `>` is aligned right. If all
/// titles are blank, there is no heading.
pub(super) fn print<const N: usize>(
    out: &mut dyn Write,
    titles: [&str; N],
    rows: impl IntoIterator<Item = [String; N]>,
) -> io::Result<()> {
    let heading = titles.map(|title| title.trim_start_matches('>').to_owned());
    let rows = rows.into_iter().collect_vec();
    let width = |column: usize| {
        rows.iter().chain([&heading]).map(|row| row[column].chars().count()).fold(0, usize::max)
    };
    let widths: [usize; N] = std::array::from_fn(width);
    let line = |row: &[String; N]| {
        let cell = |column: usize| {
            let padding = " ".repeat(widths[column] - row[column].chars().count());
            if titles[column].starts_with('>') {
                padding + &row[column]
            } else {
                row[column].clone() + &padding
            }
        };
        (0..N).filter(|&column| widths[column] > 0).map(cell).join("  ").trim_end().to_owned()
    };
    if heading.iter().any(|title| !title.is_empty()) {
        let is_plain = AutoStream::choice(&io::stdout()) == ColorChoice::Never;
        let bold = if is_plain { Style::new() } else { Style::new().bold() };
        writeln!(out, "{bold}{}{bold:#}", line(&heading))?;
    }
    rows.iter().try_for_each(|row| writeln!(out, "{}", line(row)))
}
