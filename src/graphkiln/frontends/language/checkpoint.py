"""A language model as either source gives it: with the settings and tensor names that transformers uses."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any, TypeAlias, TypeVar

from graphkiln.base.dtypes import Array
from graphkiln.base.errors import ModelError, UnsupportedError
from graphkiln.format.language import Sampling
from graphkiln.ops.nn.block_formats import BlockMatrix

T = TypeVar("T")
# Floats are a view of the mapped file, in transformers' layout. A BlockMatrix always has a row for each output.
Stored: TypeAlias = Array | BlockMatrix
LARGEST = 1 << 24


@dataclass(frozen=True)
class Settings:
    """A config.json. A setting that is null counts as one that is left out."""

    entries: Mapping[str, Any]

    def size(self, name: str, default: int | None = None, least: int = 1) -> int:
        if not least <= (value := self._typed(name, default, (int, float), "a whole number")) <= LARGEST or value % 1:
            raise ModelError(f"the setting {name!r} must be a whole number from {least} to {LARGEST:,}, not {value}")
        return int(value)

    def number(self, name: str, default: float | None = None) -> float:
        if not 0 <= (value := self._typed(name, default, (int, float), "a number")) < 1e30:
            raise ModelError(f"the setting {name!r} cannot be {value}")
        return float(value)

    def positive(self, name: str, default: float | None = None) -> float:
        if (value := self.number(name, default)) < 1e-30:
            raise ModelError(f"the setting {name!r} cannot be {value}")
        return value

    def items(self, name: str, kind: type[T], count: int | None = None, default: list[T] | None = None) -> list[T]:
        """A list, of so many entries if `count` is given. Whole numbers pass for floats."""
        values: list[T] = self._typed(name, default, (list,), "a list")
        if count not in (None, len(values)):
            raise ModelError(f"the setting {name!r} must have {count} entries, not {len(values)}")
        if wrong := [x for x in values if not isinstance(x, (int, float) if kind is float else kind)]:
            raise ModelError(f"the setting {name!r} cannot hold {wrong[0]!r:.80}")
        return values

    def flag(self, name: str, default: bool) -> bool:
        return bool(self._typed(name, default, (bool, int), "true or false"))

    def choice(self, name: str, choices: Mapping[str, T], default: str | None = None) -> T:
        if (value := self._typed(name, default, (str,), "a string")) not in choices:
            raise UnsupportedError(f"the setting {name}={value!r} is not supported. It may be {', '.join(choices)}.")
        return choices[value]

    def section(self, name: str) -> "Settings":
        return Settings(self._typed(name, {}, (dict,), "an object"))

    def has(self, name: str) -> bool:
        return self.entries.get(name) is not None

    def require(self, **usual: object) -> None:
        """Refuse any other value of settings that would change the model, and that we do not follow."""
        for name, value in usual.items():
            if self.has(name) and self.entries[name] != value:
                raise UnsupportedError(f"the setting {name}={self.entries[name]!r:.80} is not supported")

    def _typed(self, name: str, default: object, kinds: tuple[type, ...], wanted: str) -> Any:
        if (value := self.entries[name] if self.has(name) else default) is None:
            raise ModelError(f"the setting {name!r} is missing")
        if type(value) not in kinds:
            raise ModelError(f"the setting {name!r} must be {wanted}, not {value!r:.80}")
        return value


@dataclass(frozen=True)
class Checkpoint:
    """Each of `tensors` is read when it is called, so that one at a time is in memory."""

    settings: Settings
    tensors: Mapping[str, Callable[[], Stored]]
    # The text of a tokenizer.json, if there is one.
    tokenizer: bytes | None = None
    end_ids: tuple[int, ...] = ()
    sampling: Sampling = field(default_factory=Sampling)
    chat_template: str | None = None
    special_tokens: Mapping[str, str] = field(default_factory=dict)
    # Whether any of its matrices is block-scaled.
    is_quantised: bool = False
