"""`graphkiln transcribe`."""

import sys
from pathlib import Path
from typing import Annotated, Literal

import typer

from graphkiln.base.errors import OptionError
from graphkiln.cli.language import printable
from graphkiln.cli.options import AsJson, Threads
from graphkiln.cli.terminal import compile_progress, print_json, print_note
from graphkiln.runtime.core.attachments import speech_of
from graphkiln.tools.models import Options, is_compiled, open_model


def transcribe(
    path: Annotated[
        Path, typer.Argument(metavar="MODEL", help="Whisper's Hugging Face name or folder, or a .kiln file.")
    ],
    audio: Annotated[str, typer.Argument(metavar="AUDIO", help="A sound file, or - for standard input.")],
    options: Options,
    language: Annotated[
        str | None, typer.Option(metavar="NAME", help="Such as de or German. The default is to detect it.")
    ] = None,
    task: Annotated[str | None, typer.Option(metavar="NAME", help="transcribe, or translate into English.")] = None,
    prompt: Annotated[
        str | None, typer.Option(metavar="TEXT", help="Words whose spelling and style to follow.")
    ] = None,
    timestamps: Annotated[bool, typer.Option("--timestamps", help="Print each segment with its times.")] = False,
    subtitles: Annotated[Literal["srt", "vtt"] | None, typer.Option(help="Print subtitles.")] = None,
    no_guards: Annotated[bool, typer.Option("--no-guards", help="Keep what silence and loops give.")] = False,
    threads: Threads = None,
    as_json: AsJson = False,
) -> None:
    """Turn speech into text with a Whisper model."""
    # No other command needs these.
    from graphkiln.generation.audio import read_audio
    from graphkiln.generation.subtitles import clock, cues
    from graphkiln.generation.transcriber import Transcriber

    if (forms := timestamps + bool(subtitles) + as_json) > 1:
        raise OptionError("give only one of --timestamps, --subtitles and --json")
    refusal = OptionError(f"{path} is not a speech model. Give Whisper's Hugging Face name or folder.")
    if path.is_file() and not is_compiled(path):
        raise refusal
    samples = read_audio(sys.stdin.buffer if audio == "-" else audio)  # first, since a compile takes longer
    with compile_progress() as progress:
        model = open_model(path, options, progress, language=True)
    if not speech_of(model):
        raise refusal
    with Transcriber(model, threads) as transcriber:
        found = transcriber.transcribe(
            samples, language=language, task=task, prompt=prompt, timestamps=bool(forms), guards=not no_guards
        )
        if as_json:
            segments = list(found)
            facts = {"text": found.text.strip(), "language": found.language, "duration": found.duration}
            return print_json(facts | {"segments": segments})
        if language is None:
            print_note(f"Language: {found.language}")
        times = "[{} --> {}] " if timestamps else ""
        lines = (f"{times.format(clock(x.start), clock(x.end))}{x.text.strip()}\n" for x in found)
        for text in cues(found, subtitles) if subtitles else lines:
            print(printable(text), end="", flush=True)
        if not found.text:
            print_note("No speech was found.")
