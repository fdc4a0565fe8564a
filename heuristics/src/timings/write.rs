//! Adding timings to a file.

use std::fs::File;
use std::io::{self, Write};
use std::path::{Path, PathBuf};

use encoding_rs::UTF_8;
use graphc_ir::{Error, Result, bail, ensure, error, text};
use itertools::Itertools;

use super::read::Table;
use super::{COLUMNS, Machine, Sample, VERSION};

/// Appends samples to a CSV file, with the columns and the delimiter that the file already has.
pub struct TimingsWriter {
    rows: csv::Writer<File>,
    header: csv::StringRecord,
    /// Spreadsheets that separate with semicolons do so because of their decimal commas.
    decimal_mark: &'static str,
    path: PathBuf,
    machine: Machine,
}

fn unwritable(path: &Path) -> impl Fn(io::Error) -> Error {
    move |cause| error!(Io, "can't write {}: {cause}", path.display())
}

impl TimingsWriter {
    /// Opens or creates the file. One that holds anything but timings of `machine` is left alone.
    pub fn open(path: &Path, machine: Machine) -> Result<Self> {
        let (old, encoding) =
            if path.is_file() { text::read(path)? } else { (String::new(), UTF_8) };
        let place = format!("can't add to {}", path.display());
        ensure!(encoding == UTF_8, Input, "{place}: it is UTF-16; save it as UTF-8");
        let lead = match old.chars().last() {
            _ if old.trim().is_empty() => COLUMNS.join(",") + "\n",
            Some('\n' | '\r') => String::new(),
            _ => "\n".to_owned(),
        };
        let table = Table::parse(&(old + &lead)).map_err(|error| error.within(place))?;
        if let Some(other) = table.machine.filter(|other| *other != machine) {
            bail!(Input, "{} holds timings of {other}, and this is {machine}", path.display());
        }
        let file = File::options().append(true).create(true).open(path);
        let mut file = file.map_err(unwritable(path))?;
        file.write_all(lead.as_bytes()).map_err(unwritable(path))?;
        Ok(Self {
            rows: csv::WriterBuilder::new().delimiter(table.delimiter).from_writer(file),
            header: table.header,
            decimal_mark: if table.delimiter == b';' { "," } else { "." },
            path: path.to_owned(),
            machine,
        })
    }

    /// Adds a row for each candidate. They are written together, so an interruption loses none.
    pub fn add(&mut self, sample: &Sample) -> Result<()> {
        let (question, Machine { cpu, isa }) = (sample.question(), &self.machine);
        let (version, topic) = (VERSION.to_string(), question.topic().to_string());
        let features = question.features().map(|(name, value)| format!("{name}={value}")).join(" ");
        for (choice, time) in sample.times() {
            let time = format!("{time:.1}").replace('.', self.decimal_mark);
            let cells = [&version, cpu, isa, &topic, &features, choice, &time];
            let cell =
                |name| COLUMNS.iter().position(|&own| own == name).map_or("", |at| cells[at]);
            let written = self.rows.write_record(self.header.iter().map(cell));
            written.map_err(io::Error::from).map_err(unwritable(&self.path))?;
        }
        self.rows.flush().map_err(unwritable(&self.path))
    }
}
