"""Where the external data that a model names may lie."""

import os
from dataclasses import dataclass, field
from pathlib import Path, PureWindowsPath

from graphkiln.base.errors import ModelError


def locate_external_data(location: str, model: Path | None) -> Path:
    """The file that a model names. A model is untrusted, so it may name only what lies in its own folder."""
    if model is None:
        raise ModelError(
            f"its data is in the external file {location!r}, which a model in memory cannot locate. Pass its path."
        )
    # Windows' rules know both separators, and so catch the paths of both systems.
    written = PureWindowsPath(location)
    if not written.anchor and ".." not in written.parts:
        real, folder = (Path(os.path.realpath(path)) for path in (model.parent / location, model.parent))
        if real.is_relative_to(folder) or _is_cached_blob(real, folder):
            return real
    raise ModelError(f"the external data {location!r} must be a relative path that stays inside the model's folder")


def _is_cached_blob(real: Path, folder: Path) -> bool:
    """In a Hugging Face cache, what lies under REPO/snapshots links into REPO/blobs, or on into a shared store.

    Both paths are free of links, so a `blobs` that is itself a link leads nowhere.
    """
    for repository in (path.parent for path in folder.parents if path.name == "snapshots"):
        store = repository.parent / "blobs"
        shared = real.parent.parent == store and (store / ".huggingface-shared-blobs").is_file()
        if shared or real.parent == repository / "blobs":
            return True
    return False


@dataclass(frozen=True, eq=False)
class Serialised:
    """The bytes of an ONNX model. Its external data, if it may have any, lies where it would for a file at `path`."""

    data: bytes
    path: Path | None = None
    # The hash of each piece that the compile cache has needed, by its start.
    digests: dict[int, bytes] = field(default_factory=dict)

    def __len__(self) -> int:
        return len(self.data)

    def __getitem__(self, piece: slice) -> memoryview:
        return memoryview(self.data)[piece]
