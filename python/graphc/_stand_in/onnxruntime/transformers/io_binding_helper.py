"""Translating the types of a session's ports."""

from __future__ import annotations

from importlib import import_module
from typing import Any

from graphc import InferenceSession
from graphc._types import element_type
from graphc._values import dtype_of


def _types(session: InferenceSession) -> dict[str, str]:
    return {port.name: port.type for port in session.get_inputs() + session.get_outputs()}


def _numpy_type(kind: Any) -> Any:
    return dtype_of(kind).type


def _torch_type(kind: Any) -> Any:
    return getattr(import_module("torch"), element_type(kind).numpy)


class TypeHelper:
    ort_type_to_numpy_type = staticmethod(_numpy_type)
    ort_type_to_torch_type = numpy_type_to_torch_type = staticmethod(_torch_type)

    @staticmethod
    def ort_type_to_onnx_type(ort_type: str) -> int:
        return element_type(ort_type).number

    @staticmethod
    def torch_type_to_numpy_type(torch_type: Any) -> Any:
        return _numpy_type(str(torch_type).removeprefix("torch."))

    @staticmethod
    def get_input_type(ort_session: InferenceSession, name: str) -> str:
        return _types(ort_session)[name]

    get_output_type = get_input_type

    @staticmethod
    def get_io_numpy_type_map(ort_session: InferenceSession) -> dict[str, Any]:
        return {name: _numpy_type(kind) for name, kind in _types(ort_session).items()}

    @staticmethod
    def get_io_torch_type_map(ort_session: InferenceSession) -> dict[str, Any]:
        return {name: _torch_type(kind) for name, kind in _types(ort_session).items()}

    @staticmethod
    def get_io_onnx_type_map(ort_session: InferenceSession) -> dict[str, int]:
        return {name: element_type(kind).number for name, kind in _types(ort_session).items()}
