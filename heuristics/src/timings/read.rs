//! Reading timings, even after a trip through a spreadsheet.

use std::cmp::Reverse;
use std::collections::BTreeMap;
use std::path::Path;

use csv::StringRecord;
use graphc_ir::{Result, bail, ensure, error, text};
use itertools::Itertools;
use strum::VariantArray;

use super::{COLUMNS, Machine, Sample, Timings, VERSION};
use crate::question::check_name;
use crate::{Question, Topic};

type Features = BTreeMap<String, i64>;

/// A file's rows. Its columns may come in any order, and among the user's own.
pub(super) struct Table {
    pub delimiter: u8,
    /// In lower case.
    pub header: StringRecord,
    pub machine: Option<Machine>,
    times: BTreeMap<(Topic, Features), BTreeMap<String, f64>>,
}

/// The rows that are not blank, each with the number of its line.
fn rows(text: &str, delimiter: u8) -> impl Iterator<Item = (u64, StringRecord)> {
    let mut builder = csv::ReaderBuilder::new();
    builder.delimiter(delimiter).has_headers(false).flexible(true).trim(csv::Trim::All);
    // With rows of any length, text that is in memory can't fail to be read.
    let records = builder.from_reader(text.as_bytes()).into_records().flatten();
    let filled = records.filter(|record| !record.as_slice().is_empty());
    filled.map(|record| (record.position().map_or(0, csv::Position::line), record))
}

fn as_header(row: &StringRecord) -> StringRecord {
    row.iter().map(|cell| cell.trim_start_matches('\u{feff}').to_lowercase()).collect()
}

impl Table {
    pub fn parse(text: &str) -> Result<Self> {
        const MOST_TITLE_ROWS: usize = 20;
        // The reader's line numbers are right only if no line is empty, and each ends in `\n`.
        let text = &text.replace("\r\n", "\n").replace(['\r', '\n'], " \n");
        let tops = b",;\t|".iter().flat_map(|&delimiter| {
            let top = rows(text, delimiter).take(MOST_TITLE_ROWS);
            top.map(move |(line, row)| (delimiter, line, as_header(&row)))
        });
        let named = |row: &StringRecord| row.iter().filter(|cell| COLUMNS.contains(cell)).count();
        let best = tops.filter(|top| named(&top.2) > 0).min_by_key(|top| Reverse(named(&top.2)));
        let Some((delimiter, first, header)) = best else {
            bail!(Input, "no row names the columns of timings: {}", COLUMNS.join(", "))
        };
        let mut table = Self { delimiter, header, machine: None, times: BTreeMap::new() };
        let mut below = rows(text, delimiter).filter(|&(line, _)| line > first).peekable();
        for name in COLUMNS {
            let count = table.header.iter().filter(|&cell| cell == name).count();
            if let (0, Some((_, row))) = (count, below.peek()) {
                // A newer version may have other columns, and that is the better explanation.
                check_version(table.cell(row, "version"))?;
            }
            ensure!(count > 0, Input, "line {first}: there is no column named {name}");
            ensure!(count == 1, Input, "line {first}: {count} columns are named {name}");
        }
        for (line, row) in below {
            // Files that were joined have a header each.
            if !row[0].starts_with('#') && as_header(&row) != table.header {
                table.add(&row).map_err(|error| error.within(format!("line {line}")))?;
            }
        }
        Ok(table)
    }

