"""ONNX Runtime's exceptions. Each catches the errors of graphc's that it would be raised for."""

import graphc

from ._pybind_state import *  # noqa: F403

Fail = RuntimeException = graphc.Error
InvalidArgument = graphc.InputError
InvalidGraph = InvalidProtobuf = graphc.ModelError
NoSuchFile = graphc.FileError
NotImplemented = graphc.UnsupportedError


class EPFail(graphc.Error):
    """It is never raised, since there is no other provider."""


EngineError = ModelLoaded = NoModel = NotFound = EPFail
