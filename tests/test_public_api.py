import re
from pathlib import Path

from public_api import SNAPSHOT, lines

import graphkiln as gk

DOCS = "\n".join(path.read_text() for path in (Path(__file__).parents[1] / "docs").glob("*.md"))


def test_nothing_that_programs_rely_on_is_gone():
    assert not set(SNAPSHOT.read_text().splitlines()) - set(lines())


def test_whatever_is_new_is_public_on_purpose():
    assert not set(lines()) - set(SNAPSHOT.read_text().splitlines()), "run `python tests/public_api.py`"


def test_the_docs_name_every_export_option_and_flag():
    flags = (match[1] for line in lines() if (match := re.match(r"graphkiln \w+ (--.*)", line)))
    options = (match[1] for line in lines() if (match := re.match(r"gk\.compile\(\*, (\w+)", line)))
    assert [word for word in {*gk.__all__, *flags, *options} if not re.search(rf"{word}(?![\w-])", DOCS)] == []
