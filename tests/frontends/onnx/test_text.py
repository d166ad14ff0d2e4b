"""Strings, against ONNX Runtime."""

import pickle

import numpy as np
import pytest
from beside_ort import assert_same, check_compiled, parse, strings
from onnx import helper

import graphkiln as gk

WORDS = strings(["Straße", "the ÉΣ", "", "İ,  a1b22cc d", "The", "a\n"])


def one_node(operator, domain="", outputs=1, shape="n", **attributes):
    names = [f"y{n}" for n in range(outputs)]
    model = parse(f"(string[{shape}] x) => ({', '.join(names)}) {{ y0 = Identity(x) }}")
    model.graph.node[0].CopyFrom(helper.make_node(operator, ["x"], names, domain=domain, **attributes))
    return model


def test_strings_move_and_compare_like_any_elements(tmp_path):
    model = parse("""(string[n] x, int64[m] i) => (y, same) <string[2] known = {"The", "é"}, string[1] the = {"The"}> {
        both = Concat<axis=0>(x, known) picked = Gather(both, i) same = Equal(picked, the)
        stop = Constant<value_string="!">() loud = StringConcat(picked, stop) y = Where(same, loud, picked) }""")
    feed = {"x": WORDS, "i": np.array([7, 0, 4, 6, 2])}
    compiled = gk.compile(model, gears=[{"n": 1}])
    assert [(x.dtype, x.shape) for x in compiled.outputs] == [(object, ("m",)), (bool, ("m",))]
    compiled.save(tmp_path / "text.kiln")
    for each in (compiled, gk.load(tmp_path / "text.kiln"), pickle.loads(pickle.dumps(compiled))):
        assert each.run(feed)["y"].tolist() == ["é", "Straße", "The!", "The!", ""]
    with gk.Executor(compiled) as executor:
        first, second = (executor.submit([[word], [0, 1]]) for word in ("one", "two"))
        assert [first.result()["y"].tolist(), second.result()["y"].tolist()] == [["one", "The!"], ["two", "The!"]]


def test_each_kind_of_array_of_strings_is_taken_and_no_other():
    model = gk.compile(parse("(string[n] x) => (y) { y = Identity(x) }"))
    for x in (["é", "b"], np.array(["é", "b"]), np.array(["é".encode(), b"b"]), np.array(["é", "b"], "T")):
        assert_same(model.run([x])["y"], strings(["é", "b"]))
    for x in (np.zeros(2), [["a"], ["b", "c"]], [b"\xff"], ["\udc80"], [["a"]], None):
        with pytest.raises(gk.InputError, match="'x'"):
            model.run([x])
    with pytest.raises(gk.InputError, match="out="):
        gk.Executor(model).run([["a"]], out=[np.empty(1, object)])
    with pytest.raises(gk.ModelError, match="cannot be string"):
        gk.compile(parse("(string[n] x) => (y) { y = Add(x, x) }"))


def test_strings_go_round_a_loop():
    model = parse("""(string[n] x, int64 k) => (y, all) { go = Constant<value=bool {1}>()
        y, all = Loop(k, go, x) <body = b (int64 i, bool c, string[n] v) => (bool d, string[n] w, string[n] u) {
            d = Identity(c) digit = Cast<to=8>(i) w = StringConcat(v, digit) u = Identity(w) }> }""")
    check_compiled(model, {"x": WORDS, "k": np.array(3)}, streams=2)


def test_casts_between_strings_and_numbers():
    model = parse("""(float[n] f, int64[2] i, bool[2] b, string[m] s, string[k] t) => (p, q, r, u, v, w) {
        p = Cast<to=8>(f) q = Cast<to=8>(i) r = Cast<to=8>(b) u = Cast<to=1>(s) v = Cast<to=3>(t)
        w = Cast<to=7>(t) }""")
    feed = {"f": np.float32([1.5, 1e10, np.nan, -np.inf, 1 / 3, -0.0]), "i": np.array([-3, 1 << 62])}
    feed |= {"b": np.array([True, False]), "s": strings(["1.5", " 2", "1e3", "NaN", "-INF"])}
    compiled = check_compiled(model, feed | {"t": strings(["300", "-7", "1.5", str((1 << 62) + 1)])})
    with pytest.raises(gk.RunError, match="'many'"):
        compiled.run(feed | {"t": ["many"]})


@pytest.mark.parametrize(
    "pattern",
    [
        r"\w+",
        r"(?i)STRAßE|\S+ é.",
        r"a$\n",
        r"[[:upper:]][^\d\s]*",
        r"\p{Lu}\PL.*",
        r"[\W\w]{3}",
        r"\Qİ,\E.*\bd\z",
        r"(?<x>\x{54})he",
    ],
)
def test_patterns_mean_what_they_do_in_re2(pattern):
    check_compiled(one_node("RegexFullMatch", pattern=pattern), {"x": WORDS})


