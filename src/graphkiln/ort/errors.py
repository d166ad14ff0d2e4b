"""ONNX Runtime's exception classes, which here are graphkiln's errors too."""

import os

from graphkiln.base.errors import FileError, InputError, KilnError, OptionError, RunError, UnsupportedError


class Fail(KilnError): ...


class InvalidArgument(KilnError): ...


class NoSuchFile(KilnError): ...


class NoModel(KilnError): ...


class EngineError(KilnError): ...


class RuntimeException(KilnError): ...


class InvalidProtobuf(KilnError): ...


class ModelLoaded(KilnError): ...


class NotImplemented(KilnError): ...


class InvalidGraph(KilnError): ...


class EPFail(KilnError): ...


class ModelLoadCanceled(KilnError): ...


class ModelRequiresCompilation(KilnError): ...


class NotFound(KilnError): ...


class DeviceReset(KilnError): ...


def translated(error: KilnError, path: str | None = None) -> KilnError:
    """The error as the class that ONNX Runtime raises for such a fault. `path` is that of a model being opened."""
    text = str(error)
    if type(error).__module__ == __name__:
        return error
    if isinstance(error, RunError):
        return InvalidArgument(text) if "index is out of range" in text else RuntimeException(text)
    if isinstance(error, InputError | OptionError):
        # Sizes that suit the inputs but not some node are found only when ONNX Runtime runs that node.
        return Fail(text) if text.startswith("node ") else InvalidArgument(text)
    if isinstance(error, UnsupportedError):
        return NotImplemented(text)
    if isinstance(error, FileError):
        return NoSuchFile(text) if path is not None and not os.path.exists(path) else Fail(text)
    if "cannot be parsed" in text or "not an ONNX model" in text:
        return InvalidProtobuf(text)
    return InvalidGraph(text)
