//! `OrtValue`: a tensor, in the caller's memory or in its own.

use std::ffi::c_void;
use std::sync::Arc;

use graphc::internal::{RawInput, byte_count, bytes_mut};
use graphc::{DType, Tensor};

use crate::boundary::{Array, New, Out, release, slot};
use crate::memory::{CPU, Heap, MemoryInfo};
use crate::status::{Result, invalid};
use crate::table::Api;
use crate::types::{TENSOR, TypeInfo, dtype_of, number_of};

enum Owner {
    Caller,
    Tensor(#[expect(dead_code)] Tensor),
    Allocator(Heap),
}

struct Buffer {
    dtype: DType,
    shape: Vec<usize>,
    /// The shape again, as C is given it.
    dims: Vec<i64>,
    data: *mut u8,
    len: usize,
    owner: Owner,
    memory: MemoryInfo,
}

// SAFETY: only the elements can change, and the API leaves it to the caller to order that. An
// allocator may be called from any thread.
unsafe impl Send for Buffer {}
// SAFETY: as above.
unsafe impl Sync for Buffer {}

impl Drop for Buffer {
    fn drop(&mut self) {
        if let Owner::Allocator(heap) = self.owner {
            // SAFETY: the memory is that allocator's, and the last value that had it is gone.
            unsafe { heap.free(self.data.cast()) };
        }
    }
}

impl Buffer {
    /// A buffer that has no memory yet.
    fn new(dtype: DType, dims: &[i64]) -> Result<Self> {
        let shape: Option<Vec<usize>> = dims.iter().map(|&size| size.try_into().ok()).collect();
        let Some(shape) = shape else { return invalid(format!("{dims:?} is no shape")) };
        let (len, data) = (byte_count(dtype, &shape)?, std::ptr::null_mut());
        Ok(Self { dtype, shape, dims: dims.to_vec(), data, len, owner: Owner::Caller, memory: CPU })
    }

    fn over(mut self, data: *mut c_void, len: usize, owner: Owner) -> Result<Value> {
        if len < self.len || (data.is_null() && self.len > 0) {
            let (Self { dtype, shape, .. }, given) = (&self, if data.is_null() { 0 } else { len });
            return invalid(format!("{dtype}{shape:?} takes {} bytes, not {given}", self.len));
        }
        (self.data, self.owner) = (data.cast(), owner);
        Ok(Value(Arc::new(self)))
    }
}

/// Clones share their elements, so a binding keeps a value that its caller has released.
#[derive(Clone)]
pub struct Value(Arc<Buffer>);

impl Value {
    pub fn of(mut tensor: Tensor) -> Result<Self> {
        let dims = Vec::from_iter(tensor.shape().iter().map(|&size| size as i64));
        let buffer = Buffer::new(tensor.dtype(), &dims)?;
        // The elements are on the heap, where moving the tensor leaves them.
        let bytes = bytes_mut(&mut tensor)?;
        let (data, len) = (bytes.as_mut_ptr().cast(), bytes.len());
        buffer.over(data, len, Owner::Tensor(tensor))
    }

    pub fn as_input(&self) -> Result<RawInput<'_>> {
        let Buffer { dtype, ref shape, data, len, .. } = *self.0;
        // SAFETY: the memory has this size, and the caller does not write to it during a run.
        let bytes = if len == 0 { &[] } else { unsafe { std::slice::from_raw_parts(data, len) } };
        Ok(RawInput::new(dtype, shape, bytes)?)
    }

    /// Fails unless it can take `result`, which is the output `name`.
    pub fn check_fit(&self, name: &str, result: &Self) -> Result {
        let [own, new] = [self, result].map(|value| (value.0.dtype, &value.0.shape));
        if own == new {
            return Ok(());
        }
        let [own, new] = [own, new].map(|(dtype, shape)| format!("{dtype}{shape:?}"));
        invalid(format!("output {name:?} is {new}, but its buffer is {own}"))
    }

