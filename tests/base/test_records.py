"""Records behave as frozen dataclasses do."""

import dataclasses
import pickle

import pytest

from graphkiln.base.records import record


@record
class Point:
    x: int
    y: int = 2


def test_a_record_is_a_frozen_dataclass():
    point = Point(1)
    assert point == Point(y=2, x=1) == pickle.loads(pickle.dumps(point)) != Point(1, 3)
    assert len({point, Point(1, 2)}) == 1
    assert repr(dataclasses.replace(point, x=5)) == "Point(x=5, y=2)"
    assert dataclasses.asdict(point) == {"x": 1, "y": 2}
    with pytest.raises(dataclasses.FrozenInstanceError):
        point.x = 0


@pytest.mark.parametrize(("values", "named"), [((), {}), ((1, 2, 3), {}), ((1,), {"x": 1}), ((1,), {"z": 1})])
def test_wrong_arguments(values, named):
    with pytest.raises(TypeError, match="takes x, y"):
        Point(*values, **named)
