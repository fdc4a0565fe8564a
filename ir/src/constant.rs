//! Constants, whose elements stay where they are until something needs them.

use std::cell::Cell;
use std::hash::{BuildHasher, Hash, Hasher};
use std::sync::{Arc, OnceLock};

use rustc_hash::FxBuildHasher;

use crate::tensor::byte_count;
use crate::{DType, DataFile, List, Result, Tensor, Type, ensure};

/// Where a constant's elements come from.
#[derive(Debug)]
pub enum Origin {
    /// They are in memory, though perhaps in another shape.
    Memory(Tensor),
    /// They are little-endian bytes in a file.
    #[allow(missing_docs)]
    File { file: Arc<DataFile>, offset: u64 },
    /// They are drawn evenly from `low..high`, the same on every machine.
    #[allow(missing_docs)]
    Random { seed: u64, low: f64, high: f64 },
    /// They are 4-bit integers, two to each byte of this constant, the low half first.
    Nibbles(Constant),
}

#[derive(Debug)]
struct ConstantData {
    origin: Origin,
    narrowest: OnceLock<DType>,
    /// The first bound that its bytes were held to, and the verdict.
    bounded: OnceLock<(u8, bool)>,
    /// The hash of small contents, which every pass would otherwise read again.
    digest: OnceLock<u64>,
}

/// The value of a constant node. Clones and reshapes share its elements.
///
/// Small constants in memory are equal if their contents are. Others are equal only if they
/// share their elements, so comparing and hashing never read a weight.
#[derive(Clone, Debug)]
pub struct Constant {
    dtype: DType,
    shape: Vec<usize>,
    storage: Arc<ConstantData>,
}

impl Constant {
    /// The most bytes of a constant that counts as small.
    pub const SMALL: usize = 16 << 10;

    /// A constant whose elements come from `origin`, which must have enough of them.
    pub fn new(dtype: DType, shape: &[usize], origin: Origin) -> Result<Self> {
        let bytes = byte_count(dtype, shape)?;
        let is_enough = match &origin {
            Origin::Memory(tensor) => tensor.dtype() == dtype && tensor.bytes().len() == bytes,
            Origin::File { file, offset } => {
                offset.checked_add(bytes as u64).is_some_and(|end| end <= file.size())
            }
            Origin::Random { .. } => true,
            Origin::Nibbles(pairs) => {
                matches!(dtype, DType::U8 | DType::I8) && pairs.bytes() == bytes.div_ceil(2)
            }
        };
        ensure!(is_enough, Invalid, "the data of a {dtype}{} constant is truncated", List(shape));
        Ok(Self::unchecked(dtype, shape.to_vec(), origin))
    }

    fn unchecked(dtype: DType, shape: Vec<usize>, origin: Origin) -> Self {
        let storage = ConstantData {
            origin,
            narrowest: OnceLock::new(),
            bounded: OnceLock::new(),
            digest: OnceLock::new(),
        };
        Self { dtype, shape, storage: Arc::new(storage) }
    }

    /// The type of the elements.
    pub fn dtype(&self) -> DType {
        self.dtype
    }

    /// The extent of each axis.
    pub fn shape(&self) -> &[usize] {
        &self.shape
    }

    /// The element type and shape.
    pub fn ty(&self) -> Type {
        Type::new(self.dtype, self.shape.iter().copied())
    }

    /// The size of the loaded elements.
    pub fn bytes(&self) -> usize {
        self.shape.iter().product::<usize>() * self.dtype.size()
    }

    /// Where the elements come from.
    pub fn origin(&self) -> &Origin {
        &self.storage.origin
    }

    /// The same elements in another shape.
    pub fn reshaped(&self, shape: &[usize]) -> Result<Self> {
        let fits = byte_count(self.dtype, shape)? == self.bytes();
        ensure!(fits, Invalid, "{} can't be reshaped to {}", self.ty(), List(shape));
        Ok(Self { shape: shape.to_vec(), ..self.clone() })
    }

