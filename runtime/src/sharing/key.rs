//! The names of entries: hashes of all that decides their bytes.

use std::hash::{Hash, Hasher};

use graphc_ir::{Constant, DataFile, Origin, Recipe, Result};
use graphc_plan::Weight;
use twox_hash::XxHash3_64;

use super::Cache;
use crate::float_mode::FloatMode;

pub(crate) type Key = u128;

/// All that has been hashed into it.
#[derive(Default)]
struct Transcript(Vec<u8>);

impl Hasher for Transcript {
    fn write(&mut self, bytes: &[u8]) {
        self.0.extend_from_slice(bytes);
    }

    fn finish(&self) -> u64 {
        XxHash3_64::oneshot(&self.0)
    }
}

/// The key of a value whose hash has no address in it.
pub(super) fn of(value: impl Hash) -> Key {
    let mut transcript = Transcript::default();
    value.hash(&mut transcript);
    Key::from(transcript.finish()) << 64
        | Key::from(XxHash3_64::oneshot_with_seed(1, &transcript.0))
}

/// The key of the `len` bytes from `offset`.
pub(super) fn of_contents(file: &DataFile, offset: u64, len: usize) -> Result<Key> {
    let (mut buffer, mut digests) = (vec![0; DataFile::BLOCK.min(len)], Vec::new());
    // These are the blocks of a whole read, so the file checks that one against this.
    for start in (0..len).step_by(DataFile::BLOCK) {
        let block = &mut buffer[..DataFile::BLOCK.min(len - start)];
        file.read(offset + start as u64, block)?;
        digests.push(XxHash3_64::oneshot(block));
    }
    Ok(of(digests))
}

fn of_constant(cache: &dyn Cache, constant: &Constant) -> Result<Key> {
    match constant.origin() {
        Origin::Memory(tensor) => {
            let blocks = tensor.bytes().chunks(DataFile::BLOCK);
            Ok(of(Vec::from_iter(blocks.map(XxHash3_64::oneshot))))
        }
        Origin::File { file, offset } => cache.identify(file, *offset, constant.bytes()),
        Origin::Random { seed, low, high } => {
            Ok(of(("random", seed, low.to_bits(), high.to_bits())))
        }
        Origin::Nibbles(pairs) => Ok(of(("nibbles", of_constant(cache, pairs)?))),
    }
}

pub(super) fn recipes(weight: &Weight) -> Vec<&Recipe> {
    match weight {
        Weight::Plain(recipe) => vec![recipe],
        Weight::Packed(packed) => packed.sources.iter().map(|source| &source.recipe).collect(),
    }
}

pub(super) fn of_weight(cache: &dyn Cache, weight: &Weight) -> Result<Key> {
    // A large constant hashes by its address, so the constants are taken out and keyed apart.
    let (mut form, mut leaves) = (weight.clone(), Vec::new());
    let mut generalise = |recipe: &mut Recipe| {
        let (general, own) = recipe.generalised();
        *recipe = general;
        leaves.extend(own);
    };
    match &mut form {
        Weight::Plain(recipe) => generalise(recipe),
        Weight::Packed(packed) => packed.sources.iter_mut().for_each(|x| generalise(&mut x.recipe)),
    }
    let of_leaf =
        |leaf: &Recipe| leaf.as_constant().map_or(Ok(of(leaf)), |x| of_constant(cache, x));
    let contents = leaves.iter().map(of_leaf).collect::<Result<Vec<_>>>()?;
    Ok(of((cache.maker(), FloatMode::current(), form, contents)))
}
