"""Running an ONNX model on any feed that it allows, by compiling a version of it for what each feed decides.

One version serves nearly every model. More are needed where a feed decides a rank or an axis, overrides a default, or
gives different sizes to axes of the same name. What a model turns out to need is kept in the cache, with its versions.
"""

import os
import threading
from collections.abc import Callable, Hashable, Iterator, Mapping
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import replace
from pathlib import Path
from typing import Any, TypeAlias

import numpy as np

from graphkiln.base.errors import FileError, InputError, KilnError, ModelError, RunError, UnsupportedError, suggest
from graphkiln.base.external_data import Serialised
from graphkiln.base.records import record
from graphkiln.compiler.cache import Entry, find_entry, open_caches
from graphkiln.compiler.entry import compile_with
from graphkiln.compiler.keys import File, key_of_source
from graphkiln.compiler.options import FeedOptions, Options
from graphkiln.format.description import Case, next_cases
from graphkiln.format.encoding import decode, encode
from graphkiln.format.interface import Argument, Interface
from graphkiln.runtime.core.compiled import package_of
from graphkiln.runtime.core.executor import Executor
from graphkiln.runtime.core.model import Model
from graphkiln.runtime.platform.files import open_to_read
from graphkiln.runtime.platform.forks import no_fork, renew_after_fork

Call: TypeAlias = Callable[[Executor, dict[str, Any]], dict[str, Any]]
# A feed whose deciding input never repeats must not fill the memory.
_MOST_VERSIONS = 64
# How many other cases to try for a run that fails without saying that its case is wrong.
_MOST_RETRIES = 4


@record
class _Needs:
    """What the compiler has asked to know of a feed: the values of some tensors, and perhaps all shapes."""

    values: tuple[str, ...] = ()
    shapes: bool = False
    # Whether it must know the length of each sequence.
    lengths: bool = False


@record
class _Note:
    interface: Interface
    needs: _Needs


@record
class _Version:
    model: Model
    cases: tuple[Case, ...]
    # Each run takes one of its own, so that runs overlap.
    idle: list[Executor]


