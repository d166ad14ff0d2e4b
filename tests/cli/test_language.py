"""The commands on a language model. What they print must be what a `Generator` gives."""

import io
import json
import shutil
import subprocess
import sys

import pytest
from tiny_language_models import save_model, tokenizer_json
from tokenizers import Tokenizer

import graphkiln as gk


@pytest.fixture(scope="module")
def saved(tmp_path_factory):
    save_model((folder := tmp_path_factory.mktemp("language")) / "tiny")
    gk.compile_language_model(folder / "tiny").save(folder / "tiny.kiln")
    return folder


@pytest.fixture
def generator(saved, tmp_path):
    """It also puts tiny/ and tiny.kiln where the commands run."""
    shutil.copytree(saved, tmp_path, dirs_exist_ok=True)
    return gk.Generator(gk.load(saved / "tiny.kiln"), 1)


@pytest.fixture
def play(monkeypatch):
    """Make the model say these texts, and the user type these lines. `^C` in either is Ctrl-C.

    It gives a list that gets, for each prompt, the position and the text of the part that was computed.
    """
    tokenizer, run = Tokenizer.from_str(tokenizer_json()), gk.Executor.run

    def start(answers, lines="", terminal=False):
        script, prompts = [], []
        for answer in answers:
            script += [*tokenizer.encode(answer.removesuffix("^C")).ids, None if answer.endswith("^C") else 2]

        def forced(executor, feed, out):
            if len(feed["ids"]) > 1:
                prompts.append((feed["positions"][0], tokenizer.decode(feed["ids"].tolist(), False)))
            if (token := script.pop(0)) is None:
                raise KeyboardInterrupt
            (results := run(executor, feed, out))["logits"][:, token] = 1e4
            return results

        class Keyboard(io.StringIO):
            def isatty(self):
                return terminal

            def readline(self):
                if (line := super().readline()) == "^C\n":
                    raise KeyboardInterrupt
                return line

        monkeypatch.setattr(gk.Executor, "run", forced)
        monkeypatch.setattr(sys, "stdin", Keyboard(lines))
        return prompts

    return start


def conversation(*texts, system=None):
    roles = ["system"] * bool(system) + ["user", "assistant"] * len(texts)
    turns = [f"<|im_start|>{role}\n{text}<|im_end|>\n" for role, text in zip(roles, [system] * bool(system) + [*texts])]
    return "".join(turns) + "<|im_start|>assistant\n"


def test_generate_takes_every_rule_of_sampling(cli, generator):
    rules = {"max_tokens": 20, "temperature": 2, "top_k": 30, "top_p": 0.9, "min_p": 0.2, "repetition_penalty": 1.3}
    flags = " ".join(f"--{name.replace('_', '-')} {value}" for name, value in rules.items())
    tokens = list(answer := generator.generate("a=~/b", seed=0, ignore_eos=True, **rules))
    found = cli(f"generate tiny.kiln a=~/b {flags} --seed 0 --ignore-eos --threads 1 --json").json()
    facts = {"text": answer.text, "finish_reason": "length", "prompt_tokens": answer.prompt_tokens}
    assert found == facts | {"ids": [token.id for token in tokens]}


def test_generate_continues_a_text_or_answers_it(cli, generator, play):
    prompts = play(["is blue.", "Yes", "No, it"], "The sky\n")
    assert cli("generate tiny.kiln -").out == "is blue.\n"
    assert cli("generate tiny.kiln Why --chat").out == "Yes\n"
    assert cli("generate tiny.kiln Why --system Short --stop x --stop ,").out == "No\n"
    assert prompts == [(0, "The sky\n"), (0, conversation("Why")), (0, conversation("Why", system="Short"))]


def test_the_models_text_cannot_drive_the_terminal(cli, generator, play):
    play(["\x1b[2J\x9b1m\r\x08\x07a\tb\n👩\u200d👧"] * 2, "Hi\n")
    for command in "generate tiny.kiln Hi", "chat tiny.kiln":
        assert cli(command).out == "\\x1b[2J\\x9b1m\\r\\x08\\x07a\tb\n👩\u200d👧\n"


def test_chat_keeps_the_conversation_and_its_pages(cli, generator, play):
    long = "0 1 2 3 4 5 6 7 8 9 " * 2
    prompts = play(["One", "Two", "Three"], f"{long}\r\n\nAnd?\n/clear\nNew")
    outcome = cli("chat tiny.kiln --system Short")
    assert (outcome.status, outcome.out, outcome.err) == (0, "One\nTwo\nThree\n", "")
    assert prompts[1][0] >= 32 and conversation(long, "One", "And?").endswith(prompts[1][1][-40:])
    assert prompts[2] == (0, conversation("New", system="Short"))


def test_ctrl_c_stops_an_answer_and_keeps_the_chat(cli, generator, play):
    prompts = play(["^C", "It^C", "Yes"], "A\nB\n^C\nC\n", terminal=True)
    outcome = cli("chat tiny.kiln")
    assert (outcome.status, outcome.out.split()) == (0, [">", ">", "It", ">", ">", "Yes", ">"])
    assert prompts[-1] == (0, conversation("B", "It", "C"))


