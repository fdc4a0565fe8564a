//! The type of a tensor or a port. One struct is both `OrtTypeInfo` and `OrtTensorTypeAndShapeInfo`.

use std::collections::BTreeMap;
use std::ffi::{CStr, CString, c_char};

use graphc::{DType, Extent, Model, Port};

use crate::boundary::{Array, New, Out, c_string, release, slot};
use crate::status::{Code, Result, fail, invalid};
use crate::table::Api;

/// Of `ONNXType`.
pub const TENSOR: i32 = 1;

/// The numbers of `ONNXTensorElementDataType`.
const ELEMENT_TYPES: [(i32, DType); 13] = [
    (1, DType::F32),
    (2, DType::U8),
    (3, DType::I8),
    (4, DType::U16),
    (5, DType::I16),
    (6, DType::I32),
    (7, DType::I64),
    (9, DType::Bool),
    (10, DType::F16),
    (11, DType::F64),
    (12, DType::U32),
    (13, DType::U64),
    (16, DType::BF16),
];

pub fn dtype_of(number: i32) -> Result<DType> {
    match ELEMENT_TYPES.iter().find(|(own, _)| *own == number) {
        Some(&(_, dtype)) => Ok(dtype),
        None => fail(Code::NotImplemented, format!("graphc has no element type {number}")),
    }
}

/// 0 means that the type is not known.
pub fn number_of(dtype: Option<DType>) -> i32 {
    ELEMENT_TYPES.iter().find(|(_, own)| Some(*own) == dtype).map_or(0, |(number, _)| *number)
}

#[derive(Default)]
pub struct TypeInfo {
    element_type: i32,
    has_shape: bool,
    /// -1 stands for any size.
    dims: Vec<i64>,
    names: Vec<CString>,
}

impl TypeInfo {
    pub fn of_tensor(dtype: DType, dims: &[i64]) -> Self {
        let (dims, names) = (dims.to_vec(), vec![CString::default(); dims.len()]);
        Self { element_type: number_of(Some(dtype)), has_shape: true, dims, names }
    }

    /// The dimensions that `sizes` names are shown with that size.
    pub fn of_port(model: &Model, port: &Port, sizes: &BTreeMap<String, i64>) -> Self {
        let axis = |extent: &Extent| match (extent, extent.to_string()) {
            (&Extent::Fixed(size), _) => (size as i64, CString::default()),
            (_, name) => match sizes.get(&name) {
                Some(&size) => (size, CString::default()),
                None => (-1, c_string(model.declared_name(&name))),
            },
        };
        let (dims, names) = port.shape.iter().flatten().map(axis).unzip();
        Self { element_type: number_of(port.dtype), has_shape: port.shape.is_some(), dims, names }
    }

    /// As in ONNX Runtime, it is -1 if some size is open.
    fn elements(&self) -> Result<usize> {
        if self.dims.iter().any(|&size| size < 0) {
            return Ok(usize::MAX);
        }
        let product = self.dims.iter().try_fold(1_usize, |n, &size| n.checked_mul(size as usize));
        product.map_or_else(|| invalid("the shape has too many elements"), Ok)
    }
}

pub fn fill(api: &mut Api) {
    api.GetOnnxTypeFromTypeInfo = slot(|_: &TypeInfo, out: Out<i32>| out.set(TENSOR));
    api.CastTypeInfoToTensorInfo = slot(|info: &TypeInfo, out: Out<*const TypeInfo>| out.set(info));
    api.CastTypeInfoToMapTypeInfo =
        slot(|_: &TypeInfo, out: Out<*const ()>| out.set(std::ptr::null()));
    api.CastTypeInfoToSequenceTypeInfo = api.CastTypeInfoToMapTypeInfo;
    api.CastTypeInfoToOptionalTypeInfo = api.CastTypeInfoToMapTypeInfo;
    api.ReleaseTypeInfo = release::<TypeInfo>();
    api.ReleaseTensorTypeAndShapeInfo = release::<TypeInfo>();

    api.GetTensorElementType = slot(|info: &TypeInfo, out: Out<i32>| out.set(info.element_type));
    api.TensorTypeAndShape_HasShape = slot(|info: &TypeInfo| info.has_shape);
    api.GetDimensionsCount = slot(|info: &TypeInfo, out: Out<usize>| out.set(info.dims.len()));
    api.GetDimensions =
        slot(|info: &TypeInfo, out: Array<i64>, len| out.fill(len, info.dims.iter().copied()));
    api.GetSymbolicDimensions = slot(|info: &TypeInfo, out: Array<*const c_char>, len| {
        out.fill(len, info.names.iter().map(|name| name.as_ptr()))
    });
    api.GetTensorShapeElementCount =
        slot(|info: &TypeInfo, out: Out<usize>| out.set(info.elements()?));

    api.CreateTensorTypeAndShapeInfo = slot(|out: New<TypeInfo>| out.give(TypeInfo::default()));
    api.SetTensorElementType = slot(|info: &mut TypeInfo, number: i32| -> Result {
        info.element_type = number;
        Ok(())
    });
    api.SetDimensions = slot(|info: &mut TypeInfo, dims: Array<i64>, len| -> Result {
        (info.dims, info.has_shape) = (dims.slice(len)?.to_vec(), true);
        info.names.resize(len, CString::default());
        Ok(())
    });
    api.SetSymbolicDimensions =
        slot(|info: &mut TypeInfo, names: Array<*mut c_char>, len| -> Result {
            info.names = names.each::<&CStr>(len)?.into_iter().map(CStr::to_owned).collect();
            info.dims.resize(len.max(info.dims.len()), -1);
            info.names.resize(info.dims.len(), CString::default());
            Ok(())
        });
}
