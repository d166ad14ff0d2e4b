"""Damage to a .kiln file that its header's checksum does not show."""

import shutil

import pytest
from damaged.formats import STORED, with_index

import graphkiln as gk
from graphkiln.format.file import VERSION, check_weights


@pytest.fixture
def path(tmp_path):
    return shutil.copytree(STORED / f"kiln-{VERSION}", tmp_path / "copy") / "lookup.kiln"


def rewrite(path, change):
    path.write_bytes(with_index(path.read_bytes(), lambda index: (change(index), index)[1]))


def variant(index):
    return index["description"]["variants"][0]


@pytest.mark.parametrize(
    ("change", "words"),
    [
        (lambda index: index.pop("images"), "'images' is missing"),
        (lambda index: variant(index).pop("gears"), "description: variants: the field 'gears' is missing"),
        (lambda index: variant(index).update(novelty=1), "'novelty' is unknown.*upgrade"),
        (lambda index: variant(index).update(streams="1"), "streams: '1' is not a whole number"),
        (lambda index: variant(index).update(scratch_bytes=[[1, ["pow", 2, 3]]]), "is not an expression"),
        (lambda index: index["description"]["inputs"][0].update(dtype="int128"), "is not an element type"),
        (lambda index: index["description"]["inputs"][0].update(layout="tiled"), "is not one of"),
        (lambda index: index["images"][0]["entries"].pop("worker"), "lacks the entry 'worker'"),
        (lambda index: index["images"].pop(), "do not agree"),
        (lambda index: index["weights"][0].update(offset=1 << 30), "lies outside the file"),
        (lambda index: index["weights"][0].update(key="../" * 21 + "w"), "is not a SHA-256"),
    ],
)
def test_a_faulty_index(path, change, words):
    rewrite(path, change)
    with pytest.raises(gk.FileError, match=rf"index of .*lookup\.kiln: .*{words}"):
        gk.load(path)


def test_a_faulty_step_shows_when_it_is_first_needed(path):
    rewrite(path, lambda index: [each["steps"][0].pop("nodes") for each in index["description"]["variants"]])
    with pytest.raises(gk.FileError, match="'nodes' is missing"):
        _ = gk.load(path).schedules


def test_bytes_that_move_the_weights(path):
    data = path.read_bytes()
    path.write_bytes(data[:-2] + b"\r" + data[-2:])
    with pytest.raises(gk.FileError, match=rf"damaged: it has {len(data) + 1:,} bytes"):
        gk.load(path)


@pytest.mark.parametrize("in_folder", [False, True])
def test_a_damaged_weight_is_named(path, in_folder):
    assert check_weights(path) == len(gk.load(path).weights)
    file = next((path.parent / "weights").iterdir()) if in_folder else path
    file.write_bytes(file.read_bytes()[:-1] + b"\x55")
    with pytest.raises(gk.FileError, match=rf"damaged.* 1 of its .*{file.name if in_folder else 'key'}"):
        check_weights(path)
