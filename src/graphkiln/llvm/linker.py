"""Turn relocatable ELF objects into one position-independent image."""

import struct
from collections import namedtuple
from collections.abc import Collection, Iterable, Mapping
from typing import NamedTuple

from graphkiln.format.description import Image

_Section = namedtuple("_Section", "name type flags address offset size link info alignment entry_size")
_Symbol = namedtuple("_Symbol", "name info other section value size")
# The destination is an offset in the image, or the name of a function in another object.
_Reference = namedtuple("_Reference", "place kind destination addend")

_PROGBITS, _SYMTAB, _RELA = 1, 2, 4
_ALLOC = 2
_FUNCTION = 2
# Relocations. The two architectures' numbers do not overlap.
_RELATIVE_WORDS = (2, 4, 261)  # X86_64_PC32, X86_64_PLT32, AARCH64_PREL32
_BRANCHES = (282, 283)  # AARCH64_JUMP26, AARCH64_CALL26
_PAGE_DISTANCE = 275  # AARCH64_ADR_PREL_PG_HI21
# AARCH64_ADD_ABS_LO12_NC and AARCH64_LDST{8,16,32,64,128}_ABS_LO12_NC, with the bytes that each counts in.
_PAGE_OFFSETS = {277: 1, 278: 1, 284: 2, 285: 4, 286: 8, 299: 16}
# Of `adrp`, whatever the system's page size. An image must be loaded at a multiple of it.
_PAGE = 4096


class Object(NamedTuple):
    """An ELF object, and the names that its functions and those that it mentions have in the image."""

    elf: bytes
    names: Mapping[str, str]


def link(objects: Iterable[Object], entries: Collection[str]) -> Image:
    """Lay out code and constants side by side, and resolve their references to each other.

    Generated code reaches the outside only through pointers that it is handed, so any undefined symbol, such as
    a call to memcpy that LLVM thought of, is a fault of the compiler and fails the link.
    """
    image, references, functions = bytearray(), list[_Reference](), list[tuple[int, int, str]]()
    for item in objects:
        _append(item, image, references, functions)
    starts = {name: start for start, _, name in functions}
    for place, kind, destination, addend in references:
        if isinstance(destination, str):
            if destination not in starts:
                raise AssertionError(f"generated code needs the outside symbol {destination}")
            destination = starts[destination]
        _relocate(image, place, kind, destination + addend)
    return Image(bytes(image), {name: starts[name] for name in entries}, tuple(sorted(functions)))


def _append(
    item: Object, image: bytearray, references: list[_Reference], functions: list[tuple[int, int, str]]
) -> None:
    """Add an object's sections to the image, and its references and functions to their lists."""
    elf = item.elf
    (table,), (count,) = struct.unpack_from("<Q", elf, 0x28), struct.unpack_from("<H", elf, 0x3C)
    sections = [_Section(*struct.unpack_from("<IIQQQQIIQQ", elf, table + 64 * i)) for i in range(count)]

    def contents(section: _Section) -> bytes:
        return elf[section.offset : section.offset + section.size]

    starts = {}
    for number, section in enumerate(sections):
        if section.type == _PROGBITS and section.flags & _ALLOC:
            image += bytes(-len(image) % max(section.alignment, 1))
            starts[number] = len(image)
            image += contents(section)

    symtab = next(section for section in sections if section.type == _SYMTAB)
    symbols = [_Symbol(*fields) for fields in struct.iter_unpack("<IBBHQQ", contents(symtab))]
    strings = contents(sections[symtab.link])

    def name(symbol: _Symbol) -> str:
        own = strings[symbol.name : strings.index(0, symbol.name)].decode()
        return item.names.get(own, own)

    for section in (s for s in sections if s.type == _RELA and s.info in starts):
        for offset, kind, number, addend in struct.iter_unpack("<QIIq", contents(section)):
            symbol = symbols[number]
            destination = starts[symbol.section] + symbol.value if symbol.section in starts else name(symbol)
            references.append(_Reference(starts[section.info] + offset, kind, destination, addend))
    defined = (s for s in symbols if s.info & 15 == _FUNCTION and s.section in starts)
    functions += [(starts[s.section] + s.value, s.size, name(s)) for s in defined]


def _relocate(image: bytearray, place: int, kind: int, destination: int) -> None:
    if kind in _RELATIVE_WORDS:
        struct.pack_into("<i", image, place, destination - place)
        return
    if kind in _BRANCHES:
        bits = _signed((destination - place) // 4, 26)
    elif kind == _PAGE_DISTANCE:
        pages = _signed(destination // _PAGE - place // _PAGE, 21)
        bits = (pages & 3) << 29 | pages >> 2 << 5
    elif kind in _PAGE_OFFSETS:
        offset, rest = divmod(destination % _PAGE, _PAGE_OFFSETS[kind])
        if rest:
            raise AssertionError("generated code has a misaligned constant")
        bits = offset << 10
    else:
        raise AssertionError(f"generated code has a relocation of the unknown type {kind}")
    struct.pack_into("<I", image, place, struct.unpack_from("<I", image, place)[0] | bits)


def _signed(value: int, width: int) -> int:
    """The bits of an instruction's field."""
    if not -(1 << width - 1) <= value < 1 << width - 1:
        raise AssertionError("generated code is too large for a reference across it")
    return value % (1 << width)