    fn cell<'a>(&self, row: &'a StringRecord, name: &str) -> &'a str {
        self.header.iter().zip(row).find(|&(own, _)| own == name).map_or("", |(_, cell)| cell)
    }

    fn add(&mut self, row: &StringRecord) -> Result<()> {
        let cells = COLUMNS.map(|name| self.cell(row, name));
        let [version, cpu, isa, topic, shape, choice, time] = cells;
        check_version(version)?;
        for (name, cell) in COLUMNS.iter().zip(cells) {
            ensure!(!cell.is_empty(), Input, "the {name} cell is empty");
            // Reports print cells, and an escape code would command the terminal.
            let is_text = !cell.contains(|c: char| c.is_control() && !c.is_whitespace());
            ensure!(is_text, Input, "it has a control character");
        }
        let width = self.header.len();
        let fits = row.iter().skip(width).all(str::is_empty);
        ensure!(fits, Input, "it has {} cells, and the header {width}", row.len());

        let machine = Machine { cpu: cpu.split_whitespace().join(" "), isa: isa.to_lowercase() };
        let first = self.machine.get_or_insert_with(|| machine.clone());
        ensure!(
            first.isa == machine.isa && first.cpu.eq_ignore_ascii_case(&machine.cpu),
            Input,
            "it was timed on {machine}, and earlier rows on {first}; keep a file for each"
        );
        let Ok(topic) = topic.to_lowercase().parse() else {
            let topics = Topic::VARIANTS.iter().join(", ");
            bail!(Input, "{topic:?} is none of the questions: {topics}")
        };
        let choice = choice.to_ascii_lowercase();
        check_name("choice", &choice)?;
        let (time, times) = (nanoseconds(time)?, self.times.entry((topic, features(shape)?)));
        // Noise only ever adds, so the least of several timings is the truest.
        let least = times.or_default().entry(choice).or_insert(time);
        *least = least.min(time);
        Ok(())
    }
}

/// Passes an empty cell, which is reported as such.
fn check_version(cell: &str) -> Result<()> {
    match cell.replace(',', ".").parse() {
        Ok(version) => crate::check_version("these timings have", version, VERSION),
        Err(_) if cell.is_empty() => Ok(()),
        Err(_) => bail!(Input, "{cell:?} is not a version"),
    }
}

/// A time, with a decimal point or comma, and perhaps with its thousands set apart.
fn nanoseconds(cell: &str) -> Result<f64> {
    let bare = cell.replace(|c: char| c.is_whitespace() || matches!(c, '\'' | '’'), "");
    let groups = bare.split([',', '.']).collect_vec();
    let is_triple = |group: &str| group.len() == 3 && group.bytes().all(|x| x.is_ascii_digit());
    let has_both_marks = bare.contains(',') && bare.contains('.');
    let digits = match groups[..] {
        [whole, rest] if is_triple(rest) && matches!(whole.parse(), Ok(1..1000)) => {
            bail!(Input, "the time {cell:?} could have thousands or decimals; give it one decimal")
        }
        [_, _, .., last] if !has_both_marks && is_triple(last) => groups.concat(),
        [whole, fraction] => format!("{whole}.{fraction}"),
        [ref whole @ .., last, fraction] if has_both_marks && is_triple(last) => {
            format!("{}{last}.{fraction}", whole.concat())
        }
        _ => bare.clone(),
    };
    let time = digits.parse().ok().filter(|time| (1e-3..1e15).contains(time));
    time.ok_or_else(|| error!(Input, "{cell:?} is not a positive number of nanoseconds"))
}

fn features(cell: &str) -> Result<Features> {
    let mut features = Features::new();
    for pair in cell.split_whitespace() {
        let parsed =
            pair.split_once('=').and_then(|(name, value)| Some((name, value.parse().ok()?)));
        let Some((name, value)) = parsed else { bail!(Input, "{pair:?} is not NAME=INTEGER") };
        let is_new = features.insert(name.to_lowercase(), value).is_none();
        ensure!(is_new, Input, "the feature {name} is given twice");
    }
    Ok(features)
}

impl Timings {
    /// Reads a CSV file. An error names the line at fault.
    pub fn load(path: &Path) -> Result<Self> {
        Self::parse(&text::read(path)?.0).map_err(|error| error.within(path.display()))
    }

    /// Reads the text of such a file. A shape with one choice says nothing, and is left out.
    pub fn parse(text: &str) -> Result<Self> {
        let Table { machine, times, .. } = Table::parse(text)?;
        let compared = times.into_iter().filter(|(_, times)| times.len() > 1);
        let samples = compared.filter_map(|((topic, features), times)| {
            Sample::new(Question::new(topic, features, times.keys()), times.into_values().collect())
        });
        match (machine, samples.collect_vec()) {
            (Some(machine), samples) if !samples.is_empty() => Ok(Self { machine, samples }),
            _ => bail!(Input, "no shape has timings of two choices"),
        }
    }
}
