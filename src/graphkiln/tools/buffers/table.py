"""Tables of text, from a CSV file or from Python records, and back to a file."""

import csv
import dataclasses
import io
import json
import math
import os
import re
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from itertools import islice
from typing import Any

from graphkiln.base.errors import FileError, InputError
from graphkiln.format.kinds import Kind, read_file
from graphkiln.runtime.platform.files import write_atomically

_REQUIRED = {
    "id": ("id", "buffer", "buffer_id"),
    "lower": ("lower", "start", "begin"),
    "upper": ("upper", "end"),
    "size": ("size",),
}
# What each known heading means.
ROLES = {name: role for role, names in _REQUIRED.items() for name in names}
ROLES |= {name: name for name in ("alignment", "offset", "gaps", "pool", "hint")}

_DELIMITERS = ",;\t|"
_TITLE_LINES = 100
# A spreadsheet runs a cell that starts like a formula, unless an apostrophe comes first. A cell that has apostrophes
# there already gets one more, so that reading can always take one off.
_FORMULA = re.compile(r"'*[-+=@\uff0d\uff0b\uff1d\uff20]")
_NUMBER = re.compile(r"[-+][0-9]+(\.[0-9]+)?")


@dataclass(frozen=True)
class Table:
    """Columns of cells with no space around them. Known headings are spelt as minimalloc spells them."""

    source: str
    headings: Sequence[str]
    columns: Sequence[Sequence[str]]
    places: Sequence[str]

    def error(self, row: int, fault: str) -> InputError:
        return InputError(f"{self.source}, {self.places[row]}: {fault}")


def read_csv(path: str | os.PathLike[str]) -> Table:
    lines = io.StringIO(_read_text(path), newline="").readlines()
    skipped, delimiter = _find_header(lines, path)
    reader = csv.reader(lines[skipped:], delimiter=delimiter, skipinitialspace=True, strict=True)
    rows, places, line = [], [], skipped + 1
    try:
        headings = [_heading(_unguarded(cell)) for cell in next(reader)]
        _check_headings(headings, f"{path}, line {line}")
        width, line = len(headings), skipped + reader.line_num + 1
        for row in reader:
            if "".join(row).strip():
                if len(row) != width:
                    if "".join(row[width:]).strip():
                        raise InputError(f"{path}, line {line}: there are {len(row)} cells under {width} headings")
                    row = (row + [""] * width)[:width]
                rows.append(row)
                places.append(f"line {line}")
            line = skipped + reader.line_num + 1
    except csv.Error as error:
        raise InputError(f"{path}, line {line}: the row cannot be read ({error}). Check its quotes.") from None
    columns = [[_unguarded(row[n]) for row in rows] for n in range(width)]
    kept = [n for n in range(width) if headings[n] or any(columns[n])]
    return Table(str(path), [headings[n] for n in kept], [columns[n] for n in kept], places)


def from_records(records: Iterable[Any]) -> Table:
    rows = [_fields(record, number) for number, record in enumerate(records)]
    keys = list(dict.fromkeys(key for row in rows for key in row)) if rows else list(_REQUIRED)
    headings = [_heading(str(key)) for key in keys]
    _check_headings(headings, "the buffers")
    columns = [[_cell(row.get(key)) for row in rows] for key in keys]
    table = Table("the buffers", headings, columns, [f"record {number}" for number in range(len(rows))])
    for heading, column in zip(headings, columns):
        for number, cell in enumerate(column):
            if cell != cell.strip() and ROLES.get(heading) == "id":
                raise table.error(number, f"the id {cell!r} starts or ends with a space, which a CSV would lose")
            column[number] = cell.strip()
    return table


def write_csv(path: str | os.PathLike[str], table: Table, offsets: Iterable[int]) -> None:
    """Write the table with its `offset` column added or filled."""
    headings, columns = list(table.headings), list(table.columns)
    at = headings.index("offset") if "offset" in headings else len(headings)
    headings[at : at + 1], columns[at : at + 1] = ["offset"], [list(map(str, offsets))]
    # Gaps were checked to be numbers, and minimalloc must be able to read them.
    columns = [cells if name == "gaps" else list(map(_guarded, cells)) for name, cells in zip(headings, columns)]
    headings = list(map(_guarded, headings))
    # Before Python 3.13, csv leaves a lone carriage return unquoted.
    quote_all = any("\r" in "".join(cells) for cells in (headings, *columns))
    text = io.StringIO()
    writer = csv.writer(text, lineterminator="\n", quoting=csv.QUOTE_ALL if quote_all else csv.QUOTE_MINIMAL)
    writer.writerow(headings)
    writer.writerows(zip(*columns))
    with write_atomically(path) as file:
        file.write(text.getvalue().encode(errors="backslashreplace"))


def _guarded(cell: str) -> str:
    return f"'{cell}" if _FORMULA.match(cell) and not _NUMBER.fullmatch(cell) else cell


def _unguarded(cell: str) -> str:
    cell = cell.strip()
    return cell[1:] if cell.startswith("'") and _FORMULA.match(cell) else cell


def _read_text(path: str | os.PathLike[str]) -> str:
    data = read_file(path, Kind.CSV)
    try:
        return data.decode(json.detect_encoding(data))  # UTF-8, 16 or 32, with a byte-order mark or without
    except UnicodeDecodeError as error:
        line = data.count(b"\n", 0, error.start) + 1
        raise FileError(f"{path}, line {line}: this is not Unicode text. Save the file as CSV in UTF-8.") from None


def _find_header(lines: Sequence[str], path: str | os.PathLike[str]) -> tuple[int, str]:
    """The first line, and its delimiter, that names the most of the required columns."""
    most, best = 0, (0, ",")
    for number, line in islice(((n, line) for n, line in enumerate(lines) if line.strip()), _TITLE_LINES):
        for delimiter in _DELIMITERS:
            cells = next(csv.reader([line[: csv.field_size_limit()]], delimiter=delimiter, skipinitialspace=True))
            found = len(_REQUIRED.keys() & {ROLES.get(_heading(cell)) for cell in cells})
            if found == len(_REQUIRED):
                return number, delimiter
            if found > most:
                most, best = found, (number, delimiter)
    if not most:
        raise InputError(f"{path} has no header. Start it with a line such as: id,lower,upper,size")
    return best


def _heading(cell: str) -> str:
    name = re.sub(r"[\s-]+", "_", cell.strip().casefold())
    return name if name in ROLES else cell.strip()


def _check_headings(headings: Sequence[str], where: str) -> None:
    seen: dict[str, str] = {}
    for heading in headings:
        if role := ROLES.get(heading):
            if role in seen:
                raise InputError(f"{where}: the columns {seen[role]!r} and {heading!r} give the same thing. Keep one.")
            seen[role] = heading
    for role, names in _REQUIRED.items():
        if role not in seen:
            raise InputError(f"{where}: no column is named {' or '.join(map(repr, names))}. Add or rename one.")


def _fields(record: Any, number: int) -> Mapping[Any, Any]:
    if isinstance(record, Mapping):
        return record
    if dataclasses.is_dataclass(record):
        return {field.name: getattr(record, field.name) for field in dataclasses.fields(record)}
    if isinstance(record, tuple) and hasattr(record, "_fields"):
        return dict(zip(record._fields, record))
    raise InputError(
        f"the buffers, record {number}: expected a mapping, a dataclass or a named tuple with id, lower, upper "
        f"and size, not {type(record).__name__}"
    )


def _cell(value: object) -> str:
    # Data frames hold a missing value as NaN.
    return "" if value is None or (isinstance(value, float) and math.isnan(value)) else str(value)
