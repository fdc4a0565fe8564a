//! Dense tensors in memory.

use std::fmt;
use std::sync::Arc;

use half::{bf16, f16};

use crate::{DType, Element, List, Result, Type, ensure, error};

/// Elements start on a cache line, so that no vector of a row straddles two.
const ALIGNMENT: usize = 64;

/// Memory as a vector of words of one size, so that it can come from a caller's and go back to one.
#[allow(missing_docs)]
pub enum Words {
    U8(Vec<u8>),
    U16(Vec<u16>),
    U32(Vec<u32>),
    U64(Vec<u64>),
}

macro_rules! with_words {
    ($words:expr, $vector:ident => $result:expr) => {
        match $words {
            Words::U8($vector) => $result,
            Words::U16($vector) => $result,
            Words::U32($vector) => $result,
            Words::U64($vector) => $result,
        }
    };
}

impl Words {
    fn zeroed(size: usize, count: usize) -> Result<Self, ()> {
        match size {
            1 => bytemuck::try_zeroed_vec(count).map(Self::U8),
            2 => bytemuck::try_zeroed_vec(count).map(Self::U16),
            4 => bytemuck::try_zeroed_vec(count).map(Self::U32),
            _ => bytemuck::try_zeroed_vec(count).map(Self::U64),
        }
    }

    fn of<T: Element>(elements: Vec<T>) -> Self {
        match size_of::<T>() {
            1 => Self::U8(bytemuck::cast_vec(elements)),
            2 => Self::U16(bytemuck::cast_vec(elements)),
            4 => Self::U32(bytemuck::cast_vec(elements)),
            _ => Self::U64(bytemuck::cast_vec(elements)),
        }
    }

    fn size(&self) -> usize {
        fn size_of_word<T>(_: &[T]) -> usize {
            size_of::<T>()
        }
        with_words!(self, words => size_of_word(words))
    }

    fn bytes(&self) -> &[u8] {
        with_words!(self, words => bytemuck::cast_slice(words))
    }
}

/// Bytes that start on a cache line, or on an element if they lie in a caller's vector.
struct Aligned {
    words: Words,
    start: usize,
    len: usize,
}

impl Aligned {
    fn zeroed(dtype: DType, len: usize) -> Result<Self> {
        let words = Words::zeroed(dtype.size(), len.saturating_add(ALIGNMENT) / dtype.size())
            .map_err(|()| error!(Limit, "out of memory for a tensor of {len} bytes"))?;
        Ok(Self { start: words.bytes().as_ptr().addr().wrapping_neg() % ALIGNMENT, words, len })
    }

    fn bytes(&self) -> &[u8] {
        &self.words.bytes()[self.start..][..self.len]
    }

    fn bytes_mut(&mut self) -> &mut [u8] {
        let all: &mut [u8] = with_words!(&mut self.words, words => bytemuck::cast_slice_mut(words));
        &mut all[self.start..][..self.len]
    }
}

/// An immutable row-major tensor. Clones and reshapes share its elements.
#[derive(Clone)]
pub struct Tensor {
    dtype: DType,
    shape: Vec<usize>,
    data: Arc<Aligned>,
}

/// The bytes of a tensor of this type and shape, or an error if it is too large to exist.
pub fn byte_count(dtype: DType, shape: &[usize]) -> Result<usize> {
    let bound = shape.iter().try_fold(1_usize, |n, &extent| n.checked_mul(extent.max(1)));
    bound
        .filter(|&n| n as u64 <= Type::MAX_ELEMENTS as u64)
        .and_then(|_| shape.iter().product::<usize>().checked_mul(dtype.size()))
        .ok_or_else(|| error!(Limit, "a tensor of type {dtype}{} is too large", List(shape)))
}

macro_rules! read_as {
    ($tensor:expr, $target:ty) => {{
        fn each<T: bytemuck::Pod, U>(bytes: &[u8], convert: impl Fn(T) -> U) -> Result<Vec<U>> {
            collect_fallibly(bytemuck::cast_slice::<_, T>(bytes).iter().map(|&x| convert(x)))
        }
        let bytes = $tensor.bytes();
        match $tensor.dtype {
            DType::Bool | DType::U8 => each(bytes, |x: u8| x as $target),
            DType::U16 => each(bytes, |x: u16| x as $target),
            DType::U32 => each(bytes, |x: u32| x as $target),
            DType::U64 => each(bytes, |x: u64| x as $target),
            DType::I8 => each(bytes, |x: i8| x as $target),
            DType::I16 => each(bytes, |x: i16| x as $target),
            DType::I32 => each(bytes, |x: i32| x as $target),
            DType::I64 => each(bytes, |x: i64| x as $target),
            DType::F16 => each(bytes, |x: f16| x.to_f32() as $target),
            DType::BF16 => each(bytes, |x: bf16| x.to_f32() as $target),
            DType::F32 => each(bytes, |x: f32| x as $target),
            DType::F64 => each(bytes, |x: f64| x as $target),
        }
    }};
}

