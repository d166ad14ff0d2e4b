"""Sequences, maps and optionals as inputs and outputs, against ONNX Runtime."""

import numpy as np
import pytest
from beside_ort import assert_same, check_compiled, check_session, parse, strings

import graphkiln as gk

X = np.arange(12, dtype=np.float32).reshape(4, 3)


def test_one_model_takes_sequences_of_every_length(tmp_path):
    model = parse("""(seq(float[n, 3]) s, seq(int64[m]) t, float[k, 3] x) => (joined, longer, doubled) {
        longer = SequenceInsert(s, x) joined = ConcatFromSequence<axis=0>(longer)
        doubled = SequenceMap(t) <body = b (int64[m] v) => (int64[m] w) { w = Add(v, v) }> }""")
    feeds = [{"s": s, "t": [np.arange(3), np.arange(1)], "x": X} for s in ([X[:1], X, X[:0]], [X[2:]] * 100)]
    compiled = check_compiled(model, *feeds)
    assert [x.name for x in compiled.inputs] == ["s", "t", "x"]
    compiled.save(tmp_path / "lists.kiln")
    assert_same(list(gk.load(tmp_path / "lists.kiln").run([[], [], X]).values()), [X, [X], []])
    for s, problem in [(X, "list of arrays"), ([X[0]], "rank 2"), ([X.T], "size 3"), ([X.astype(int)], "float32")]:
        with pytest.raises(gk.KilnError, match=problem):
            compiled.run([s, [], X])


def test_the_tensors_of_a_sequence_may_differ_in_rank():
    model = parse("""(seq(float[]) s) => (y, t) { i = Constant<value_int=-1>() y = SequenceAt(s, i)
        t = SequenceErase(s) }""")
    check_session(model, {"s": [X, X[0]]}, {"s": [X[0], X[1], X[2]]}, {"s": [X, X]})
    check_compiled(model, {"s": [X, X[0]]}, shapes={"s[0]": (4, 3), "s[1]": ("n",)})
    with pytest.raises(gk.OptionError, match="rank of the tensors of 's'"):
        gk.compile(model)


@pytest.mark.parametrize(("kind", "x"), [("string", strings(["a", "é"])), ("float16", np.float16([0.1, 2]))])
def test_sequences_of_other_types(kind, x):
    model = gk.compile(parse(f"(seq({kind}[n]) s) => (t) {{ t = SequenceErase(s) }}"))
    assert_same(model.run([[x, x[1:], x]])["t"], [x, x[1:]])


def test_an_optional_may_be_none_or_left_out():
    model = parse("""(optional(float[n]) o, float[m] x) => (y, p) { has = OptionalHasElement(o) p = Identity(o)
        y = If(has) <then_branch = a () => (u) { v = OptionalGetElement(o) u = Add(v, x) },
                     else_branch = b () => (w) { w = Neg(x) }> }""")
    feeds = {"o": X[1], "x": X[0]}, {"o": None, "x": X[0]}, {"x": X[0]}
    check_compiled(model, *feeds)
    check_session(model, *feeds)


@pytest.mark.parametrize("labels", ['classlabels_strings=["b", "a", "é"]', "classlabels_int64s=[7, -1, 3]"])
def test_scores_become_maps(labels):
    model = parse(f"(float[n, 3] x) => (y) {{ y = ai.onnx.ml.ZipMap<{labels}>(x) }}")
    check_compiled(model, {"x": X}, {"x": X[:0]})


@pytest.mark.parametrize(
    ("types", "node", "given"),
    [
        ("string, float", 'DictVectorizer<string_vocabulary=["b", "a", "c"]>', {"a": 1.5, "new": 2.0, "b": -1.0}),
        ("int64, float", "DictVectorizer<int64_vocabulary=[5, 1000000, 3]>", {3: 1.0, 4: 2.0}),
        ("int64, float", 'CastMap<cast_to="TO_STRING">', {3: 1.5, -4: 2.0}),
        ("int64, float", 'CastMap<cast_to="TO_INT64", map_form="SPARSE", max_map=4>', {3: 5.5, 1: -2.0, 9: 1.0}),
    ],
)
def test_maps_become_tensors(types, node, given):
    compiled = check_compiled(parse(f"(map({types}) m) => (y) {{ y = ai.onnx.ml.{node}(m) }}"), {"m": given})
    with pytest.raises(gk.InputError, match="takes a dict"):
        compiled.run({"m": X})


def test_metadata_is_kept_in_the_file(tmp_path):
    model = parse("(float[2] x) => (y) { y = Neg(x) }")
    model.metadata_props.add(key="character", value="a\né")
    gk.compile(model).save(tmp_path / "model.kiln")
    assert gk.load(tmp_path / "model.kiln").metadata == {"character": "a\né"}
