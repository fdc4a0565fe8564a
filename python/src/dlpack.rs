//! Other libraries' tensors, borrowed through the C exchange table of DLPack 1.

use std::ffi::{c_int, c_void};
use std::mem::MaybeUninit;

use graphc::internal::{RawInput, byte_count};
use graphc::{DType, TensorViewMut};
use pyo3::prelude::*;
use pyo3::types::PyCapsule;
use pyo3::{ffi, intern};

use crate::reports::{InputError, UnsupportedError, exception};

const CPU: i32 = 1;

/// `DLTensor`.
#[repr(C)]
struct Description {
    data: *mut u8,
    device: [i32; 2],
    rank: i32,
    code: u8,
    bits: u8,
    lanes: u16,
    shape: *const i64,
    strides: *const i64,
    offset: u64,
}

impl Description {
    fn dtype(&self) -> Option<DType> {
        use DType::*;
        let family: &[DType] = match self.code {
            0 => &[I8, I16, I32, I64],
            1 => &[U8, U16, U32, U64],
            2 => &[F16, F32, F64],
            4 => &[BF16],
            6 => &[Bool],
            _ => &[],
        };
        let fits = |dtype: &DType| self.lanes == 1 && 8 * dtype.size() == usize::from(self.bits);
        family.iter().copied().find(fits)
    }
}

type Describe = unsafe extern "C" fn(*mut ffi::PyObject, *mut Description) -> c_int;

/// The start of `DLPackExchangeAPI`.
#[repr(C)]
struct Table {
    version: [u32; 2],
    others: [*const c_void; 4],
    describe: Option<Describe>,
}

/// How the tensors of one class are borrowed.
pub struct Exchange {
    class: Py<PyAny>,
    describe: Describe,
}

impl Exchange {
    pub fn of(class: &Bound<PyAny>) -> PyResult<Self> {
        let lacking = || UnsupportedError::new_err(format!("{class} has no DLPack 1 table"));
        let capsule = class.getattr("__dlpack_c_exchange_api__").map_err(|_| lacking())?;
        let capsule = capsule.cast::<PyCapsule>().map_err(|_| lacking())?;
        let table = capsule.pointer_checked(Some(c"dlpack_exchange_api"))?.cast::<Table>().as_ptr();
        // SAFETY: a capsule of this name holds a table that lasts as long as the process. Each
        // starts with its version, and those of version 1 have these fields.
        let describe = unsafe { if (*table).version[0] == 1 { (*table).describe } else { None } };
        Ok(Self { class: class.clone().unbind(), describe: describe.ok_or_else(lacking)? })
    }

    /// `tensor` where it lies if that is in row-major order, and otherwise a copy.
    pub fn read<'py>(&self, tensor: Bound<'py, PyAny>) -> PyResult<Borrowed<'py>> {
        match self.if_row_major(&tensor)? {
            Some(borrowed) => Ok(borrowed),
            None => self.in_place(&tensor.call_method0(intern!(tensor.py(), "contiguous"))?),
        }
    }

    /// `tensor` where it lies, which must be in row-major order.
    pub fn in_place<'py>(&self, tensor: &Bound<'py, PyAny>) -> PyResult<Borrowed<'py>> {
        self.if_row_major(tensor)?.ok_or_else(|| InputError::new_err("a tensor is not contiguous"))
    }

    fn if_row_major<'py>(&self, tensor: &Bound<'py, PyAny>) -> PyResult<Option<Borrowed<'py>>> {
        let class = self.class.bind(tensor.py());
        if !tensor.get_type().is_subclass(class)? {
            return Err(InputError::new_err(format!("{} is no {class}", tensor.get_type())));
        }
        let mut description = MaybeUninit::uninit();
        // SAFETY: the tensor is of the table's class, the GIL is held, and success fills it in.
        let description = unsafe {
            if (self.describe)(tensor.as_ptr(), description.as_mut_ptr()) != 0 {
                return Err(PyErr::fetch(tensor.py()));
            }
            description.assume_init()
        };
        let Some(dtype) = description.dtype().filter(|_| description.device[0] == CPU) else {
            return Err(InputError::new_err("a tensor has an unsupported type or device"));
        };
        let per_axis = |list: *const i64| match description.rank {
            ..=0 => &[][..],
            _ if list.is_null() => &[],
            // SAFETY: the list has an entry for each axis, and lasts until Python code runs again.
            rank => unsafe { std::slice::from_raw_parts(list, rank as usize) },
        };
        let shape: Vec<_> = per_axis(description.shape).iter().map(|&x| x as usize).collect();
        let len = byte_count(dtype, &shape).map_err(exception)?;
        let mut step = 1_usize;
        for (&extent, &stride) in shape.iter().zip(per_axis(description.strides)).rev() {
            if len > 0 && extent > 1 && stride as usize != step {
                return Ok(None);
            }
            step = step.saturating_mul(extent);
        }
        if len > 0 && description.data.is_null() {
            return Err(InputError::new_err("a tensor has no memory"));
        }
        let data = description.data.wrapping_add(description.offset as usize);
        let data = if len == 0 { std::ptr::dangling_mut() } else { data };
        Ok(Some(Borrowed { _owner: tensor.clone(), dtype, shape, data, len }))
    }
}

/// A row-major tensor. As with any native code that lets go of the GIL, no other thread may write
/// to it or resize it while it is borrowed.
pub struct Borrowed<'py> {
    _owner: Bound<'py, PyAny>,
    dtype: DType,
    shape: Vec<usize>,
    data: *mut u8,
    len: usize,
}

impl Borrowed<'_> {
    pub fn as_input(&self) -> PyResult<RawInput<'_>> {
        // SAFETY: the owner keeps these bytes alive.
        let bytes = unsafe { std::slice::from_raw_parts(self.data, self.len) };
        RawInput::new(self.dtype, &self.shape, bytes).map_err(exception)
    }

    /// # Safety
    /// Nothing else refers to its memory.
    pub unsafe fn as_output(&mut self) -> PyResult<TensorViewMut<'_>> {
        // SAFETY: the owner keeps these bytes alive, and the caller vouches for the rest.
        let bytes = unsafe { std::slice::from_raw_parts_mut(self.data, self.len) };
        if self.dtype == DType::Bool {
            bytes.fill(0);
        }
        TensorViewMut::from_bytes(self.dtype, &self.shape, bytes).map_err(exception)
    }

    pub fn overlaps(&self, other: &Self) -> bool {
        let [own, other] = [self, other].map(|it| it.data.addr()..it.data.addr() + it.len);
        own.start.max(other.start) < own.end.min(other.end)
    }
}