class Specialiser:
    """`source` is a path, a `Serialised` or a ModelProto that nobody changes. Threads may share it."""

    def __init__(self, source: Any, options: Options, open_executor: Callable[[Model], Executor] = Executor) -> None:
        self._source, self._file, self._open_executor = source, None, open_executor
        if isinstance(source, str | os.PathLike):
            with suppress(OSError):  # The front end has the words for it.
                self._source, self._file = File(source), open_to_read(os.fspath(source))
        self._options = FeedOptions(**vars(options), cases={}, overridable=False)
        self._versions: dict[Hashable, _Version] = {}
        self.renew()
        renew_after_fork(self.renew)
        self._note = _note_on(self._source, self._options)
        self._inputs = {x.name: x for x in self.interface.inputs if x.name not in (options.constants or ())}
        self._required = {name for name, x in self._inputs.items() if not x.has_default}
        # Whether some feed has strayed from the declared shapes in a way that ONNX Runtime allows.
        self._unties = False
        self._general = self._compile_ahead()
        if not self._general and self._file:
            self._source = self._read_whole()

    @property
    def interface(self) -> Interface:
        return self._note.interface

    @property
    def model(self) -> Model | None:
        """The version for the usual feed, unless only a feed can tell what that is."""
        return self._general.model if self._general else None

    def renew(self) -> None:
        self._lock = threading.Lock()

    def __del__(self) -> None:
        if self._file:
            self._file.close()

    def run(self, feed: dict[str, Any], call: Call = Executor.run) -> dict[str, Any]:
        """`call` makes the run, on an executor that no other thread is using."""
        cases: Mapping[str, int] | None = {}
        errors: list[KilnError] = []
        version = self._general if feed.keys() == self._required and not self._unties else None
        while True:
            try:
                version = version or self._version(feed, cases or {})
            except ModelError:
                if not errors:
                    raise
                raise errors[0] from None
            try:
                return self._run(version, feed, call)
            except (InputError, RunError) as error:
                if not self._unties and isinstance(error, InputError) and self._has_clash(feed):
                    self._unties, version = True, None
                    continue
                wrong = next((n for n, case in enumerate(version.cases, 1) if case.problem in str(error)), None)
                errors += [] if wrong else [error]
                last, cases = cases, next_cases(version.cases[:wrong])
                if cases is None or cases == last or len(errors) > _MOST_RETRIES:
                    raise (errors[0] if errors else error) from None
                version = None

    def _run(self, version: _Version, feed: dict[str, Any], call: Call) -> dict[str, Any]:
        try:
            executor = version.idle.pop()
        except IndexError:
            executor = self._open_executor(version.model)
        try:
            if self._note.needs.values:
                taken = _taken(version.model)
                feed = {name: x for name, x in feed.items() if name in taken}
            return call(executor, feed)
        finally:
            version.idle.append(executor)

    def _compile_ahead(self) -> _Version | None:
        known = {*(self._options.shapes or ()), *(x.name for x in self._inputs.values() if _has_one_form(x))}
        if self._note.needs == _Needs() and known >= self._required:
            try:
                return self._compile(self._options)
            except UnsupportedError as error:
                if not self._learn_from(error):
                    raise _with_all_problems(error, self._source, self._options) from None
        return None

    def _version(self, feed: Mapping[str, Any], cases: Mapping[str, int]) -> _Version:
        for name in feed:
            if name not in self._inputs:
                raise InputError(f"{name!r} is not an input. {suggest(name, self._inputs)}")
        for name in self._required - feed.keys():
            if not self._inputs[name].type.startswith("optional"):
                raise InputError(f"input {name!r} is missing")
        while True:
            key, options = self._options_for(feed, cases)
            if self._general and key == (False,):
                return self._general
            if not (version := self._versions.get(key)):
                with self._lock:
                    try:
                        version = self._versions.get(key) or self._compile(options)
                    except UnsupportedError as error:
                        if self._learn_from(error):
                            continue
                        raise _with_all_problems(error, self._source, options) from None
                    self._versions[key] = version
                    if len(self._versions) > _MOST_VERSIONS:
                        del self._versions[next(iter(self._versions))]
            # A default that decides a rank is no input of any version.
            if not options.overridable or not (
                fixed := feed.keys() - _taken(version.model) - {*self._note.needs.values}
            ):
                return version
            self._learn(replace(self._note.needs, values=(*self._note.needs.values, *sorted(fixed))))

    def _options_for(self, feed: Mapping[str, Any], cases: Mapping[str, int]) -> tuple[Hashable, FeedOptions]:
        needs, given, untie = self._note.needs, self._options, self._unties and self._has_clash(feed)
        shapes, constants = dict[str, Any](), dict[str, Any]()
        for x in (x for x in self._inputs.values() if x.name in feed or not x.has_default):
            if (present := f"{x.name}[present]") in needs.values:
                constants[present] = feed.get(x.name) is not None
            for name, item, declared in _tensors(x, feed.get(x.name), needs.lengths):
                if item is not None and name in needs.values:
                    constants[name] = item
                if item is not None and (needs.shapes or name in constants):
                    shapes[name] = _shape(name, item, declared)
                elif untie or not _has_one_form(x):
                    sizes = declared or [None] * len(_shape(name, item, None))
                    kept = (n if isinstance(n, int) or n in (given.dims or ()) else None for n in sizes)
                    shapes[name] = tuple(f"{name}.{axis}" if n is None else n for axis, n in enumerate(kept))
        overridable = any(self._inputs[name].has_default and name not in constants for name in feed)
        values = ((name, (array := np.asarray(x)).dtype, array.tobytes()) for name, x in constants.items())
        key = *shapes.items(), *values, *cases.items(), overridable
        shapes = {**shapes, **{name: shape for name, shape in (given.shapes or {}).items() if not needs.shapes}}
        constants |= given.constants or {}
        return key, replace(given, shapes=shapes, constants=constants, cases=cases, overridable=overridable)

    def _has_clash(self, feed: Mapping[str, Any]) -> bool:
        """Whether it gives different sizes to axes of one name, or more than a scalar where that is declared."""
        sizes: dict[object, int] = {}
        tensors = [x for x in self._inputs.values() if x.name in feed and x.type.startswith("tensor")]
        return any(x.sizes == () and _shape(x.name, feed[x.name], None) for x in tensors) or any(
            sizes.setdefault(symbol, n) != n
            for x in tensors
            if x.sizes
            for symbol, n in zip(x.shape, _shape(x.name, feed[x.name], x.shape))
            if isinstance(symbol, str)
        )

    def _learn_from(self, error: UnsupportedError) -> bool:
        """Whether knowing more about the feed might get past an error."""
        old = self._note.needs
        if (error.inputs or error.needs_shapes) and not old.lengths and any(map(_is_sequence, self._inputs.values())):
            new = replace(old, lengths=True)
        elif unknown := [name for name in error.inputs if name not in old.values]:
            new = replace(old, values=(*old.values, *unknown))
        else:
            new = replace(old, shapes=old.shapes or error.needs_shapes)
        self._learn(new)
        return new != old

    def _learn(self, needs: _Needs) -> None:
        self._note = replace(self._note, needs=needs)
        with _entry(self._source, self._options) as entry:
            if entry:
                entry.write_note(encode(self._note))

    def _compile(self, options: FeedOptions) -> _Version:
        if self._file and not _is_unchanged(self._source):
            self._source = self._read_whole()
        model = compile_with(self._source, options)
        return _Version(model, package_of(model).description.cases, [])

    def _read_whole(self) -> Serialised:
        """Programs delete a model's file once they have a session, and an open file outlives its name."""
        assert self._file
        self._file.seek(0)
        data, seen = self._file.read(), self._source
        if not seen.is_as_seen(os.fstat(self._file.fileno())):
            raise FileError(f"{seen.path} has been overwritten, and this feed needs it to be compiled again")
        self._file.close()
        self._file = None
        return Serialised(data, Path(seen.path), {} if seen.was_fresh else seen.digests)


