"""ONNX Runtime's tensors, which here are NumPy arrays."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.typing import DTypeLike, NDArray

from ._errors import InputError, UnsupportedError
from ._types import element_type, numpy_type, tensor_type


def check_device(device_type: str) -> None:
    if device_type != "cpu":
        raise UnsupportedError(f'graphc has no memory on the device "{device_type}", only on "cpu"')


def dtype_of(given: int | DTypeLike) -> Any:
    return numpy_type(element_type(given).own)


def overwrite(target: NDArray[Any], source: NDArray[Any], what: str) -> None:
    """Copy `source` into `target`, without broadcasting or converting it."""
    if (target.dtype, target.shape) != (source.dtype, source.shape):
        given, held = (f"{array.dtype}{list(array.shape)}" for array in (source, target))
        raise InputError(f"{what} is {given}, but its buffer is {held}")
    if not target.flags.writeable:
        raise InputError(f"the buffer for {what} is read-only")
    np.copyto(target, source)


class OrtValue:
    """A tensor. It shares its memory with the array that it was made from, if that is dense."""

    def __init__(self, array: NDArray[Any]) -> None:
        self._type = element_type(array.dtype)
        self._array = np.require(array, array.dtype.newbyteorder("="), "C")

    @classmethod
    def ortvalue_from_numpy(
        cls,
        numpy_obj: NDArray[Any],
        device_type: str = "cpu",
        device_id: int = 0,
        vendor_id: int = -1,
    ) -> OrtValue:
        """A value in the array's memory."""
        check_device(device_type)
        return cls(numpy_obj)

    @classmethod
    def ortvalue_from_numpy_with_onnx_type(
        cls, data: NDArray[Any], onnx_element_type: int
    ) -> OrtValue:
        """The array's bits as another type of the same size, such as bf16."""
        dtype = dtype_of(onnx_element_type)
        if dtype.itemsize != data.itemsize:
            raise InputError(f"{data.dtype} and {dtype} differ in size")
        return cls(data.view(dtype))

    @classmethod
    def ortvalue_from_shape_and_type(
        cls,
        shape: Sequence[int],
        element_type: int | DTypeLike,
        device_type: str = "cpu",
        device_id: int = 0,
        vendor_id: int = -1,
        memory_info: object = None,
    ) -> OrtValue:
        """Zeros."""
        check_device(device_type)
        return cls(np.zeros(tuple(shape), dtype_of(element_type)))

    @classmethod
    def from_dlpack(cls, data: Any) -> OrtValue:
        """A value in the memory of another library's tensor."""
        return cls(np.from_dlpack(data))

    def numpy(self) -> NDArray[Any]:
        """An array in the value's memory."""
        return self._array.view()

    def update_inplace(self, data: NDArray[Any] | OrtValue) -> None:
        """Overwrite the elements with others of the same type and shape."""
        overwrite(self._array, np.asarray(data), "the update")

    def __array__(self, dtype: DTypeLike | None = None, copy: bool | None = None) -> NDArray[Any]:
        return np.array(self._array, dtype) if copy else np.asarray(self.numpy(), dtype)

    def __dlpack__(self, **keywords: Any) -> Any:
        return self._array.__dlpack__(**keywords)

    def __dlpack_device__(self) -> Any:
        return self._array.__dlpack_device__()

    def data_ptr(self) -> int:
        return self._array.ctypes.data

    def shape(self) -> list[int]:
        return list(self._array.shape)

    def data_type(self) -> str:
        """Such as ``"tensor(float)"``."""
        return tensor_type(self._type.own)

    def element_type(self) -> int:
        """The type's number in ``onnx.TensorProto``."""
        return self._type.number

    def tensor_size_in_bytes(self) -> int:
        return self._array.nbytes

    def device_name(self) -> str:
        return "cpu"

    def has_value(self) -> bool:
        return True

    def is_tensor(self) -> bool:
        return True

    def is_sparse_tensor(self) -> bool:
        return False

    def is_tensor_sequence(self) -> bool:
        return False
