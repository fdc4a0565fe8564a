"""What graphc raises. The messages are those of the command line."""


class Error(Exception):
    """Any failure. One of exactly this class is a bug in graphc."""


class ModelError(Error):
    """The model is malformed, or its operators do not fit the shapes that they are given."""


class UnsupportedError(Error):
    """The model is well formed, but uses something that graphc lacks."""


class InputError(Error, ValueError):
    """The arrays or the options do not suit the model."""


class LimitError(Error):
    """A limit was reached, or memory ran out."""


class FileError(Error, OSError):
    """A file could not be read."""


class CancelledError(Error):
    """``RunOptions.terminate`` stopped the run."""
