"""Between tokens and text: the tokenizer, the chat template, and streaming."""

import json
import re
import time
import zlib
from collections.abc import Mapping, Sequence
from typing import Any, NoReturn

from graphkiln.base.errors import InputError, KilnError, ModelError
from graphkiln.base.extras import import_extra
from graphkiln.format.language import LanguageModel

# A token's text may depend on those before it, as its leading space does.
_CONTEXT = 6
_GENERATION = re.compile(r"{%(-?)\s*(end|)generation\s*(-?)%}")


def open_tokenizer(compressed: bytes) -> Any:
    tokenizers = import_extra("tokenizers", "llm")
    try:
        tokenizer = tokenizers.Tokenizer.from_buffer(zlib.decompress(compressed).removeprefix(b"\xef\xbb\xbf"))
    except Exception as error:  # it raises no class of its own
        raise ModelError(f"the model's tokenizer cannot be read: {error}") from None
    # Some files ask for these, which would cut a prompt silently.
    tokenizer.no_truncation()
    tokenizer.no_padding()
    return tokenizer


def render_chat(settings: LanguageModel, messages: Any, variables: Mapping[str, Any]) -> str:
    """The prompt for the assistant's next message. A template is a stranger's code, so it runs in Jinja's sandbox."""
    if settings.chat_template is None:
        raise InputError("this model has no chat template. Give it a plain prompt with `generate`.")
    if (
        not isinstance(messages, list | tuple)
        or not messages
        or not all(isinstance(x, Mapping) and "role" in x for x in messages)
    ):
        raise InputError(f'messages are a list such as [{{"role": "user", "content": "Hello"}}], not {messages!r:.80}')

    def refuse(problem: str) -> NoReturn:
        raise InputError(f"the chat template refuses these messages: {problem}")

    sandbox = import_extra("jinja2.sandbox", "llm").ImmutableSandboxedEnvironment
    environment = sandbox(trim_blocks=True, lstrip_blocks=True, extensions=["jinja2.ext.loopcontrols"])
    environment.filters["tojson"] = lambda x, ensure_ascii=False, **rest: json.dumps(
        x, ensure_ascii=ensure_ascii, **rest
    )
    environment.globals.update(raise_exception=refuse, strftime_now=time.strftime)
    given = {**dict(settings.special_tokens), "add_generation_prompt": True, **variables, "messages": messages}
    try:
        # These tags only mark the assistant's words for training.
        source = _GENERATION.sub(r"{%\1 \2with \3%}", settings.chat_template)
        return str(environment.from_string(source).render(given))
    except KilnError:
        raise
    except Exception as error:  # a template can raise anything
        raise InputError(f"the chat template fails on these messages: {type(error).__name__}: {error}") from None


class TextStream:
    """The text of each new token. What may be half a character, or the start of a stop string, is held back."""

    def __init__(self, tokenizer: Any, prompt: Sequence[int], stops: Sequence[str]) -> None:
        self._tokenizer, self._stops = tokenizer, stops
        # The latest tokens, of which the first `_done` have given their text.
        self._window = list(prompt[-_CONTEXT:])
        self._done, self._held, self.stopped = len(self._window), "", False

    @property
    def is_holding(self) -> bool:
        return bool(self._held) or self._done < len(self._window)

    def push(self, token: int) -> str:
        self._window.append(token)
        return self._advance(at_end=False)

    def flush(self) -> str:
        return self._advance(at_end=True)

    def _advance(self, at_end: bool) -> str:
        before, after = (str(self._tokenizer.decode(x)) for x in (self._window[: self._done], self._window))
        if after.endswith("\ufffd") and not at_end and len(self._window) - self._done < _CONTEXT:
            return ""
        # The prompt may end in half a character, which is then whole only now.
        text = self._held + after[len(before if after.startswith(before) else before.rstrip("\ufffd")) :]
        if after != before:
            del self._window[: self._done]
        self._done = len(self._window)
        if found := [at for stop in self._stops if (at := text.find(stop)) >= 0]:
            self._held, self.stopped = "", True
            return text[: min(found)]
        starts = (at for at in range(len(text)) if any(stop.startswith(text[at:]) for stop in self._stops))
        end = len(text) if at_end else next(starts, len(text))
        self._held = text[end:]
        return text[:end]
