//! Adding timings to a file.

use std::fs::File;
use std::io::Write;
use std::path::{Path, PathBuf};

use graphc_ir::{Error, Result, bail, error};
use itertools::Itertools;

use super::read::{Layout, Table};
use super::{COLUMNS, Machine, Sample, VERSION};
use crate::text_file::{self, Encoding};

/// Appends samples to a CSV file, in the layout that the file already has.
///
/// Each sample is written at once and whole, so an interruption loses none.
pub struct TimingsWriter {
    file: File,
    path: PathBuf,
    machine: Machine,
    layout: Layout,
    encoding: Encoding,
    line_end: &'static str,
}

fn failure(path: &Path, cause: impl std::fmt::Display) -> Error {
    error!(Io, "can't write {}: {cause}", path.display())
}

impl TimingsWriter {
    /// Opens or creates the file. One that holds anything but timings of `machine` is left alone.
    pub fn open(path: &Path, machine: Machine) -> Result<Self> {
        let (text, encoding) =
            if path.is_file() { text_file::read(path)? } else { Default::default() };
        let is_new = text.trim().is_empty();
        let header = COLUMNS.join(",");
        let (table, layout) = Table::parse(if is_new { &header } else { &text })
            .map_err(|error| error.within(format!("can't add to {}", path.display())))?;
        if let Some(other) = table.machine.filter(|other| *other != machine) {
            bail!(Input, "{} holds timings of {other}, and this is {machine}", path.display());
        }
        let file = File::options().append(true).create(true).open(path);
        let file = file.map_err(|cause| failure(path, cause))?;
        let line_end = if text.contains("\r\n") { "\r\n" } else { "\n" };
        let mut writer = Self { file, path: path.to_owned(), machine, layout, encoding, line_end };
        if is_new {
            writer.write(&(header + line_end))?;
        } else if !text.ends_with(['\n', '\r']) {
            writer.write(line_end)?;
        }
        Ok(writer)
    }

    fn write(&mut self, text: &str) -> Result<()> {
        self.file.write_all(&self.encoding.encode(text)).map_err(|cause| failure(&self.path, cause))
    }

    /// Adds a row for each candidate.
    pub fn add(&mut self, sample: &Sample) -> Result<()> {
        let (question, Layout { delimiter, positions, width }) = (sample.question(), &self.layout);
        let features = question.features().map(|(name, value)| format!("{name}={value}")).join(" ");
        let mut builder = csv::WriterBuilder::new();
        if self.line_end == "\r\n" {
            builder.terminator(csv::Terminator::CRLF);
        }
        let mut rows = builder.delimiter(*delimiter).from_writer(Vec::new());
        for (choice, time) in sample.times() {
            // Spreadsheets that separate with semicolons do so because of their decimal commas.
            let time =
                format!("{time:.1}").replace('.', if *delimiter == b';' { "," } else { "." });
            let (version, topic) = (VERSION.to_string(), question.topic().to_string());
            let Machine { cpu, isa } = &self.machine;
            let cells = [&version, cpu, isa, &topic, &features, choice, &time];
            let mut row = vec![""; *width];
            positions.iter().zip(cells).for_each(|(&position, cell)| row[position] = cell);
            rows.write_record(row).map_err(|cause| failure(&self.path, cause))?;
        }
        let bytes = rows.into_inner().map_err(|cause| failure(&self.path, cause))?;
        self.write(&String::from_utf8_lossy(&bytes))
    }
}
