//! Where a model's external data may lie.

use std::collections::BTreeMap;
use std::path::{Component, Path, PathBuf};
use std::sync::Arc;

use crate::data_file::unreadable;
use crate::{DataFile, FileVersion, Result, ensure};

/// The files of one model that keep a descriptor. Some models have a file for each weight.
const MOST_OPEN: usize = 16;

/// The folder of a model's file, and the data files that the model has named so far.
#[derive(Debug)]
pub struct DataFolder {
    path: PathBuf,
    /// The real folders that data may lie under.
    roots: Vec<PathBuf>,
    files: BTreeMap<String, Arc<DataFile>>,
}

impl DataFolder {
    /// The folder of the file `model`.
    ///
    /// A hub's cache has the files' names only beside a link to the model, and their contents
    /// beside its target. So names are looked up in the first folder, and may lead into either.
    pub fn of(model: &Path) -> Self {
        let path = model.parent().unwrap_or(model).to_owned();
        let of_link = Path::new(".").join(&path).canonicalize().ok();
        let of_target = model.canonicalize().ok().and_then(|real| Some(real.parent()?.to_owned()));
        Self { path, roots: of_link.into_iter().chain(of_target).collect(), files: BTreeMap::new() }
    }

    /// The file of this name. A name or a link that leads out of the folder is refused.
    pub fn open(&mut self, name: &str) -> Result<Arc<DataFile>> {
        if let Some(file) = self.files.get(name) {
            return Ok(file.clone());
        }
        let descends = Path::new(name)
            .components()
            .all(|part| matches!(part, Component::Normal(_) | Component::CurDir));
        ensure!(descends, Invalid, "the data file {name:?} lies outside the model's folder");
        let path = self.path.join(name);
        let real = path.canonicalize().map_err(|cause| unreadable(&path, cause))?;
        ensure!(
            self.roots.iter().any(|root| real.starts_with(root)),
            Invalid,
            "the data file {name:?} is a link to a file outside the model's folder"
        );
        let mut file = DataFile::open(&real, name)?;
        if self.files.len() >= MOST_OPEN {
            file.close();
        }
        Ok(self.files.entry(name.to_owned()).or_insert(Arc::new(file)).clone())
    }

    /// Each file that was opened, by name.
    pub fn versions(&self) -> BTreeMap<String, FileVersion> {
        self.files.iter().map(|(name, file)| (name.clone(), file.version().clone())).collect()
    }
}
