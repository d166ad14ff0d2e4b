"""Schedules: the order of a fused group's loops, as a value and as JSON."""

import json
import os
from collections import Counter
from collections.abc import Mapping
from dataclasses import dataclass
from functools import partial
from typing import Any

from graphkiln.base.calls import explain_calls
from graphkiln.base.errors import OptionError, suggest
from graphkiln.format.kinds import Kind, read_file

VERSION = 1


@explain_calls
@dataclass(frozen=True)
class Schedule:
    """A group's axes from the outermost loop to the innermost, and the axis at which its tiles are cut.

    With no `tile`, the compiler chooses.
    """

    group: str
    order: tuple[str, ...]
    tile: str | None = None

    def __post_init__(self) -> None:
        if not isinstance(self.order, list | tuple) or not all(isinstance(name, str) for name in self.order):
            raise OptionError(f"the order of group {self.group!r} must be a list of axis names, not {self.order!r}")
        if not isinstance(self.group, str) or not isinstance(self.tile, str | None):
            raise OptionError(f"a schedule's group and tile are names, not {self.group!r} and {self.tile!r}")
        object.__setattr__(self, "order", tuple(self.order))

    def __str__(self) -> str:
        loops = (f"{name} (tiled)" if name == self.tile else name for name in self.order)
        return f"{self.group}: {' > '.join(loops) or 'no loops'}"

    def to_json(self) -> str:
        return json.dumps({"group": self.group, "order": self.order, "tile": self.tile})

    @staticmethod
    def from_json(text: str) -> "Schedule":
        if not isinstance(text, str | bytes):
            raise OptionError(f"from_json takes text, not {type(text).__name__}")
        return _schedule(_parse(text, "the schedule"))


def schedules_to_json(schedules: tuple[Schedule, ...]) -> str:
    lines = ",\n".join(f"  {schedule.to_json()}" for schedule in schedules)
    return f'{{"version": {VERSION}, "schedules": [\n{lines}\n]}}\n'


def read_schedules(source: Any) -> dict[str, Schedule]:
    """By group, from a path, a list of schedules or of their JSON objects, or a mapping from group to order."""
    if isinstance(source, str | os.PathLike):
        source = _parse(read_file(source, Kind.SCHEDULES), os.fspath(source))
    if isinstance(source, Mapping) and "schedules" in source:
        if (version := source.get("version", VERSION)) != VERSION:
            advice = " Upgrade graphkiln." * (isinstance(version, int) and version > VERSION)
            raise OptionError(
                f"the schedules have version {version!r}, and this graphkiln reads the number {VERSION}.{advice}"
            )
        source = source["schedules"]
    if isinstance(source, Schedule) or (isinstance(source, Mapping) and "order" in source):
        source = [source]
    if isinstance(source, Mapping):
        source = [_under(group, entry) for group, entry in source.items()]
    if not isinstance(source, list | tuple):
        raise OptionError(f"schedules= takes a path or a list of schedules, not {type(source).__name__}")
    found: dict[str, Schedule] = {}
    for schedule in map(_schedule, source):
        if found.setdefault(schedule.group, schedule) != schedule:
            raise OptionError(f"group {schedule.group!r} has two schedules")
    return found


def _under(group: str, entry: Any) -> Any:
    if isinstance(entry, Schedule):
        return Schedule(group, entry.order, entry.tile)
    return {**entry, "group": group} if isinstance(entry, Mapping) else {"group": group, "order": entry}


def _parse(text: str | bytes, subject: str) -> Any:
    try:
        return json.loads(text, object_pairs_hook=partial(_without_repeats, subject))
    except json.JSONDecodeError as error:
        if not error.doc.strip():
            raise OptionError(f"{subject} is empty. `graphkiln inspect --save-schedules` writes one to edit.") from None
        found = repr(error.doc[error.pos :].splitlines()[0][:40]) if error.doc[error.pos :] else "the end"
        raise OptionError(f"{subject} is not valid JSON: {error}, at {found}") from None
    except (ValueError, RecursionError) as error:
        raise OptionError(f"{subject} is not valid JSON: {error}") from None


def _without_repeats(subject: str, pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    """JSON would keep the last of two equal keys, and drop an edit without a word."""
    for key, count in Counter(key for key, _ in pairs).items():
        if count > 1:
            raise OptionError(f"{subject} has the key {key!r} twice in one object")
    return dict(pairs)


def _schedule(entry: Any) -> Schedule:
    if isinstance(entry, Schedule):
        return entry
    for key in entry if isinstance(entry, Mapping) else ():
        if key not in (keys := ("group", "order", "tile")):
            raise OptionError(f"a schedule has no key {key!r}. {suggest(key, keys)}")
    if not isinstance(entry, Mapping) or not {"group", "order"} <= entry.keys():
        raise OptionError(f'a schedule is an object with "group" and "order", not {entry!r}')
    return Schedule(**entry)
