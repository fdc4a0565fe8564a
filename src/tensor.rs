//! The tensors that go in and come out.

use std::alloc::Layout;
use std::fmt;
use std::mem::ManuallyDrop;

use graphc_ir::{DType, Element, List, Result, Words, byte_count, ensure, error};

fn check_size(dtype: DType, shape: &[usize], bytes: usize) -> Result<()> {
    let needed = byte_count(dtype, shape)?;
    let [needed, given] = [needed, bytes].map(|bytes| bytes as f64 / dtype.size() as f64);
    ensure!(needed == given, Input, "the shape {} has {needed} elements, not {given}", List(shape));
    Ok(())
}

/// Checks that `bytes` are valid elements of a tensor, wherever they lie.
fn check_elements(dtype: DType, shape: &[usize], bytes: &[u8]) -> Result<()> {
    check_size(dtype, shape, bytes.len())?;
    let are_valid = dtype != DType::Bool || bytes.iter().all(|&byte| byte < 2);
    ensure!(are_valid, Input, "the byte of a bool must be 0 or 1");
    Ok(())
}

/// As [`check_elements`], and that they can be read where they are.
fn check_borrowed(dtype: DType, shape: &[usize], bytes: &[u8]) -> Result<()> {
    let is_aligned = bytes.is_empty() || bytes.as_ptr().addr().is_multiple_of(dtype.size());
    ensure!(is_aligned, Input, "the bytes are not aligned to {dtype}");
    check_elements(dtype, shape, bytes)
}

/// A borrowed row-major tensor.
#[derive(Clone, Copy)]
pub struct TensorView<'a> {
    pub(crate) dtype: DType,
    pub(crate) shape: &'a [usize],
    /// Valid elements, aligned to their type.
    pub(crate) bytes: &'a [u8],
}

impl<'a> TensorView<'a> {
    /// Sees `elements` as a tensor. It fails if `shape` has another number of them.
    pub fn new<T: Element>(shape: &'a [usize], elements: &'a [T]) -> Result<Self> {
        check_size(T::DTYPE, shape, size_of_val(elements))?;
        Ok(Self { dtype: T::DTYPE, shape, bytes: bytemuck::cast_slice(elements) })
    }

    /// Sees `bytes` as a tensor. They must be aligned to its elements, and in the CPU's order.
    pub fn from_bytes(dtype: DType, shape: &'a [usize], bytes: &'a [u8]) -> Result<Self> {
        check_borrowed(dtype, shape, bytes)?;
        let bytes = if bytes.is_empty() { bytemuck::cast_slice::<u64, u8>(&[]) } else { bytes };
        Ok(Self { dtype, shape, bytes })
    }

    /// The bytes of the elements.
    pub fn as_bytes(&self) -> &'a [u8] {
        self.bytes
    }

    /// The type of the elements.
    pub fn dtype(&self) -> DType {
        self.dtype
    }

    /// The extent of each axis.
    pub fn shape(&self) -> &'a [usize] {
        self.shape
    }

    pub(crate) fn of(tensor: &'a graphc_ir::Tensor) -> Self {
        Self { dtype: tensor.dtype(), shape: tensor.shape(), bytes: tensor.bytes() }
    }

    pub(crate) fn copied(&self) -> Result<graphc_ir::Tensor> {
        graphc_ir::Tensor::from_bytes(self.dtype, self.shape, self.bytes)
    }
}

impl fmt::Debug for TensorView<'_> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}{}", self.dtype, List(self.shape))
    }
}

/// A borrowed row-major tensor that a run writes to.
pub struct TensorViewMut<'a> {
    pub(crate) dtype: DType,
    pub(crate) shape: &'a [usize],
    /// Aligned to their type. Only valid elements may be written.
    pub(crate) bytes: &'a mut [u8],
}

impl<'a> TensorViewMut<'a> {
    /// Sees `elements` as a tensor. It fails if `shape` has another number of them.
    pub fn new<T: Element>(shape: &'a [usize], elements: &'a mut [T]) -> Result<Self> {
        let len = size_of_val(elements);
        check_size(T::DTYPE, shape, len)?;
        // SAFETY: elements have no padding, and a run writes nothing but valid ones to the bytes.
        let bytes = unsafe { std::slice::from_raw_parts_mut(elements.as_mut_ptr().cast(), len) };
        Ok(Self { dtype: T::DTYPE, shape, bytes })
    }

    /// Sees `bytes` as a tensor, as [`TensorView::from_bytes`] does.
    pub fn from_bytes(dtype: DType, shape: &'a [usize], bytes: &'a mut [u8]) -> Result<Self> {
        check_borrowed(dtype, shape, bytes)?;
        let none = bytemuck::cast_slice_mut::<u64, u8>(&mut []);
        Ok(Self { dtype, shape, bytes: if bytes.is_empty() { none } else { bytes } })
    }
}