@pytest.mark.parametrize("pattern", ["(", r"\p{Greek}", "[[:odd:]]"])
def test_a_pattern_that_cannot_be_used_is_refused_at_once(pattern):
    with pytest.raises(gk.ModelError, match="cannot be used"):
        gk.compile(one_node("RegexFullMatch", pattern=pattern))


@pytest.mark.parametrize("attributes", [{"maxsplit": 1}, {}, {"delimiter": ","}, {"delimiter": " ", "maxsplit": 2}])
def test_split(attributes):
    check_compiled(one_node("StringSplit", outputs=2, **attributes), {"x": WORDS[:5]}, {"x": strings([" a  b c "])})


@pytest.mark.parametrize(
    "attributes",
    [
        {"case_change_action": "LOWER", "stopwords": ["the", "STRAßE"]},
        {"case_change_action": "UPPER"},
        {"case_change_action": "UPPER", "locale": "C"},
        {"stopwords": ["The", "straße"], "is_case_sensitive": 1},
    ],
)
def test_normalise(attributes):
    model = one_node("StringNormalizer", shape="1, n", **{"locale": "C.UTF-8"} | attributes)
    check_compiled(model, {"x": WORDS[None]}, {"x": strings([["The"]])})


@pytest.mark.parametrize(
    "attributes",
    [
        {"tokenexp": "[a-zA-Z0-9_]+", "mark": 1, "mincharnum": 2},
        {"tokenexp": "t|th|the"},
        {"tokenexp": r"\b\w*"},
        {"separators": [""]},
        {"separators": ["[0-9]+", " "], "mincharnum": 2},
    ],
)
def test_tokenise(attributes):
    model = one_node("Tokenizer", "com.microsoft", **{"mark": 0, "mincharnum": 1, "pad_value": "#"} | attributes)
    check_compiled(model, {"x": WORDS}, {"x": strings(["", ""])})


def test_unique_strings_are_in_the_order_of_their_characters():
    check_compiled(one_node("Unique", outputs=4), {"x": strings(["b", "é", "a", "b", "Z"])})


@pytest.mark.parametrize(("mode", "shortest", "skip"), [("TFIDF", 1, 2), ("TF", 2, 0), ("IDF", 3, 1)])
def test_counting_grams(mode, shortest, skip):
    pool = ["a", "b", "é", "a", "b", "b", "a", "b", "b", "a", "b", "a", "é", "b", "b"]
    attributes = {"mode": mode, "min_gram_length": shortest, "max_gram_length": 3, "max_skip_count": skip}
    attributes |= {"pool_strings": pool, "ngram_counts": [0, 3, 9], "ngram_indexes": [7, 1, 2, 3, 0, 5, 6, 4]}
    model = one_node("TfIdfVectorizer", shape="m, n", weights=np.linspace(1, 2, 8).tolist(), **attributes)
    words = np.random.default_rng(0).choice(strings(["a", "b", "é", "other"]), (4, 30))
    check_compiled(model, {"x": words}, {"x": words[:, :2].copy()})


@pytest.mark.parametrize("positive", [0, 1])
def test_hashing(positive):
    check_compiled(one_node("MurmurHash3", "com.microsoft", positive=positive, seed=7), {"x": WORDS})


@pytest.mark.parametrize(
    "node",
    [
        "y = Gather<axis=1>(x, i)",
        "y = GatherND(x, i)",
        "y = GatherElements(x, i)",
        "y = ScatterElements(x, i, x)",
        "y = Tile(x, two)",
        "y = Slice(x, one, two)",
        "y = Transpose(x)",
        "y = ReverseSequence(x, two)",
        "y = Compress<axis=1>(x, keep)",
        "s = SplitToSequence(x) y = ConcatFromSequence<axis=1>(s)",
    ],
)
def test_operators_that_move_strings(node):
    constants = "int64[2, 2] i = {1, 0, 0, 1}, int64[2] one = {1, 0}, int64[2] two = {2, 2}, bool[2] keep = {0, 1}"
    check_compiled(parse(f"(string[2, 2] x) => (y) <{constants}> {{ {node} }}"), {"x": WORDS[:4].reshape(2, 2)})


@pytest.mark.parametrize(
    "node", ['ScatterElements<reduction="add">(x, i, x)', "com.microsoft.Gelu(x)", 'Resize(x, "", "", i)']
)
def test_nothing_computes_with_the_codes_of_strings(node):
    with pytest.raises(gk.ModelError, match="string"):
        gk.compile(parse(f"(string[1] x) => (y) <int64[1] i = {{0}}> {{ y = {node} }}"))
