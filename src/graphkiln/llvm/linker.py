"""Turn one relocatable ELF object into a position-independent image."""

import struct
from collections import namedtuple

from graphkiln.format.description import Image

_Section = namedtuple("_Section", "name type flags address offset size link info alignment entry_size")
_Symbol = namedtuple("_Symbol", "name info other section value size")

_PROGBITS, _SYMTAB, _RELA = 1, 2, 4
_ALLOC = 2
_FUNCTION, _GLOBAL = 2, 1
_X86_64_PC32, _X86_64_PLT32 = 2, 4


def link(elf: bytes) -> Image:
    """Lay out code and constants side by side, and resolve their references to each other.

    Generated code reaches the outside only through pointers that it is handed, so any undefined symbol, such as
    a call to memcpy that LLVM thought of, is a fault of the compiler and fails the link.
    """
    (table,), (count,) = struct.unpack_from("<Q", elf, 0x28), struct.unpack_from("<H", elf, 0x3C)
    sections = [_Section(*struct.unpack_from("<IIQQQQIIQQ", elf, table + 64 * i)) for i in range(count)]

    def contents(section: _Section) -> bytes:
        return elf[section.offset : section.offset + section.size]

    image, starts = bytearray(), {}
    for number, section in enumerate(sections):
        if section.type == _PROGBITS and section.flags & _ALLOC:
            image += bytes(-len(image) % max(section.alignment, 1))
            starts[number] = len(image)
            image += contents(section)

    symtab = next(section for section in sections if section.type == _SYMTAB)
    symbols = [_Symbol(*fields) for fields in struct.iter_unpack("<IBBHQQ", contents(symtab))]
    strings = contents(sections[symtab.link])

    def name(symbol: _Symbol) -> str:
        return strings[symbol.name : strings.index(0, symbol.name)].decode()

    for section in (s for s in sections if s.type == _RELA and s.info in starts):
        for offset, kind, number, addend in struct.iter_unpack("<QIIq", contents(section)):
            symbol, place = symbols[number], starts[section.info] + offset
            if symbol.section not in starts:
                raise AssertionError(f"generated code needs the outside symbol {name(symbol)}")
            if kind not in (_X86_64_PC32, _X86_64_PLT32):
                raise AssertionError(f"generated code has a relocation of the unknown type {kind}")
            struct.pack_into("<i", image, place, starts[symbol.section] + symbol.value + addend - place)

    entries = {name(s): starts[s.section] + s.value for s in symbols if s.info == _GLOBAL << 4 | _FUNCTION}
    return Image(bytes(image), entries)
