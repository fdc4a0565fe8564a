//! NumPy arrays as tensors and back, without copies.

use graphc::{DType, Tensor, TensorView, bf16, f16};
use numpy::ndarray::ArrayViewD;
use numpy::npyffi::_PyArray_GET_ITEM_DATA;
use numpy::{PyArray, PyArrayDescr, PyArrayDescrMethods, PyUntypedArray, PyUntypedArrayMethods};
use pyo3::prelude::*;

use crate::reports::{InputError, UnsupportedError, exception};

/// Calls a generic function with the Rust type of a dtype.
macro_rules! with_element {
    ($dtype:expr, $function:ident $arguments:tt) => {
        with_element!(@ $dtype, $function $arguments, Bool bool, U8 u8, U16 u16, U32 u32, U64 u64,
            I8 i8, I16 i16, I32 i32, I64 i64, F16 f16, BF16 bf16, F32 f32, F64 f64)
    };
    (@ $dtype:expr, $function:ident $arguments:tt, $($name:ident $type:ty),*) => {
        match $dtype {
            $(DType::$name => $function::<$type> $arguments,)*
            other => Err(UnsupportedError::new_err(format!("NumPy has no type for {other}"))),
        }
    };
}

fn dtype_of(description: &Bound<PyArrayDescr>) -> Option<DType> {
    Some(match (description.kind(), description.itemsize()) {
        (b'b', 1) => DType::Bool,
        (b'u', 1) => DType::U8,
        (b'u', 2) => DType::U16,
        (b'u', 4) => DType::U32,
        (b'u', 8) => DType::U64,
        (b'i', 1) => DType::I8,
        (b'i', 2) => DType::I16,
        (b'i', 4) => DType::I32,
        (b'i', 8) => DType::I64,
        (b'f', 2) => DType::F16,
        (b'f', 4) => DType::F32,
        (b'f', 8) => DType::F64,
        (_, 2) if description.getattr("name").is_ok_and(|name| name.to_string() == "bfloat16") => {
            DType::BF16
        }
        _ => return None,
    })
}

/// An array whose elements lie as a tensor's do.
pub struct Input<'py> {
    array: Bound<'py, PyUntypedArray>,
    dtype: DType,
    /// A copy, since Python can reshape an array in place.
    shape: Vec<usize>,
}

impl<'py> Input<'py> {
    /// Takes `value` as it is if it can, and otherwise what `convert(name, value)` makes of it.
    pub fn new(
        name: &str,
        value: Bound<'py, PyAny>,
        convert: &Bound<'py, PyAny>,
    ) -> PyResult<Self> {
        if let Some(input) = Self::as_it_is(&value) {
            return Ok(input);
        }
        let array = convert.call1((name, value))?;
        let Some(input) = Self::as_it_is(&array) else {
            let dtype = array.getattr("dtype")?;
            return Err(InputError::new_err(format!(
                "input {name:?} has the unsupported type {dtype}"
            )));
        };
        Ok(input)
    }

    fn as_it_is(value: &Bound<'py, PyAny>) -> Option<Self> {
        let array = value.cast::<PyUntypedArray>().ok()?;
        let description = array.dtype();
        let input = Self {
            array: array.clone(),
            dtype: dtype_of(&description)?,
            shape: array.shape().to_vec(),
        };
        let is_plain = array.is_c_contiguous()
            && description.is_native_byteorder() != Some(false)
            && input.data().addr().is_multiple_of(input.dtype.size());
        // SAFETY: the array is contiguous, its elements are single bytes, and any byte is a `u8`.
        let has_only_truths = || unsafe { input.elements::<u8>() }.iter().all(|&byte| byte <= 1);
        (is_plain && (input.dtype != DType::Bool || has_only_truths())).then_some(input)
    }

    fn data(&self) -> *const u8 {
        // SAFETY: the array is alive.
        unsafe { (*_PyArray_GET_ITEM_DATA(self.array.as_array_ptr())).data.cast_const().cast() }
    }

    /// # Safety
    /// The array is contiguous and aligned, and its elements are valid `T`s.
    unsafe fn elements<T>(&self) -> &[T] {
        match self.shape.iter().product() {
            0 => &[],
            // SAFETY: NumPy keeps the memory of an array that is referred to. As with any native
            // code that lets go of the GIL, no other thread may write to it meanwhile.
            count => unsafe { std::slice::from_raw_parts(self.data().cast(), count) },
        }
    }

    pub fn view(&self) -> PyResult<TensorView<'_>> {
        fn view<'a, T: graphc::Element>(input: &'a Input) -> PyResult<TensorView<'a>> {
            // SAFETY: `as_it_is` checked the layout and the elements, whose type is `T`.
            TensorView::new(&input.shape, unsafe { input.elements::<T>() }).map_err(exception)
        }
        with_element!(self.dtype, view(self))
    }
}

/// Keeps an array's memory alive.
#[pyclass(frozen)]
struct Owner(#[expect(dead_code)] Tensor);

/// A writable array that takes over `tensor`.
pub fn to_array(py: Python, tensor: Tensor) -> PyResult<Bound<PyAny>> {
    /// NumPy 1 has no more.
    const MOST_AXES: usize = 32;

    fn adopt<T: graphc::Element + numpy::Element>(
        py: Python,
        mut tensor: Tensor,
    ) -> PyResult<Bound<PyAny>> {
        let data = tensor.as_mut_slice::<T>().map_err(exception)?.as_mut_ptr();
        // SAFETY: the elements have this shape, and are on the heap, where moving the tensor leaves
        // them. Nothing else refers to them, and the owner outlives the array.
        unsafe {
            let elements = ArrayViewD::from_shape_ptr(tensor.shape(), data);
            let owner = Bound::new(py, Owner(tensor))?;
            Ok(PyArray::borrow_from_array(&elements, owner.into_any()).into_any())
        }
    }
    if tensor.shape().len() > MOST_AXES {
        return Err(UnsupportedError::new_err(format!("an array has at most {MOST_AXES} axes")));
    }
    if tensor.dtype() == DType::BF16 && py.import("ml_dtypes").is_err() {
        return Err(UnsupportedError::new_err("a bf16 result needs the package ml_dtypes"));
    }
    with_element!(tensor.dtype(), adopt(py, tensor))
}
