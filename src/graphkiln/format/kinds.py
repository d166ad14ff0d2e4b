"""Saying what a file is when it is not what its user took it for."""

import os
import re
from enum import Enum

from graphkiln.base.errors import FileError
from graphkiln.runtime.platform.files import open_to_read

# Enough of a file to tell its kind.
HEAD_BYTES = 512
_TEXT = rb"(?:\xef\xbb\xbf)?\s*"
_ZIP = rb"PK\x03\x04"
_EXPORT = "Export the model to ONNX, or with torch.export."


class Kind(Enum):
    """A kind of file: its name, a pattern for its start, and what to do with one. The first that matches counts."""

    KILN = "a .kiln file", rb"\x89KILN", "Open it with graphkiln.load or `graphkiln run`."
    # It starts with a length, whose low bytes may look like anything.
    SAFETENSORS = (
        "a safetensors file",
        rb".{4}\0{4}\{",
        "It has weights and no graph. If they are a language model's, give its folder to `graphkiln compile` or "
        "graphkiln.compile_language_model. Executor.load_checkpoint reads a checkpoint.",
    )
    LFS = "a Git LFS pointer", _TEXT + rb"version https://git-lfs", "Fetch the real file with `git lfs pull`."
    HTML = "an HTML page", _TEXT + rb"(?i:<(!doctype|!--|html|head|body))", "Download the raw file."
    XML = "an XML document", _TEXT + rb"<\?xml", "If a server sent it in place of the file, download that again."
    PICKLE = "a pickled checkpoint", rb"\x80[\x02-\x05]", f"Pickles can run code, and are never loaded. {_EXPORT}"
    TORCH = "a pickled PyTorch checkpoint, in a zip archive", _ZIP + rb".{26}[^/]*/data\.pkl", _EXPORT
    PT2 = (
        "an exported PyTorch program",
        _ZIP + rb".{26}[^/]*/(archive_format|data/(weights|constants|sample_inputs)/|models/)",
        "`graphkiln compile` takes it, with the suffix .pt2.",
    )
    NPZ = "an .npz file", _ZIP + rb".{26}[^\0]*\.npy", "Give it as --input FILE.npz."
    ZIP = "a zip archive", _ZIP, "Unpack it first."
    NPY = "an .npy file", rb"\x93NUMPY", "Give it as --input NAME=FILE."
    GGUF = "a GGUF file", rb"GGUF[\0-\x09]\0\0", "graphkiln.compile_language_model and `graphkiln chat` take it."
    HDF5 = "an HDF5 file, such as Keras writes", rb"\x89HDF", "Export the model to ONNX."
    TFLITE = "a TensorFlow Lite model", rb".{4}TFL3", "Convert it to ONNX."
    PACKED = "a compressed file", rb"\x1f\x8b\x08|\xfd7zXZ\0|\x28\xb5\x2f\xfd|BZh\d1AY", "Unpack it first."
    PICTURE = "a picture", rb"\x89PNG|\xff\xd8\xff", "It can be the input of a model that has an image input."
    # MindIR starts with its version as a string, and ONNX with its version as a number.
    MINDIR = (
        "a MindIR model",
        rb"\x0a[\x01-\x08][\d.]+[\x12\x3a]",
        "`graphkiln compile` takes it, with the suffix .mindir.",
    )
    ONNX = (
        "an ONNX model",
        rb"\x08[\x01-\x7f][\x12\x1a\x22\x28\x32\x3a\x42]",
        "`graphkiln compile` takes it, with the suffix .onnx.",
    )
    SCHEDULES = "a file of schedules", _TEXT + rb'\{\s*("version":\s*\d+,\s*)?"schedules"', "Give it as schedules=."
    JSON = "a JSON document", _TEXT + rb'\{\s*"', "Check the path."
    AIPP = "an AIPP configuration", _TEXT + rb"(#[^\n]*\n\s*)*aipp_op\s*\{", "Give it as image_inputs= or --aipp."
    CSV = "a table of buffers", _TEXT + rb"(id|buffer|buffer_id),(lower|start|begin),", "Give it to `graphkiln plan`."

    def __init__(self, title: str, pattern: bytes, advice: str) -> None:
        self.title, self.pattern, self.advice = title, pattern, advice


# These overlap, so a reader of one takes the others too, and goes on to say what is wrong inside.
_ALIKE = {
    Kind.SCHEDULES: (Kind.JSON,),
    Kind.NPZ: (Kind.ZIP,),
    Kind.PT2: (Kind.ZIP, Kind.TORCH),
}


def identify(data: bytes) -> Kind | None:
    return next((kind for kind in Kind if re.match(kind.pattern, data[:HEAD_BYTES], re.DOTALL)), None)


def impostor(data: bytes, wanted: Kind) -> str | None:
    """If a file that starts so is known to be something else, words that follow "NAME is" and say what."""
    if (found := identify(data)) is None or found is wanted or found in _ALIKE.get(wanted, ()):
        return None
    return f"not {wanted.title} but {found.title}. {found.advice}"


def read_file(path: str | os.PathLike[str], wanted: Kind) -> bytes:
    """All the bytes of a file or a pipe, unless they are of another kind."""
    try:
        with open_to_read(path, pipes=True) as file:
            # A model given by mistake may be far too large to read.
            if problem := impostor(head := file.read(HEAD_BYTES), wanted):
                raise FileError(f"{path} is {problem}")
            return head + file.read()
    except OSError as error:
        raise FileError(f"cannot read {path}: {error.strerror or error}") from error
    except MemoryError:
        raise FileError(f"cannot read {path}: it does not fit in memory") from None
