import io
import re

import pytest
import soundfile
from tiny_language_models import save_model
from tiny_speech_models import save_whisper, sound

import graphkiln as gk


@pytest.fixture(scope="module")
def files(tmp_path_factory):
    save_whisper(folder := tmp_path_factory.mktemp("speech"))
    gk.compile_language_model(folder).save(folder / "tiny.kiln")
    soundfile.write(folder / "sound.wav", sound(2.5, 22050), 22050)
    return folder


def seconds(clock):
    hours, minutes, rest = clock.replace(",", ".").split(":")
    return pytest.approx(3600 * int(hours) + 60 * int(minutes) + float(rest), abs=1e-3)


@pytest.mark.slow
def test_every_form_has_the_same_segments(cli, files, monkeypatch):
    with gk.Transcriber(gk.load(files / "tiny.kiln")) as transcriber:
        segments = list(found := transcriber.transcribe(files / "sound.wav", language="fr", task="translate"))
    line = f"transcribe {files}/tiny.kiln {files}/sound.wav --language French --task translate"
    assert cli(f"{line} --json").json() == {
        "text": found.text.strip(),
        "language": "fr",
        "duration": 2.5,
        "segments": [{"start": x.start, "end": x.end, "text": x.text, "ids": list(x.ids)} for x in segments],
    }
    for option, pattern in {
        "--timestamps": r"^\[(\d\d:\d\d:\d\d\.\d{3}) --> (\S+)\] .",
        "--subtitles srt": r"^\d+\n(\d\d:\d\d:\d\d,\d{3}) --> (\S+)\n.+\n\n",
        "--subtitles vtt": r"^\d+\n(\d\d:\d\d:\d\d\.\d{3}) --> (\S+)\n.+\n\n",
    }.items():
        times = re.findall(pattern, out := cli(f"{line} {option}").out, re.MULTILINE)
        assert [tuple(map(seconds, pair)) for pair in times] == [(x.start, x.end) for x in segments] != []
        assert out.startswith("WEBVTT\n\n") == option.endswith("vtt")
    monkeypatch.setattr("sys.stdin", io.TextIOWrapper(io.BytesIO((files / "sound.wav").read_bytes())))
    assert cli(f"transcribe {files} - --language fr --task translate").out == cli(line).out != ""


@pytest.mark.slow
def test_other_commands_take_a_speech_model_or_say_why_not(cli, files):
    assert cli(f"compile {files} --weights int8 -o small.kiln").status == 0
    assert cli("inspect small.kiln").status == cli("verify small.kiln").status == 0
    for line in ("run small.kiln", "bench small.kiln", "generate small.kiln Hello"):
        assert "graphkiln transcribe" in cli(line).error()


@pytest.mark.slow
def test_mistakes_are_named(cli, files):
    save_model("llama")
    for line, problem in {
        f"{files} missing.wav": "missing.wav",
        f"{files} dense.onnx": "cannot read dense.onnx as audio",
        f"{files}/sound.wav {files}/tiny.kiln": "not a speech model",
        f"dense.kiln {files}/sound.wav": "not a speech model",
        f"llama {files}/sound.wav": "not a speech model",
        f"{files} {files}/sound.wav --json --subtitles srt": "only one of",
        f"{files} {files}/sound.wav --language xx": "language 'xx'",
    }.items():
        assert problem in cli(f"transcribe {line}").error()