def interface_of(source: Any, options: Options) -> Interface:
    return _note_on(source, options).interface


@contextmanager
def _entry(source: Any, options: Options) -> Iterator[Entry | None]:
    with ExitStack() as stack:
        yield find_entry(open_caches(options)[0], key_of_source, source, options, stack)


def _note_on(source: Any, options: Options) -> _Note:
    with _entry(source, options) as entry:
        if stored := entry and entry.read_note():
            return decode(_Note, stored)  # type: ignore[no-any-return]
        with no_fork():
            from graphkiln.frontends.onnx.interface import read_interface
        try:
            note = _Note(read_interface(source), _Needs())
        except UnsupportedError as error:
            raise _with_all_problems(error, source, options) from None
        if entry:
            entry.write_note(encode(note))
        return note


def _with_all_problems(error: UnsupportedError, source: Any, options: Options) -> UnsupportedError:
    """Reading stops at the first thing that is not supported, and a survey finds the rest."""
    with no_fork():
        from graphkiln.compiler.sources import survey_source
        from graphkiln.frontends.common.findings import gather
        from graphkiln.frontends.common.signature import Signature
    with suppress(KilnError):
        signature = Signature(options.shapes or {}, options.dims or {}, options.constants or {}, cases={})
        found = gather(survey_source(source, signature).findings)
        # What an option would mend, a feed does.
        if len(found := [x for x in found if "shapes=" not in x.what and "constants=" not in x.what]) > 1:
            lines = (f"\n  {x.kind}: {x.what.removesuffix('.')}: {x.places}" for x in found)
            return UnsupportedError(f"graphkiln cannot run this model. It lacks:{''.join(lines)}")
    return error


def _is_unchanged(file: File) -> bool:
    with suppress(OSError):
        return not file.has_changed()
    return False


def _taken(model: Model) -> set[str]:
    description = package_of(model).description
    return {x.name for x in (description.border or description).inputs}


def _is_sequence(x: Argument) -> bool:
    return "seq(" in x.type


def _has_one_form(x: Argument) -> bool:
    """Exporters give a sequence the shape of one of its tensors, and the others need not have that rank."""
    return "map(" in x.type or (x.sizes is not None and not _is_sequence(x))


def _tensors(x: Argument, item: Any, by_length: bool) -> Iterator[tuple[str, Any, list[int | str | None] | None]]:
    """The name, the value and the declared shape of each tensor of an input. One may stand for a whole sequence."""
    if not _is_sequence(x):
        if "map(" not in x.type:
            yield x.name, item, None if x.sizes is None else x.shape
        return
    if not isinstance(items := () if item is None else item, list | tuple):
        raise InputError(f"input {x.name!r} is a sequence, so it takes a list of arrays, not {type(item).__name__}")
    ranks = {len(_shape(x.name, each, None)) for each in items} or {len(x.shape)}
    if items and (by_length or len(ranks) > 1):
        yield from ((f"{x.name}[{number}]", each, None) for number, each in enumerate(items))
    else:
        yield x.name, None, x.shape if ranks == {len(x.shape)} else [None] * min(ranks)


def _shape(name: str, item: Any, declared: list[int | str | None] | None) -> tuple[int, ...]:
    """An array that is compiled in never meets the checks of a run, so it is checked here."""
    try:
        shape: tuple[int, ...] = np.shape(item)
    except ValueError as error:
        raise InputError(f"input {name!r} is not an array: {error}") from None
    if item is not None and declared:
        if len(declared) != len(shape) or any(isinstance(a, int) and a != b for a, b in zip(declared, shape)):
            raise InputError(f"input {name!r} must have the shape {declared}, not {list(shape)}")
    return shape