/// Collects into a vector, with an error and not an abort if memory runs out.
pub fn collect_fallibly<T>(items: impl ExactSizeIterator<Item = T>) -> Result<Vec<T>> {
    let (mut vector, count) = (Vec::new(), items.len());
    (vector.try_reserve_exact(count))
        .map_err(|_| error!(Limit, "out of memory for {count} elements"))?;
    vector.extend(items);
    Ok(vector)
}

/// Rounds to an f32 whose last bit is set if any was lost, so that rounding on to a narrower
/// type gives what a single rounding would.
fn round_to_odd(x: f64) -> f32 {
    let nearest = x as f32;
    if !nearest.is_finite() || f64::from(nearest) == x {
        return nearest;
    }
    let towards_zero = nearest.to_bits() - u32::from(f64::from(nearest).abs() > x.abs());
    f32::from_bits(towards_zero | 1)
}

/// An f64 that rounds to the float type `dtype` as `x` itself would.
pub(crate) fn ready_to_round(x: i128, dtype: DType) -> f64 {
    let nearest = x as f64;
    if dtype == DType::F64 || nearest as i128 == x {
        return nearest;
    }
    let towards_zero = nearest.to_bits() - u64::from((nearest as i128).abs() > x.abs());
    f64::from_bits(towards_zero | 1)
}

impl Tensor {
    /// A tensor whose bytes start as zeros and are then given to `fill`.
    pub fn build(
        dtype: DType,
        shape: &[usize],
        fill: impl FnOnce(&mut [u8]) -> Result<()>,
    ) -> Result<Self> {
        let mut data = Aligned::zeroed(dtype, byte_count(dtype, shape)?)?;
        fill(data.bytes_mut())?;
        if dtype == DType::Bool {
            data.bytes_mut().iter_mut().for_each(|byte| *byte = u8::from(*byte != 0));
        }
        Ok(Self { dtype, shape: shape.to_vec(), data: Arc::new(data) })
    }

    /// A tensor of zeros.
    pub fn zeros(dtype: DType, shape: &[usize]) -> Result<Self> {
        Self::build(dtype, shape, |_| Ok(()))
    }

    /// A copy of `bytes`, which need not be aligned.
    pub fn from_bytes(dtype: DType, shape: &[usize], bytes: &[u8]) -> Result<Self> {
        let (needed, given) = (byte_count(dtype, shape)?, bytes.len());
        ensure!(needed == given, Invalid, "{dtype}{} is {needed} bytes, not {given}", List(shape));
        Self::build(dtype, shape, |data| {
            data.copy_from_slice(bytes);
            Ok(())
        })
    }

    /// A copy of `elements`.
    pub fn from_slice<T: Element>(shape: &[usize], elements: &[T]) -> Result<Self> {
        Self::from_bytes(T::DTYPE, shape, bytemuck::cast_slice(elements))
    }

    /// Takes over a vector that holds the bytes of valid elements. They are copied only if it is
    /// not aligned to them.
    pub fn from_vec<T: Element>(dtype: DType, shape: &[usize], vector: Vec<T>) -> Result<Self> {
        let (words, len) = (Words::of(vector), byte_count(dtype, shape)?);
        let bytes = words.bytes();
        if bytes.len() != len || !bytes.as_ptr().addr().is_multiple_of(dtype.size()) {
            return Self::from_bytes(dtype, shape, bytes);
        }
        Ok(Self { dtype, shape: shape.to_vec(), data: Arc::new(Aligned { words, start: 0, len }) })
    }

    /// Its memory, with a word for each element. That is new only if the tensor shares its own, or
    /// holds words of another size.
    pub fn into_words(self) -> Result<Words> {
        let (count, Self { dtype, shape, data }) = (self.elements(), self);
        let copy = |data: &Aligned| Self::from_bytes(dtype, &shape, data.bytes())?.into_words();
        match Arc::try_unwrap(data) {
            Ok(Aligned { mut words, start, .. }) if words.size() == dtype.size() => {
                with_words!(&mut words, words => {
                    words.drain(..start / dtype.size());
                    words.truncate(count);
                });
                Ok(words)
            }
            Ok(own) => copy(&own),
            Err(shared) => copy(&shared),
        }
    }

    fn collect<T: bytemuck::Pod>(
        dtype: DType,
        shape: &[usize],
        elements: impl Iterator<Item = T>,
    ) -> Result<Self> {
        Self::build(dtype, shape, |bytes| {
            let slots = bytemuck::cast_slice_mut::<_, T>(bytes);
            let filled = slots.iter_mut().zip(elements).map(|(slot, x)| *slot = x).count();
            ensure!(filled == slots.len(), Invalid, "too few elements for {}", List(shape));
            Ok(())
        })
    }

