//! Reading timings, even after a trip through a spreadsheet.

use std::collections::BTreeMap;
use std::path::Path;

use csv::StringRecord;
use graphc_ir::{Result, bail, ensure, error};
use itertools::Itertools;
use strum::VariantArray;

use super::{COLUMNS, Machine, Sample, Timings, VERSION};
use crate::question::check_choice;
use crate::{Question, Topic, text_file};

/// How a file arranges its cells.
pub(super) struct Layout {
    pub delimiter: u8,
    /// Where each of [`COLUMNS`] is, and how many there are with the user's own.
    pub positions: [usize; COLUMNS.len()],
    pub width: usize,
}

type Features = BTreeMap<String, i64>;

/// The rows that are not blank, each with the number of its line.
fn rows(text: &str, delimiter: u8) -> impl Iterator<Item = (usize, StringRecord)> {
    let mut builder = csv::ReaderBuilder::new();
    builder.delimiter(delimiter).has_headers(false).flexible(true).trim(csv::Trim::All);
    // With rows of any length, text that is in memory can't fail to be read.
    let records = builder.from_reader(text.as_bytes()).into_records().flatten();
    let (mut line, mut counted) = (1, 0);
    let numbered = records.map(move |record| {
        // The reader's own count goes wrong after blank lines and carriage returns.
        let start = record.position().map_or(counted, |position| position.byte() as usize);
        let start = text.len() - text[start..].trim_start_matches(['\r', '\n']).len();
        let passed = &text[counted..start];
        line += passed.matches(['\r', '\n']).count() - passed.matches("\r\n").count();
        counted = start;
        (line, record)
    });
    numbered.filter(|(_, record)| record.iter().any(|cell| !cell.is_empty()))
}

/// Where each column is, as far as `record` names them.
fn locate(record: &StringRecord) -> [Option<usize>; COLUMNS.len()] {
    let is = |cell: &str, name| cell.trim_start_matches('\u{feff}').eq_ignore_ascii_case(name);
    COLUMNS.map(|name| record.iter().position(|cell| is(cell, name)))
}

/// Finds the header, below any title. Returns its line too.
fn find_layout(text: &str) -> Result<(Layout, usize)> {
    const MOST_TITLE_ROWS: usize = 20;
    let tops = b",;\t|".iter().flat_map(|&delimiter| {
        rows(text, delimiter).take(MOST_TITLE_ROWS).map(move |row| (delimiter, row))
    });
    let named = |record: &StringRecord| locate(record).iter().flatten().count();
    let header = tops.min_by_key(|(_, (_, record))| std::cmp::Reverse(named(record)));
    let Some((delimiter, (line, record))) = header.filter(|(_, (_, record))| named(record) > 0)
    else {
        bail!(Input, "no row names the columns of timings: {}", COLUMNS.join(", "))
    };
    let found = locate(&record);
    if let Some((missing, _)) = COLUMNS.iter().zip(found).find(|(_, at)| at.is_none()) {
        // A newer version may have other columns, and that is the better explanation.
        let below = rows(text, delimiter).find(|&(own, _)| own > line);
        if let Some(version) = below.as_ref().and_then(|(_, row)| row.get(found[0]?)) {
            check_version(version)?;
        }
        bail!(Input, "line {line}: there is no column named {missing}");
    }
    for name in COLUMNS {
        let count = record.iter().filter(|cell| cell.eq_ignore_ascii_case(name)).count();
        ensure!(count <= 1, Input, "line {line}: {count} columns are named {name}");
    }
    let positions = found.map(Option::unwrap_or_default);
    Ok((Layout { delimiter, positions, width: record.len() }, line))
}

fn check_version(cell: &str) -> Result<()> {
    let version: f64 = cell.replace(',', ".").parse().unwrap_or(0.0);
    ensure!(version >= 1.0 && version.fract() == 0.0, Input, "{cell:?} is not a version");
    ensure!(
        version <= f64::from(VERSION),
        Input,
        "these timings have version {version}, and this graphc reads up to {VERSION}; upgrade it"
    );
    Ok(())
}

