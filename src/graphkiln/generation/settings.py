"""Reading what a compiled language model says of itself."""

import json

from graphkiln.format.encoding import decode
from graphkiln.format.language import SETTINGS, LanguageModel
from graphkiln.runtime.core.compiled import CompiledModel, attachment_of


def language_of(model: object) -> LanguageModel | None:
    """None if it is not a language model."""
    stored = attachment_of(model, SETTINGS) if isinstance(model, CompiledModel) else None
    return decode(LanguageModel, json.loads(stored)) if stored else None
