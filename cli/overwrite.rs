//! Keeping a command from writing over a file that it reads.

use std::path::{Path, PathBuf};

use graphc::Model;
use graphc_ir::{Result, bail};

/// Refuses an `output` that is one of the `inputs`, under any name or through any link.
pub(super) fn keep_apart(
    output: &Path,
    inputs: impl IntoIterator<Item: AsRef<Path>>,
) -> Result<()> {
    // Writing to a pipe or a device loses nothing, and opening one to compare it could block.
    let is_same = |input: &Path| {
        output.is_file()
            && input.is_file()
            && same_file::is_same_file(output, input).unwrap_or(false)
    };
    if inputs.into_iter().any(|input| is_same(input.as_ref())) {
        bail!(Input, "{} is an input, and would be overwritten", output.display());
    }
    Ok(())
}

/// The model's own file, and those of its external data.
pub(super) fn files_of(model: &Model) -> impl Iterator<Item = PathBuf> {
    let (own, data) = model.files();
    own.into_iter().chain(data.values()).map(|file| file.path().to_owned())
}
