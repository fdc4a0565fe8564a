"""Inputs and outputs that are bound to the caller's memory."""

from __future__ import annotations

import ctypes
import math
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

import numpy as np
from numpy.typing import DTypeLike, NDArray

from ._errors import InputError
from ._options import RunOptions
from ._values import OrtValue, check_device, dtype_of, overwrite

if TYPE_CHECKING:
    from ._members import Session


def _array_at(address: int, element_type: int | DTypeLike, shape: Sequence[int]) -> NDArray[Any]:
    dtype, shape = dtype_of(element_type), tuple(map(int, shape))
    if any(extent < 0 for extent in shape):
        raise InputError(f"{list(shape)} is no shape")
    size = math.prod(shape) * dtype.itemsize
    if size == 0:
        return np.empty(shape, dtype)
    if not address:
        raise InputError("the buffer's address is null")
    return np.frombuffer((ctypes.c_byte * size).from_address(address), dtype).reshape(shape)


class IOBinding:
    """The inputs and outputs of :meth:`InferenceSession.run_with_iobinding`.

    A run reads its inputs where they lie, and copies its results into the bound outputs as it ends.
    So an input and an output may share a buffer.
    """

    def __init__(self, session: Session) -> None:
        self._inputs: dict[str, Any] = {}
        # `None` stands for an output that each run allocates.
        self._outputs: dict[str, OrtValue | None] = {}
        self._results: list[OrtValue] = []

    def bind_cpu_input(self, name: str, arr_on_cpu: NDArray[Any]) -> None:
        """Have each run read this array."""
        self._inputs[name] = arr_on_cpu

    def bind_ortvalue_input(self, name: str, ortvalue: OrtValue) -> None:
        """Have each run read this value."""
        self._inputs[name] = ortvalue.numpy()

    def bind_input(
        self,
        name: str,
        device_type: str,
        device_id: int,
        element_type: int | DTypeLike,
        shape: Sequence[int],
        buffer_ptr: int,
    ) -> None:
        """Have each run read the memory at this address, which the caller keeps alive."""
        check_device(device_type)
        self._inputs[name] = _array_at(buffer_ptr, element_type, shape)

    def bind_output(
        self,
        name: str,
        device_type: str = "cpu",
        device_id: int = 0,
        element_type: int | DTypeLike | None = None,
        shape: Sequence[int] | None = None,
        buffer_ptr: int | None = None,
    ) -> None:
        """Have each run write to the memory at this address, or else to a new value."""
        check_device(device_type)
        if buffer_ptr is None:
            self._outputs[name] = None
        elif element_type is None or shape is None:
            raise InputError(f'the buffer of output "{name}" needs an element type and a shape')
        else:
            self._outputs[name] = OrtValue(_array_at(buffer_ptr, element_type, shape))

    def bind_ortvalue_output(self, name: str, ortvalue: OrtValue) -> None:
        """Have each run write to this value."""
        self._outputs[name] = ortvalue

    def get_outputs(self) -> list[OrtValue]:
        """The results of the last run, in the order in which their names were first bound."""
        return list(self._results)

    def copy_outputs_to_cpu(self) -> list[NDArray[Any]]:
        """Copies of :meth:`get_outputs`."""
        return [value.numpy().copy() for value in self._results]

    def clear_binding_inputs(self) -> None:
        self._inputs.clear()

    def clear_binding_outputs(self) -> None:
        self._outputs.clear()
        self._results = []

    def synchronize_inputs(self) -> None:
        """Do nothing: the CPU has no queue to wait for."""

    def synchronize_outputs(self) -> None:
        """Do nothing: the CPU has no queue to wait for."""

    def _run(self, session: Session, options: RunOptions | None) -> None:
        if not self._outputs:
            raise InputError("no output is bound")
        arrays = session._graphc_run(list(self._outputs), self._inputs, options)
        results = []
        for (name, bound), array in zip(self._outputs.items(), arrays, strict=True):
            if bound is not None:
                overwrite(bound.numpy(), array, f'output "{name}"')
            results.append(bound or OrtValue(array))
        self._results = results