    /// The first elements of `floats`, converted as by [`Function::Cast`](crate::Function::Cast).
    pub fn from_floats(
        dtype: DType,
        shape: &[usize],
        floats: impl IntoIterator<Item = f64>,
    ) -> Result<Self> {
        let floats = floats.into_iter();
        match dtype {
            DType::F16 => Self::collect(dtype, shape, floats.map(round_to_odd).map(f16::from_f32)),
            DType::BF16 => {
                Self::collect(dtype, shape, floats.map(round_to_odd).map(bf16::from_f32))
            }
            DType::F32 => Self::collect(dtype, shape, floats.map(|x| x as f32)),
            DType::F64 => Self::collect(dtype, shape, floats),
            DType::Bool => Self::collect(dtype, shape, floats.map(|x| u8::from(x != 0.0))),
            DType::U64 => Self::collect(dtype, shape, floats.map(|x| x as u64)),
            _ => {
                let (low, high) = dtype.range().unwrap_or_default();
                let saturated = floats.map(|x| (x as i64).clamp(low as i64, high as i64));
                Self::from_integer_bits(dtype, shape, saturated)
            }
        }
    }

    /// The first elements of `integers`, converted as by `Cast` from i64.
    pub fn from_integers(
        dtype: DType,
        shape: &[usize],
        integers: impl IntoIterator<Item = i64>,
    ) -> Result<Self> {
        let integers = integers.into_iter();
        match dtype {
            DType::Bool => Self::collect(dtype, shape, integers.map(|x| u8::from(x != 0))),
            _ if dtype.is_float() => {
                Self::from_floats(dtype, shape, integers.map(|x| ready_to_round(x.into(), dtype)))
            }
            _ => Self::from_integer_bits(dtype, shape, integers),
        }
    }

    fn from_integer_bits(
        dtype: DType,
        shape: &[usize],
        integers: impl Iterator<Item = i64>,
    ) -> Result<Self> {
        match dtype.size() {
            1 => Self::collect(dtype, shape, integers.map(|x| x as u8)),
            2 => Self::collect(dtype, shape, integers.map(|x| x as u16)),
            4 => Self::collect(dtype, shape, integers.map(|x| x as u32)),
            _ => Self::collect(dtype, shape, integers),
        }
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

    /// The number of elements.
    pub fn elements(&self) -> usize {
        self.shape.iter().product()
    }

    /// The elements' bytes, which are aligned to them.
    pub fn bytes(&self) -> &[u8] {
        self.data.bytes()
    }

    /// The bytes for writing, unless they are shared. A `bool` must be left as 0 or 1.
    pub fn bytes_mut(&mut self) -> Option<&mut [u8]> {
        Arc::get_mut(&mut self.data).map(Aligned::bytes_mut)
    }

    /// The shape, with what [`bytes_mut`](Self::bytes_mut) gives.
    pub fn parts_mut(&mut self) -> Option<(&[usize], &mut [u8])> {
        Some((&self.shape, Arc::get_mut(&mut self.data)?.bytes_mut()))
    }

    /// The elements, if they are of type `T`.
    pub fn as_slice<T: Element>(&self) -> Option<&[T]> {
        bytemuck::checked::try_cast_slice(self.bytes()).ok().filter(|_| self.dtype == T::DTYPE)
    }

    /// Every element as an f64.
    #[allow(clippy::unnecessary_cast)]
    pub fn to_floats(&self) -> Result<Vec<f64>> {
        read_as!(self, f64)
    }

    /// Every element as an i64. A `u64` keeps its bits.
    #[allow(clippy::unnecessary_cast)]
    pub fn to_integers(&self) -> Result<Vec<i64>> {
        read_as!(self, i64)
    }

    /// The same bytes as another type and shape of the same size, other than a new `bool`.
    pub fn reinterpreted(&self, dtype: DType, shape: &[usize]) -> Result<Self> {
        ensure!(
            byte_count(dtype, shape)? == self.data.len
                && self.bytes().as_ptr().addr().is_multiple_of(dtype.size())
                && (dtype != DType::Bool || self.dtype == dtype),
            Invalid,
            "{} can't be seen as {dtype}{}",
            self.ty(),
            List(shape)
        );
        Ok(Self { dtype, shape: shape.to_vec(), data: self.data.clone() })
    }

    /// The same elements in another shape.
    pub fn reshaped(&self, shape: &[usize]) -> Result<Self> {
        self.reinterpreted(self.dtype, shape)
    }
}

/// Tensors are equal when their types, shapes and bits are.
impl PartialEq for Tensor {
    fn eq(&self, other: &Self) -> bool {
        (self.dtype, &self.shape) == (other.dtype, &other.shape) && self.bytes() == other.bytes()
    }
}

impl Eq for Tensor {}

impl fmt::Debug for Tensor {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        const SHOWN: usize = 16;
        let count = self.elements().min(SHOWN);
        let head =
            Self::from_bytes(self.dtype, &[count], &self.bytes()[..count * self.dtype.size()])
                .and_then(|head| head.to_floats())
                .map_err(|_| fmt::Error)?;
        let more = if self.elements() > SHOWN { " .." } else { "" };
        write!(f, "{} {head:?}{more}", self.ty())
    }
}