/// A time, with a decimal point or comma, and perhaps with its thousands set apart.
fn nanoseconds(cell: &str) -> Result<f64> {
    let bare = cell.replace(|c: char| c.is_whitespace() || matches!(c, '\'' | '’'), "");
    let marks = bare.matches([',', '.']).collect_vec();
    let (whole, fraction) = match bare.rsplit_once([',', '.']) {
        Some(parts) if marks.len() == 1 || !marks.iter().all_equal() => parts,
        _ => (&bare[..], ""),
    };
    let could_be_thousands = marks.len() == 1
        && (1..=3).contains(&whole.len())
        && !whole.starts_with('0')
        && fraction.len() == 3
        && fraction.bytes().all(|byte| byte.is_ascii_digit());
    ensure!(
        !could_be_thousands,
        Input,
        "the time {cell:?} could have thousands or decimals; save the column with one decimal"
    );
    let groups = whole.split([',', '.']).collect_vec();
    let is_grouped_well = groups.len() == 1 || groups[groups.len() - 1].len() == 3;
    let digits = groups.concat() + if fraction.is_empty() { "" } else { "." } + fraction;
    let time = digits.parse().ok().filter(|time| is_grouped_well && (1e-3..1e15).contains(time));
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

/// The rows so far.
#[derive(Default)]
pub(super) struct Table {
    pub machine: Option<Machine>,
    times: BTreeMap<(Topic, Features), BTreeMap<String, f64>>,
}

impl Table {
    pub fn parse(text: &str) -> Result<(Self, Layout)> {
        let (layout, header) = find_layout(text)?;
        let mut table = Self::default();
        for (line, record) in rows(text, layout.delimiter).filter(|&(line, _)| line > header) {
            // Files that were joined have a header each.
            if locate(&record) != layout.positions.map(Some) && !record[0].starts_with('#') {
                table
                    .add(&record, &layout)
                    .map_err(|error| error.within(format!("line {line}")))?;
            }
        }
        Ok((table, layout))
    }

    fn add(&mut self, record: &StringRecord, layout: &Layout) -> Result<()> {
        let cells = layout.positions.map(|position| record.get(position).unwrap_or_default());
        let [version, cpu, isa, topic, shape, choice, time] = cells;
        if !version.is_empty() {
            check_version(version)?;
        }
        if let Some((name, _)) = COLUMNS.iter().zip(cells).find(|(_, cell)| cell.is_empty()) {
            bail!(Input, "the {name} cell is empty");
        }
        let has_extra = record.iter().skip(layout.width).any(|cell| !cell.is_empty());
        ensure!(
            !has_extra,
            Input,
            "it has {} cells, and the header {}",
            record.len(),
            layout.width
        );

        let machine = Machine { cpu: cpu.split_whitespace().join(" "), isa: isa.to_lowercase() };
        // Reports print these, and an escape code would command the terminal.
        let is_text = |cell: &str| !cell.contains(|c: char| c.is_control() && !c.is_whitespace());
        ensure!(cells.into_iter().all(is_text), Input, "it has a control character");
        let first = self.machine.get_or_insert_with(|| machine.clone());
        ensure!(
            first.isa == machine.isa && first.cpu.eq_ignore_ascii_case(&machine.cpu),
            Input,
            "it was timed on {machine}, and earlier rows on {first}; keep a file for each"
        );
        let topic = topic.to_lowercase().parse().map_err(|_| {
            error!(
                Input,
                "{topic:?} is none of the questions: {}",
                Topic::VARIANTS.iter().join(", ")
            )
        })?;
        let choice = choice.to_ascii_lowercase();
        check_choice(&choice)?;
        let (time, times) = (nanoseconds(time)?, self.times.entry((topic, features(shape)?)));
        // Noise only ever adds, so the least of several timings is the truest.
        let least = times.or_default().entry(choice).or_insert(time);
        *least = least.min(time);
        Ok(())
    }
}

impl Timings {
    /// Reads a CSV file. An error names the line at fault.
    pub fn load(path: &Path) -> Result<Self> {
        Self::parse(&text_file::read(path)?.0).map_err(|error| error.within(path.display()))
    }

    /// Reads the text of such a file. A shape with one choice says nothing, and is left out.
    pub fn parse(text: &str) -> Result<Self> {
        let (Table { machine, times }, _) = Table::parse(text)?;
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
