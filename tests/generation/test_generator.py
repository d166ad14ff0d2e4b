"""What a generator accepts, why it ends, and what it needs."""

import gc
import os
import pickle
import shutil
import subprocess
import sys
import weakref

import numpy as np
import pytest
from small_models import compiled, dense

import graphkiln as gk


def test_the_reason_for_the_end_is_told(tiny, dictate):
    generator = gk.Generator(tiny.model, 1, context=6)
    for script, most, count, reason in (
        ([7, 8, 2], None, 2, "eos"),
        ([2], None, 0, "eos"),
        ([7, 8, 9, 2], 4, 3, "eos"),
        ([7] * 4, None, 4, "context"),
        ([7] * 4, 5, 4, "context"),
        ([7] * 4, 4, 4, "length"),
        ([], 0, 0, "length"),
    ):
        dictate(script)
        answer = generator.generate([5, 2], max_tokens=most)
        assert (answer.finish_reason, answer.prompt_tokens) == (None if script else "length", 2)
        assert ([token.id for token in answer], answer.finish_reason) == (script[:count], reason)
        answer.close()
        assert (list(answer), answer.finish_reason) == ([], reason)


def test_bad_prompts_are_refused(tiny):
    generator = gk.Generator(tiny.model, 1, context=8)
    for prompt, problem in (
        ([5] * 9, "has 9 tokens, but the context holds only 8"),
        ([5] * 8, "leaves no room"),
        ("one two three four five six seven", "context holds only 8"),
        ("", "empty"),
        ([384], "outside the vocabulary"),
        ([-1], "outside the vocabulary"),
        ("\ud800", "not valid text"),
        *((wrong, "a text or a list") for wrong in ([1.0], [True], b"a", None, 5, np.ones((1, 2), int))),
    ):
        with pytest.raises(gk.InputError, match=problem):
            generator.generate(prompt)
    for messages in [], "Hello", [{"content": "Hello"}]:
        with pytest.raises(gk.InputError, match="messages are a list"):
            generator.chat(messages)
    assert generator.logits(np.arange(8)).shape == (8, 384)


def test_bad_arguments_are_refused(tiny):
    for arguments, problem in (
        ((compiled(dense),), "compile_language_model"),
        (("smol.kiln",), "compile_language_model"),
        ((tiny.model, 0), "threads"),
        ((tiny.model, 1, 0), "context"),
        ((tiny.model, 1, 1_000_001), "limit is 1,000,000"),
    ):
        with pytest.raises(gk.OptionError, match=problem):
            gk.Generator(*arguments)


def test_a_closed_generator_says_so(generator):
    token = next(answer := generator.generate("The", ignore_eos=True))
    generator.close()
    generator.close()
    for use in lambda: next(answer), lambda: generator.generate([5]), lambda: generator.logits([5]):
        with pytest.raises(gk.RunError, match="generator is closed"):
            use()
    assert answer.text == token.text


def test_tokens_keep_no_cache_alive(tiny, steps):
    tokens = list(gk.Generator(tiny.model, 1).generate("The", max_tokens=3))
    cache = weakref.ref(steps[0]["cache"])
    steps.clear()
    gc.collect()
    assert cache() is None and tokens[2].text is not None


def test_a_saved_or_pickled_model_is_whole(tiny, generator, tmp_path):
    def answer(generator):
        return list(generator.chat([{"role": "user", "content": "Why?"}], max_tokens=9))

    expected = answer(generator)
    tiny.model.save(tmp_path / "a.kiln", weight_folder=tmp_path / "weights")
    gk.load(tmp_path / "a.kiln").save(tmp_path / "b.kiln")
    for model in gk.load(tmp_path / "b.kiln", mmap=True), pickle.loads(pickle.dumps(tiny.model)):
        assert answer(gk.Generator(model)) == expected
    with pytest.raises(gk.OptionError, match="Send its Model"):
        pickle.dumps(generator)


def test_ids_need_neither_the_extra_nor_the_compiler(tiny, generator, tmp_path):
    tiny.model.save(tmp_path / "tiny.kiln")
    script = """
import sys
sys.modules.update(dict.fromkeys(["tokenizers", "jinja2", "huggingface_hub", "gguf", "llvmlite", "onnx"]))
import graphkiln as gk
model = gk.load("tiny.kiln")
assert not [name for name in sys.modules if name.startswith("graphkiln.generation")]
tokens = list(gk.Generator(model).generate([5, 6], max_tokens=4, temperature=1, seed=1))
assert not {"graphkiln.compiler", "graphkiln.graph", "graphkiln.frontends"} & sys.modules.keys()
print([token.id for token in tokens])
tokens[0].text
"""
    done = subprocess.run([sys.executable, "-c", script], cwd=tmp_path, capture_output=True, text=True)
    expected = [token.id for token in generator.generate([5, 6], max_tokens=4, temperature=1, seed=1)]
    assert done.stdout == f"{expected}\n", done.stderr
    assert "the extra 'llm'" in done.stderr


@pytest.mark.slow
def test_a_large_file_is_not_hashed_but_a_change_to_it_is_seen(tiny, tmp_path, monkeypatch):
    def compiles():
        gk.compile_language_model(tmp_path, cache=True, progress=lambda *stage: stages.append(stage))
        return bool(stages) and not stages.clear()

    monkeypatch.setattr("graphkiln.compiler.keys._STAMPED", 100_000)
    monkeypatch.setattr("graphkiln.compiler.keys.File.was_fresh", False)
    stages, path = [], shutil.copytree(tiny.folder, tmp_path, dirs_exist_ok=True) / "model.safetensors"
    assert (compiles(), compiles()) == (True, False)
    before = path.stat()
    path.write_bytes(path.read_bytes()[:-4] + bytes(4))
    os.utime(path, ns=(before.st_atime_ns, before.st_mtime_ns))
    assert (compiles(), compiles()) == (True, False)