impl fmt::Debug for TensorViewMut<'_> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}{}", self.dtype, List(self.shape))
    }
}

/// An owned row-major tensor. Clones share its elements until one is written to.
#[derive(Clone)]
pub struct Tensor(pub(crate) graphc_ir::Tensor);

impl Tensor {
    /// A tensor of zeros.
    pub fn zeros(dtype: DType, shape: &[usize]) -> Result<Self> {
        graphc_ir::Tensor::zeros(dtype, shape).map(Self)
    }

    /// A copy of `elements`. It fails if `shape` has another number of them.
    pub fn new<T: Element>(shape: &[usize], elements: &[T]) -> Result<Self> {
        TensorView::new(shape, elements)?.copied().map(Self)
    }

    /// Takes over `elements`, without a copy. It fails if `shape` has another number of them.
    pub fn from_vec<T: Element>(shape: &[usize], elements: Vec<T>) -> Result<Self> {
        check_size(T::DTYPE, shape, size_of_val(&elements[..]))?;
        graphc_ir::Tensor::from_vec(T::DTYPE, shape, elements).map(Self)
    }

    /// Takes over the `bytes` of its elements, which are copied only if they are not aligned.
    pub fn from_bytes(dtype: DType, shape: &[usize], bytes: Vec<u8>) -> Result<Self> {
        check_elements(dtype, shape, &bytes)?;
        graphc_ir::Tensor::from_vec(dtype, shape, bytes).map(Self)
    }

    /// Gives up its memory as a vector. It fails unless the elements are of type `T`.
    ///
    /// A vector from [`from_vec`](Self::from_vec) comes back as it was. In graphc's own memory the
    /// elements start on a cache line, and slide to its beginning. New memory is needed only while
    /// a clone exists, or after [`from_bytes`](Self::from_bytes) with wider elements.
    pub fn into_vec<T: Element>(self) -> Result<Vec<T>> {
        fn retyped<W, T>(words: Vec<W>) -> Vec<T> {
            assert!(Layout::new::<W>() == Layout::new::<T>());
            let mut words = ManuallyDrop::new(words);
            // SAFETY: the layouts are equal, the words are a tensor's valid `T`s, and their vector
            // is never dropped.
            unsafe { Vec::from_raw_parts(words.as_mut_ptr().cast(), words.len(), words.capacity()) }
        }
        self.as_slice::<T>()?;
        Ok(match self.0.into_words()? {
            Words::U8(words) => retyped(words),
            Words::U16(words) => retyped(words),
            Words::U32(words) => retyped(words),
            Words::U64(words) => retyped(words),
        })
    }

    /// The bytes of the elements.
    pub fn as_bytes(&self) -> &[u8] {
        self.0.bytes()
    }

    /// The type of the elements.
    pub fn dtype(&self) -> DType {
        self.0.dtype()
    }

    /// The extent of each axis.
    pub fn shape(&self) -> &[usize] {
        self.0.shape()
    }

    /// The elements. It fails unless they are of type `T`.
    pub fn as_slice<T: Element>(&self) -> Result<&[T]> {
        self.0
            .as_slice()
            .ok_or_else(|| error!(Input, "a {} tensor has no {} elements", self.dtype(), T::DTYPE))
    }

    /// The elements, to write to. It fails as [`as_slice`](Self::as_slice) and
    /// [`view_mut`](Self::view_mut) do.
    pub fn as_mut_slice<T: Element>(&mut self) -> Result<&mut [T]> {
        let count = self.as_slice::<T>()?.len();
        let bytes = self.view_mut()?.bytes;
        // SAFETY: the bytes are that many aligned, valid `T`s, and only such can be written.
        Ok(unsafe { std::slice::from_raw_parts_mut(bytes.as_mut_ptr().cast(), count) })
    }

    /// Borrows it as an input.
    pub fn view(&self) -> TensorView<'_> {
        TensorView::of(&self.0)
    }

    /// Borrows it as an output. It fails only if a copy is needed and memory runs out.
    pub fn view_mut(&mut self) -> Result<TensorViewMut<'_>> {
        if self.0.bytes_mut().is_none() {
            self.0 = self.view().copied()?;
        }
        let dtype = self.dtype();
        let (shape, bytes) = self.0.parts_mut().expect("it was just made unique");
        Ok(TensorViewMut { dtype, shape, bytes })
    }
}

impl fmt::Debug for Tensor {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.0.fmt(f)
    }
}
