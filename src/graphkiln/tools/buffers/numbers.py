"""Whole numbers as people and spreadsheets write them."""

import re
from decimal import Decimal

# The solver counts in 64 bits.
LIMIT = 2**62

_AMBIGUOUS = re.compile(r"[+-]?[1-9]\d{0,2}[.,]\d{3}")
_GROUPED = re.compile(r"(?P<whole>[+-]?[1-9]\d{0,2}(?P<mark>[,.'\u2019_\s])\d{3}(\2\d{3})*)((?!\2)[.,]0+)?")
_DECIMAL = re.compile(r"[+-]?\d+([.,]\d*)?([eE][+-]?\d{1,3})?")
_HEXADECIMAL = re.compile(r"0[xX][\da-fA-F]+")


def whole_number(text: str) -> int:
    """The number, or a ValueError that finishes the sentence "The size '1.5' ..."."""
    number = _read(text.replace("\N{MINUS SIGN}", "-"))
    if abs(number) >= LIMIT:
        raise ValueError("is too large: the limit is 2^62")
    return number


def _read(text: str) -> int:
    if _AMBIGUOUS.fullmatch(text):
        raise ValueError(f"is ambiguous: if it means {re.sub('[.,]', '', text)}, write that")
    if match := _GROUPED.fullmatch(text):
        return int(Decimal(match["whole"].replace(match["mark"], "")))
    if _HEXADECIMAL.fullmatch(text):
        return int(text, 16)
    if _DECIMAL.fullmatch(text):
        number = Decimal(text.replace(",", "."))
        # A spreadsheet shows 1048576 as 1.05E+06, and saves what it shows.
        if number and int(number.as_tuple().exponent) > 0:
            raise ValueError("may have been rounded: write all of its digits")
        if number == int(number):
            return int(number)
    raise ValueError("is not a whole number")