    /// The elements.
    pub fn load(&self) -> Result<Tensor> {
        let Self { dtype, ref shape, .. } = *self;
        match self.origin() {
            Origin::Memory(tensor) => tensor.reshaped(shape),
            Origin::File { file, offset } => {
                Tensor::build(dtype, shape, |bytes| file.read(*offset, bytes))
            }
            &Origin::Random { seed, low, high } => {
                let draws = (0..).map(|index| low + (high - low) * unit_draw(seed, index));
                let round = |x: f64| if dtype.is_float() { x } else { x.floor() };
                Tensor::from_floats(dtype, shape, draws.map(round))
            }
            Origin::Nibbles(pairs) => {
                let pairs = pairs.load()?;
                let sign = if dtype == DType::I8 { 8 } else { 0 };
                let widen = |nibble: u8| (nibble ^ sign).wrapping_sub(sign);
                Tensor::build(dtype, shape, |bytes| {
                    let (whole, odd) = bytes.as_chunks_mut::<2>();
                    for (both, &pair) in whole.iter_mut().zip(pairs.bytes()) {
                        *both = [widen(pair & 15), widen(pair >> 4)];
                    }
                    odd.fill(widen(pairs.bytes().last().map_or(0, |pair| pair & 15)));
                    Ok(())
                })
            }
        }
    }

    /// Writes the elements to `bytes`, which has their size, without a copy where it can.
    pub fn load_into(&self, bytes: &mut [u8]) -> Result<()> {
        match self.origin() {
            Origin::File { file, offset } if self.dtype != DType::Bool => file.read(*offset, bytes),
            _ => self.load().map(|tensor| bytes.copy_from_slice(tensor.bytes())),
        }
    }

    /// For f32 elements, a 16-bit type that holds every one exactly, if there is one.
    /// Otherwise the elements' own type.
    pub fn narrowest(&self) -> Result<DType> {
        if let Some(&known) = self.storage.narrowest.get() {
            return Ok(known);
        }
        let narrowest = if self.dtype != DType::F32 {
            self.dtype
        } else if self.all(|bits: u32| bits & 0xffff == 0)? {
            DType::BF16
        } else if self.all(is_exactly_f16)? {
            DType::F16
        } else {
            DType::F32
        };
        Ok(*self.storage.narrowest.get_or_init(|| narrowest))
    }

    /// Whether the elements are `i8`, and none has a magnitude above `bound`.
    pub fn are_bytes_within(&self, bound: u8) -> Result<bool> {
        if let Some(&(_, verdict)) = self.storage.bounded.get().filter(|known| known.0 == bound) {
            return Ok(verdict);
        }
        let verdict = self.dtype == DType::I8 && self.all(|x: i8| x.unsigned_abs() <= bound)?;
        self.storage.bounded.get_or_init(|| (bound, verdict));
        Ok(verdict)
    }

    /// Whether the elements are small multiples of one power of two, as counts and stencils are. A
    /// matmul of two such tensors is exact.
    pub fn is_coarse(&self) -> Result<bool> {
        const MOST_BITS: i32 = 8;
        let (finest, greatest) = (Cell::new(i32::MAX), Cell::new(i32::MIN));
        let fits = |x: f32| {
            let (exponent, fraction) = ((x.abs().to_bits() >> 23) as i32, x.to_bits() | 1 << 23);
            if x != 0.0 {
                finest.set(finest.get().min(exponent - 23 + fraction.trailing_zeros() as i32));
                greatest.set(greatest.get().max(exponent));
            }
            greatest.get().saturating_sub(finest.get()) < MOST_BITS
        };
        match self.dtype {
            DType::F16 => self.all(|x: half::f16| fits(x.into())),
            DType::BF16 => self.all(|x: half::bf16| fits(x.into())),
            DType::F32 => self.all(fits),
            DType::F64 => self.all(|x: f64| fits(x as f32)),
            _ => Ok(true),
        }
    }