def test_ctrl_c_ends_a_chat_from_a_pipe(cli, generator, play):
    play(["It^C"], "A\nB\n")
    assert cli("chat tiny.kiln").status == 130


def test_a_full_context_is_reported(cli, generator, play):
    for terminal in True, False:
        prompts = play(["0 1 " * 20], "A\nB\n/clear\nC\n", terminal)
        outcome = cli("chat tiny.kiln --context 24")
        assert "ends here because the context of 24 tokens is full" in outcome.err
        assert "but the context holds only 24" in outcome.err
        assert (outcome.status, len(prompts)) == ((0, 2) if terminal else (1, 1))
    play(["0 1 " * 20])
    assert "context of 9 tokens is full" in cli("generate tiny.kiln A --context 9").err


@pytest.mark.slow
def test_a_folder_compiles_with_progress_and_then_comes_from_the_cache(cli, generator):
    first, second = (cli("generate tiny Why --weights int4 --max-tokens 9 --json") for _ in range(2))
    counts = [line for line in first.err.splitlines() if line.endswith("read weights")]
    assert (counts[0], len(counts), second.err) == ("[1/21] read weights", 10, "")
    assert cli("compile tiny -o int4.kiln --weights int4").status == 0
    assert first.json() == second.json() == cli("generate int4.kiln Why --max-tokens 9 --json").json()
    assert cli("inspect tiny --weights int4 --json").json()["language"]["context"] == 256


@pytest.mark.slow
def test_a_default_that_is_left_out_is_told_once(cli, generator, play, tmp_path):
    (tmp_path / "tiny/generation_config.json").write_text(json.dumps({"num_beams": 4}))
    assert "num_beams=4" in cli("chat tiny").error()
    play(["One", "Two"], "A\nB\n")
    assert cli("chat tiny --temperature 0").err.count("warning: this model's defaults ask for num_beams=4") == 1


@pytest.mark.slow
def test_the_other_commands_work(cli, generator):
    rates = cli("bench tiny.kiln --seconds 0.01 --prompt-tokens 40 --new-tokens 3 --json").json()["tokens"]
    assert (rates["prompt_tokens"], rates["new_tokens"]) == (40, 3) and rates["prefill"] > 0 < rates["decode"]
    assert {"prefill", "191", "decode", "64"} <= set(cli("bench tiny.kiln --seconds 0.01 --profile").out.split())
    assert "llama" in cli("inspect tiny.kiln").out
    assert "intact" in cli("verify tiny.kiln").out
    assert cli("report tiny.kiln -o tiny.html --json").json()["no_profile"] is None


def test_mistakes_get_advice(cli, generator):
    for line, advice in {
        "run tiny": "graphkiln generate",
        "run tiny.kiln": "graphkiln generate",
        "check tiny": "graphkiln compile",
        "verify tiny": "Generator.logits",
        "bench tiny --against onnxruntime": "needs an .onnx file",
        "bench tiny.kiln --dim tokens=4": "--prompt-tokens",
        "bench tiny.kiln --prompt-tokens 256": "less than the model's context",
        "bench dense.kiln --new-tokens 4": "for a language model",
        "compile dense.onnx -o a.kiln --weights int4": "--weights is for",
        "compile tiny -o a.kiln --weights int5": "Did you mean",
        "compile tiny -o a.kiln --dim tokens=4": "does not apply",
        "compile tiny -o tiny/config.json": "overwrite",
        "compile tiny/model.safetensors -o a.kiln": "give its folder",
        "chat tiny/model.safetensors": "Hugging Face name or folder",
        "chat dense.onnx": "not a model that generates text",
        "chat dense.kiln": "not a model that generates text",
        "chat absent": "no file or folder",
        "chat .": "no config.json",
        "chat tiny.kiln --weights int4": "already compiled",
        "chat tiny.kiln --top-p 2": "top_p",
        "generate tiny.kiln A --context 300": "limit is 256",
    }.items():
        assert advice in cli(line).error(), line
    for source in "tiny", "owner/model":
        with pytest.raises(gk.FileError, match="compile_language_model"):
            gk.compile(source)


@pytest.mark.slow
def test_a_pipe_needs_no_compiler_and_no_pytorch(generator, tmp_path):
    script = (
        "import sys; sys.modules.update(dict.fromkeys(['graphkiln.compiler', 'torch', 'transformers']));"
        "from graphkiln.cli import main; main(['chat', 'tiny.kiln', '--max-tokens', '2'])"
    )
    done = subprocess.run([sys.executable, "-c", script], cwd=tmp_path, input=b"Why?\n", capture_output=True)
    list(answer := generator.chat([{"role": "user", "content": "Why?"}], max_tokens=2))
    assert (done.returncode, done.stdout.decode()) == (0, answer.text + "\n"), done.stderr
