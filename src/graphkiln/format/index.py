"""The index of a .kiln file: the JSON that describes the model, and says where its code and weights lie."""

import json
from collections.abc import Sequence

from graphkiln.base.errors import FileError
from graphkiln.base.records import record
from graphkiln.format.description import Description
from graphkiln.format.encoding import ADVICE, decode, encode


@record
class StoredImage:
    size: int
    entries: dict[str, int]
    functions: Sequence[tuple[int, int, str]]


@record
class StoredWeight:
    """With no `offset`, it is in the weight folder."""

    key: str
    offset: int | None
    size: int
    checksum: int


@record
class Index:
    description: Description
    images: tuple[StoredImage, ...]
    weights: tuple[StoredWeight, ...]
    # Relative to the file.
    weight_folder: str | None


def encode_index(index: Index) -> bytes:
    return json.dumps(encode(index), separators=(",", ":")).encode()


def decode_index(text: bytes, code_bytes: int, weight_bytes: int) -> Index:
    """The index of a file whose other parts have these lengths."""
    try:
        index: Index = decode(Index, json.loads(text))
    except (ValueError, RecursionError):
        raise FileError(f"it cannot be parsed as JSON. {ADVICE}") from None
    if problem := _inconsistency(index, code_bytes, weight_bytes):
        raise FileError(f"{problem}. {ADVICE}")
    return index


def _inconsistency(index: Index, code_bytes: int, weight_bytes: int) -> str | None:
    description, variants = index.description, index.description.variants
    if not variants or len(variants) != len(index.images) or sum(image.size for image in index.images) != code_bytes:
        return "its variants, its images and the file's code do not agree"
    for variant, image in zip(variants, index.images):
        for entry in ("main", "worker", *["fit"] * bool(description.variables), *["assist"] * (variant.streams > 1)):
            if not 0 <= image.entries.get(entry, -1) < image.size:
                return f"an image lacks the entry {entry!r}"
    for weight in index.weights:
        # A key is used as the name of a file, so it must not be a path.
        if len(weight.key) != 64 or weight.key.strip("0123456789abcdef"):
            return f"the key {weight.key[:80]!r} of a weight is not a SHA-256"
        if weight.size < 0 or (weight.offset is not None and not 0 <= weight.offset <= weight_bytes - weight.size):
            return f"the weight {weight.key} lies outside the file"
    if any(not 0 <= n < len(index.weights) for v in variants for n in (*v.weights, *description.tables)):
        return "it uses a weight that it does not list"
    return None