    /// Copies the elements of a `result` that [fits](Self::check_fit).
    pub fn overwrite(&self, result: &Self) {
        assert_eq!(self.0.len, result.0.len);
        if self.0.len > 0 {
            // SAFETY: both have this size, and the caller gave this one to be written to.
            unsafe { self.0.data.copy_from(result.0.data, self.0.len) };
        }
    }

    fn type_info(&self, out: New<TypeInfo>) -> Result {
        out.give(TypeInfo::of_tensor(self.0.dtype, &self.0.dims))
    }

    fn address_at(&self, index: &[i64]) -> Result<*mut u8> {
        let Buffer { dtype, dims, data, .. } = &*self.0;
        let axes = || index.iter().zip(dims);
        if index.len() != dims.len() || !axes().all(|(at, &size)| (0..size).contains(at)) {
            return invalid(format!("{index:?} is no index of the shape {dims:?}"));
        }
        let position = axes().fold(0, |position, (at, size)| position * size + at);
        Ok(data.wrapping_add(position as usize * dtype.size()))
    }
}

pub fn fill(api: &mut Api) {
    api.CreateTensorAsOrtValue =
        slot(|heap: Heap, dims: Array<i64>, rank, number, out: New<Value>| {
            let buffer = Buffer::new(dtype_of(number)?, dims.slice(rank)?)?;
            // graphc's own tensors start on a cache line.
            if heap.is_default() || buffer.len == 0 {
                return out.give(Value::of(Tensor::zeros(buffer.dtype, &buffer.shape)?)?);
            }
            let len = buffer.len;
            out.give(buffer.over(heap.allocate(len)?, len, Owner::Allocator(heap))?)
        });
    api.CreateTensorWithDataAsOrtValue =
        slot(|memory: &MemoryInfo, data, len, dims: Array<i64>, rank, number, out: New<Value>| {
            let mut buffer = Buffer::new(dtype_of(number)?, dims.slice(rank)?)?;
            buffer.memory = *memory;
            out.give(buffer.over(data, len, Owner::Caller)?)
        });
    api.CreateTensorWithDataAndDeleterAsOrtValue =
        slot(|heap: Heap, data, len, dims: Array<i64>, rank, number, out: New<Value>| {
            let buffer = Buffer::new(dtype_of(number)?, dims.slice(rank)?)?;
            out.give(buffer.over(data, len, Owner::Allocator(heap))?)
        });
    api.ReleaseValue = release::<Value>();

    api.GetValueType = slot(|_: &Value, out: Out<i32>| out.set(TENSOR));
    api.IsTensor = slot(|_: &Value, out: Out<i32>| out.set(1));
    api.HasValue = api.IsTensor;
    api.IsSparseTensor = slot(|_: &Value, out: Out<i32>| out.set(0));
    api.GetTypeInfo = slot(Value::type_info);
    api.GetTensorTypeAndShape = api.GetTypeInfo;
    api.GetTensorElementTypeAndShapeDataReference =
        slot(|Value(it): &Value, number: Out<i32>, dims: Out<*const i64>, rank: Out<usize>| {
            number.set(number_of(Some(it.dtype)))?;
            dims.set(if it.dims.is_empty() { std::ptr::null() } else { it.dims.as_ptr() })?;
            rank.set(it.dims.len())
        });
    api.GetTensorMemoryInfo = slot(|it: &Value, out: Out<*const MemoryInfo>| out.set(&it.0.memory));
    api.GetTensorSizeInBytes = slot(|value: &Value, out: Out<usize>| out.set(value.0.len));
    api.GetTensorMutableData = slot(|value: &Value, out: Out<*mut u8>| out.set(value.0.data));
    api.GetTensorData = api.GetTensorMutableData;
    api.TensorAt = slot(|value: &Value, index: Array<i64>, rank, out: Out<*mut u8>| {
        out.set(value.address_at(index.slice(rank)?)?)
    });
}
