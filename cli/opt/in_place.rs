//! Finding weights in a model's own files, so that printed IR can refer to them.

use std::collections::BTreeSet;

use graphc::Model;
use graphc_ir::{Constant, DataFile, Graph, Op, Origin, Result};
use memchr::memmem;

/// A longer stretch of a file holds weights that the graph does not use, and is not searched.
const LONGEST_STRETCH: u64 = 64 << 20;

/// A part of a file.
struct Stretch {
    file: String,
    offset: u64,
    bytes: Vec<u8>,
}

/// The parts of a model's files that its constants in memory may have been copied from.
///
/// Searching by content serves every front end, and also finds what a pass has merely reshaped.
pub(super) struct SourceBytes(Vec<Stretch>);

impl SourceBytes {
    /// Reads all but the weights that `graph` already refers to.
    pub fn read(model: &Model, graph: &Graph) -> Result<Self> {
        let (own, data) = model.files();
        let own = own.and_then(|file| Some((file.path().file_name()?.to_str()?, file)));
        let files = own.into_iter().chain(data.iter().map(|(name, file)| (name.as_str(), file)));
        let mut stretches = Vec::new();
        for (name, version) in files.filter(|(_, version)| version.path().is_file()) {
            let file = DataFile::open(version.path(), name)?;
            let constants = graph.values().filter_map(|value| match &graph[value].op {
                Op::Constant(constant) => range_in(name, constant),
                _ => None,
            });
            let mut offset = 0;
            for (start, end) in BTreeSet::from_iter(constants.chain([(file.size(), file.size())])) {
                if let length @ 1..=LONGEST_STRETCH = start.saturating_sub(offset) {
                    let mut bytes = vec![0; length as usize];
                    file.read(offset, &mut bytes)?;
                    stretches.push(Stretch { file: name.to_owned(), offset, bytes });
                }
                offset = offset.max(end);
            }
        }
        Ok(Self(stretches))
    }

    /// A file and an offset at which the elements of a constant in memory lie.
    pub fn find(&self, constant: &Constant) -> Option<(String, u64)> {
        let Origin::Memory(tensor) = constant.origin() else { return None };
        let finder = memmem::Finder::new(tensor.bytes());
        self.0.iter().find_map(|Stretch { file, offset, bytes }| {
            finder.find(bytes).map(|position| (file.clone(), offset + position as u64))
        })
    }
}

/// The start and end of `constant`, if it is read from the file of this name.
fn range_in(name: &str, constant: &Constant) -> Option<(u64, u64)> {
    match constant.origin() {
        Origin::File { file, offset } if file.name() == name => {
            Some((*offset, offset + constant.bytes() as u64))
        }
        Origin::Nibbles(pairs) => range_in(name, pairs),
        Origin::File { .. } | Origin::Memory(_) | Origin::Random { .. } => None,
    }
}
