"""Reading what a compiled language or speech model says of itself."""

import json

from graphkiln.base.errors import OptionError
from graphkiln.format import speech
from graphkiln.format.encoding import decode
from graphkiln.format.language import SETTINGS, LanguageModel
from graphkiln.runtime.core.compiled import CompiledModel, attachment_of


def language_of(model: object) -> LanguageModel | None:
    """None if it is not a language model."""
    stored = attachment_of(model, SETTINGS) if isinstance(model, CompiledModel) else None
    return decode(LanguageModel, json.loads(stored)) if stored else None


def speech_of(model: object) -> speech.SpeechModel | None:
    stored = attachment_of(model, speech.SETTINGS) if isinstance(model, CompiledModel) else None
    return decode(speech.SpeechModel, json.loads(stored)) if stored else None


def refuse_speech(model: object) -> None:
    if speech_of(model):
        raise OptionError("this is a speech model. Use `graphkiln transcribe`, or gk.Transcriber in Python.")
