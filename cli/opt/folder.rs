//! The folder of `opt --dump`: a file for each stage, and one for the weights that they share.

use std::collections::HashMap;
use std::fs::{self, File};
use std::io::{self, Write};
use std::path::{Path, PathBuf};

use graphc_codegen::{Listing, listing};
use graphc_driver::{Goal, Level, compile};
use graphc_ir::{Constant, Error, Graph, Result, ensure, error, text};
use graphc_passes::{Pass, Settings};

use super::IMPORT;

const WEIGHTS: &str = "weights.bin";

pub(super) struct DumpFolder {
    path: PathBuf,
    weights: File,
    length: u64,
    /// The offset of each constant that has been written, by its flattened elements.
    offsets: HashMap<Constant, u64>,
}

fn unwritable(path: &Path) -> impl FnOnce(io::Error) -> Error {
    move |cause| error!(Io, "can't write {}: {cause}", path.display())
}

impl DumpFolder {
    /// Takes only a new or empty folder. So no input is overwritten, and no older dump is left to
    /// refer to weights that are not its own.
    pub fn create(path: &Path) -> Result<Self> {
        let entries = fs::create_dir_all(path).and_then(|()| fs::read_dir(path));
        let is_empty = entries.map_err(unwritable(path))?.next().is_none();
        ensure!(is_empty, Input, "{} is not empty; dump into a new folder", path.display());
        let weights = File::create_new(path.join(WEIGHTS)).map_err(unwritable(path))?;
        Ok(Self { path: path.to_owned(), weights, length: 0, offsets: HashMap::new() })
    }

    /// Compiles `graph`, and writes each stage at once, so that a failure leaves those before it.
    pub fn add(&mut self, graph: Graph, settings: &Settings, prefix: &str) -> Result<()> {
        let mut position = 0;
        let mut write_graph = |name: &str, graph: &Graph| {
            let text = text::dump(graph, &mut |constant| self.store(constant).map(Some))?;
            self.write(&format!("{prefix}{position:02}-{name}.gir"), &text)?;
            position += 1;
            Ok(())
        };
        write_graph(IMPORT, &graph)?;
        let mut observer = |pass: &Pass, graph: &Graph| write_graph(pass.name, graph);
        let goal = Goal { observer: Some(&mut observer), ..Level::Plan.into() };
        let plan = compile(graph, settings, goal)?.plan.expect("the goal is a plan");
        self.write(&format!("{prefix}plan.txt"), &plan.to_string())?;
        self.write(&format!("{prefix}code.clif"), &listing(&plan, Listing::Clif)?)?;
        self.write(&format!("{prefix}code.s"), &listing(&plan, Listing::Assembly)?)
    }

    fn write(&self, name: &str, text: &str) -> Result<()> {
        let path = self.path.join(name);
        fs::write(&path, text).map_err(unwritable(&path))
    }

    /// A weight is written once, and so has the same offset in every stage.
    fn store(&mut self, constant: &Constant) -> Result<(String, u64)> {
        let flat = constant.reshaped(&[constant.shape().iter().product()])?;
        if !self.offsets.contains_key(&flat) {
            self.weights.write_all(flat.load()?.bytes()).map_err(unwritable(&self.path))?;
            self.offsets.insert(flat.clone(), self.length);
            self.length += flat.bytes() as u64;
        }
        Ok((WEIGHTS.to_owned(), self.offsets[&flat]))
    }
}
