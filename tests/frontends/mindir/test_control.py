"""Effect order, calls and control flow, beyond what the exports in fixtures/ have."""

import numpy as np
import pytest
from frontends.mindir.models import FIXTURES, build, save

import graphkiln as gk

X = np.array([1, 2, 3], np.float32)
INPUTS = {"x": ("float32", [3]), "n": ("int32", [])}
NUMBERS = {"zero": np.int32(0), "one": np.int32(1), "two": np.int32(2)}


def compiled(folder, *graphs, inputs=INPUTS, **constants):
    parameters = {"w": X * 10, "v": X * 100}
    return gk.compile(save(build(graphs, inputs, parameters, **NUMBERS, **constants), folder), checked=True)


def results(model, *feed):
    return [y.tolist() for y in model.run(list(feed)).values()]


def test_a_load_sees_the_value_as_of_its_token(tmp_path):
    model = compiled(
        tmp_path,
        "main x; a = Assign w x u; t = UpdateState u a; old = Load w u; new = Load w t; y = MakeTuple old new v",
    )
    with gk.Executor(model) as executor:
        assert results(executor, X) == [[10, 20, 30], [1, 2, 3], [100, 200, 300]]
        assert results(executor, -X)[:2] == [[1, 2, 3], [-1, -2, -3]]
        assert list(executor.variables) == ["w"]


def test_a_function_passed_as_an_argument_is_inlined_at_each_call(tmp_path):
    model = compiled(
        tmp_path,
        "main x; f = Partial scale w; g = Partial scale x; a = twice f x; b = twice g x; y = MakeTuple a b",
        "twice h p; q = h p; r = h q",
        "scale k z; m = Mul k z",
    )
    assert results(model, X) == [[100, 800, 2700], [1, 8, 27]]


def test_a_branch_may_give_a_function(tmp_path):
    model = compiled(
        tmp_path,
        "main x n; c = Greater n zero; s = Switch c yes no; f = s x; y = f w",
        "yes a; b = Add a a; p = Partial times b",
        "no d; q = Partial minus d",
        "times e g; h = Mul e g",
        "minus i j; k = Sub i j",
    )
    assert results(model, X, 1) == [[20, 80, 180]]
    assert results(model, X, 0) == [[-9, -18, -27]]


def test_switch_layer_counts_from_the_end_and_fails_out_of_range():
    model = gk.compile(FIXTURES / "switch_layer/model.mindir")
    feed = {spec.name: np.ones(spec.shape, spec.dtype) for spec in model.inputs}
    (index,) = (spec.name for spec in model.inputs if feed[spec.name].dtype == np.int32)

    def layer(number):
        return model.run(feed | {index: feed[index] * number})["output0"].tolist()

    for number in (3, -4, 2**31 - 1):
        with pytest.raises(gk.RunError, match="out of range for 3 choices"):
            layer(number)
    assert [layer(n) for n in (-3, -2, -1)] == [layer(n) for n in (0, 1, 2)]
    assert layer(0) != layer(2)


def test_a_tuple_is_indexed_by_a_tensor(tmp_path):
    model = compiled(tmp_path, "main x n; t = MakeTuple x w v; y = TupleGetItem t n")
    assert [results(model, X, n)[0][0] for n in (0, 1, 2, -1)] == [1, 10, 100, 100]


def test_a_loop_whose_values_change_places(tmp_path):
    model = compiled(
        tmp_path,
        "main x n; k = Load w u; y = head x k k n",
        "head a b c i; go = Greater i zero; t = Partial body a b c i; f = Partial done a; s = Switch go t f; r = s",
        "body d e g j; m = Sub j one; z = head e g d m",
        "done h",
    )
    assert [results(model, X, n)[0][0] for n in range(5)] == [1, 10, 10, 1, 10]


def test_a_loop_that_is_never_entered_and_one_that_never_ends(tmp_path):
    loop = (
        "head a i; go = Greater i zero; t = Partial body a i; f = Partial done a; s = Switch go t f; r = s",
        "body d j; e = Add d d; z = head e j",
        "done h",
    )
    assert results(compiled(tmp_path, "main x; y = head x zero", *loop), X) == [[1, 2, 3]]
    with pytest.raises(gk.UnsupportedError, match="never ends"):
        compiled(tmp_path, "main x; y = head x one", *loop)


def test_a_loop_cannot_grow_a_tuple(tmp_path):
    with pytest.raises(gk.UnsupportedError, match="length of a tuple"):
        compiled(
            tmp_path,
            "main x n; y = head x n",
            "head a i; go = Greater i zero; t = Partial body a i; f = Partial done a; s = Switch go t f; r = s",
            "body d j; e = MakeTuple d d; z = head e j",
            "done h",
        )


def test_general_recursion_is_refused_by_name():
    with pytest.raises(gk.UnsupportedError, match=r"graph '.*power.*' calls itself.*General recursion"):
        gk.compile(FIXTURES / "recursion/model.mindir")


def test_a_reference_chosen_at_run_time_is_not_written(tmp_path):
    start = "main x n; c = Greater n zero; r = Switch c w v"
    with pytest.raises(gk.UnsupportedError, match="control flow chose"):
        compiled(tmp_path, f"{start}; y = Assign r x u")
    with pytest.raises(gk.UnsupportedError, match="'w' is assigned to"):
        compiled(tmp_path, f"{start}; a = Assign w x u; t = UpdateState u a; y = Load r t")


def test_a_tensor_is_written_in_place(tmp_path):
    model = compiled(
        tmp_path,
        "main x; a = Add x x; b = Mul a a; c = AssignAdd a x u; t = UpdateState u c; d = Load a t; y = MakeTuple b d",
    )
    assert results(model, X) == [[4, 16, 36], [3, 6, 9]]


def test_a_tensor_that_a_branch_writes_in_place_must_be_returned(tmp_path):
    start = "main x n; a = Add x x; c = Greater n zero; s = Switch c yes no; r = s a u"
    arms = "yes b t; d = AssignAdd b b t", "no e o"
    model = compiled(tmp_path, start, *arms)
    assert [results(model, X, n) for n in (0, 1)] == [[[2, 4, 6]], [[4, 8, 12]]]
    with pytest.raises(gk.UnsupportedError, match="writes this tensor in place"):
        compiled(tmp_path, f"{start}; y = Add a r", *arms)


def test_an_arm_that_does_not_suit_the_shapes_fails_only_when_chosen(tmp_path):
    model = compiled(
        tmp_path,
        "main x n; c = Greater n zero; s = Switch c bad good; y = s x",
        "bad a; b = Add a pair",
        "good d",
        pair=np.ones(2, np.float32),
    )
    assert results(model, X, 0) == [[1, 2, 3]]
    with pytest.raises(gk.RunError, match=r"node 'b' \(Add\)"):
        model.run([X, 1])


def test_a_loop_over_a_dynamic_size(tmp_path):
    model = compiled(
        tmp_path,
        "main x n; y = head x n",
        "head a i; go = Greater i zero; t = Partial body a i; f = Partial done a; s = Switch go t f; r = s",
        "body d j; p = MakeTuple d d; e = Concat p axis; m = Sub j one; z = head e m",
        "done h",
        inputs={**INPUTS, "x": ("float32", [-1])},
        axis=0,
    )
    assert results(model, X, 0) == [[1, 2, 3]]
    assert results(model, X[:2], 2) == [[1, 2] * 4]