    /// Tests the elements a chunk at a time, since most weights fail in the first.
    fn all<T: bytemuck::Pod>(&self, test: impl Fn(T) -> bool) -> Result<bool> {
        // A file then checks each chunk against the digest that it has for a whole read.
        let per_chunk = DataFile::BLOCK / size_of::<T>();
        let passes = |chunk: &[T]| chunk.iter().fold(true, |all, &x| all & test(x));
        let Origin::File { file, offset } = self.origin() else {
            return Ok(bytemuck::cast_slice(self.load()?.bytes()).chunks(per_chunk).all(passes));
        };
        let (count, mut buffer) = (self.bytes() / size_of::<T>(), vec![T::zeroed(); per_chunk]);
        for start in (0..count).step_by(per_chunk) {
            let chunk = &mut buffer[..per_chunk.min(count - start)];
            file.read(offset + (start * size_of::<T>()) as u64, bytemuck::cast_slice_mut(chunk))?;
            if !passes(chunk) {
                return Ok(false);
            }
        }
        Ok(true)
    }

    fn small_contents(&self) -> Option<&[u8]> {
        match self.origin() {
            Origin::Memory(tensor) if self.bytes() <= Self::SMALL => Some(tensor.bytes()),
            _ => None,
        }
    }
}

/// Whether a finite f32 is also an f16, in a form that vectorises.
fn is_exactly_f16(bits: u32) -> bool {
    // Adding this rounds a value below it to a multiple of 2⁻²⁴, the spacing of f16 subnormals.
    const ROUNDER: f32 = 0.5;
    let magnitude = f32::from_bits(bits).abs();
    let is_on_grid = (magnitude >= ROUNDER) | ((magnitude + ROUNDER) - ROUNDER == magnitude);
    (bits & 0x1fff == 0) & (magnitude <= half::f16::MAX.to_f32_const()) & is_on_grid
}

/// SplitMix64, scaled to `0..1`. Stored graphs depend on these very numbers.
fn unit_draw(seed: u64, index: u64) -> f64 {
    let mut bits = seed.wrapping_add((index + 1).wrapping_mul(0x9e37_79b9_7f4a_7c15));
    bits = (bits ^ (bits >> 30)).wrapping_mul(0xbf58_476d_1ce4_e5b9);
    bits = (bits ^ (bits >> 27)).wrapping_mul(0x94d0_49bb_1331_11eb);
    ((bits ^ (bits >> 31)) >> 11) as f64 / (1_u64 << 53) as f64
}

impl From<Tensor> for Constant {
    fn from(tensor: Tensor) -> Self {
        Self::unchecked(tensor.dtype(), tensor.shape().to_vec(), Origin::Memory(tensor))
    }
}

impl PartialEq for Constant {
    fn eq(&self, other: &Self) -> bool {
        (self.dtype, &self.shape) == (other.dtype, &other.shape)
            && (Arc::ptr_eq(&self.storage, &other.storage)
                || self.small_contents().is_some_and(|own| Some(own) == other.small_contents()))
    }
}

impl Eq for Constant {}

impl Hash for Constant {
    fn hash<H: Hasher>(&self, state: &mut H) {
        (self.dtype, &self.shape).hash(state);
        match self.small_contents() {
            Some(bytes) => {
                self.storage.digest.get_or_init(|| FxBuildHasher.hash_one(bytes)).hash(state)
            }
            None => Arc::as_ptr(&self.storage).hash(state),
        }
    }
}

#[cfg(test)]
mod tests {
    use half::f16;

    use super::*;

    #[test]
    fn exactly_the_finite_f16_values_count_as_f16() {
        for bits in (0..=u32::MAX).step_by(1 << 12) {
            let x = f32::from_bits(bits);
            let survives = x.is_finite() && f16::from_f32(x).to_f32().to_bits() == bits;
            assert_eq!(is_exactly_f16(bits), survives, "{x:e}");
        }
    }

    #[test]
    fn nibbles_are_widened_with_their_sign() {
        let pairs = Tensor::from_slice(&[2], &[0x7f_u8, 0x08]).unwrap();
        let load = |dtype| {
            let constant = Constant::new(dtype, &[3], Origin::Nibbles(pairs.clone().into()));
            constant.unwrap().load().unwrap().to_integers().unwrap()
        };
        assert_eq!(load(DType::U8), [15, 7, 8]);
        assert_eq!(load(DType::I8), [-1, 7, -8]);
    }
}
