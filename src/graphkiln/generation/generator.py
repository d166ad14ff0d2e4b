"""`Generator`, which checks what is asked for and hands it to the engine."""

from __future__ import annotations

import os
from collections.abc import Mapping, Sequence
from functools import cache, partial
from numbers import Integral
from typing import Any, NoReturn, Self

from graphkiln.base.calls import CallError, check_keywords, explain_calls
from graphkiln.base.dtypes import Array
from graphkiln.base.errors import InputError, OptionError
from graphkiln.format import language
from graphkiln.generation.engine import Engine, Request
from graphkiln.generation.pages import PagePool
from graphkiln.generation.sampling import sample, with_choices
from graphkiln.generation.text import open_tokenizer, render_chat
from graphkiln.generation.tokens import Generation, Transcript
from graphkiln.runtime.core.attachments import language_of, refuse_speech
from graphkiln.runtime.core.compiled import CompiledModel, attachment_of
from graphkiln.runtime.core.executor import Executor


class _Chat(list[int]):
    """A prompt whose text the answer does not continue, so that its first word loses its leading space."""


@explain_calls
class Generator:
    """Owns the key-value cache of a language model. Threads may share it."""

    def __init__(self, model: CompiledModel, threads: int | None = None, context: int | None = None) -> None:
        refuse_speech(model)
        if not (settings := language_of(model)):
            raise OptionError(f"a Generator needs a Model from compile_language_model, not {model!r:.80}")
        self._settings, stored = settings, attachment_of(model, language.TOKENIZER)
        self._tokenizer = cache(partial(open_tokenizer, stored)) if stored else None
        self.context = self._settings.context if context is None else _count("context", context, 1)
        if self.context > self._settings.context:
            raise OptionError(f"context= cannot be {context:,}, since the model's limit is {self._settings.context:,}")
        pages, self._vocabulary = model.inputs[-1], int(model.outputs[0].shape[1])
        pool = PagePool(tuple(map(int, pages.shape[1:])), pages.dtype, self.context)
        self._engine = Engine(Executor(model, threads), pool, short_context=self._settings.short_context)

    @explain_calls
    def generate(
        self,
        prompt: str | Sequence[int],
        *,
        max_tokens: int | None = None,
        temperature: float | None = None,
        top_k: int | None = None,
        top_p: float | None = None,
        min_p: float | None = None,
        repetition_penalty: float | None = None,
        seed: int | None = None,
        stop: str | Sequence[str] | None = None,
        ignore_eos: bool = False,
    ) -> Generation:
        """The tokens that follow a text, or a list of ids. What is not given is as the model's own defaults say."""
        tokens, stops = self._ids(prompt), [] if stop is None else [stop] if isinstance(stop, str) else stop
        rules = {"temperature": temperature, "top_k": top_k, "top_p": top_p, "min_p": min_p}
        sampling = with_choices(self._settings.sampling, rules | {"repetition_penalty": repetition_penalty})
        if not isinstance(stops, list | tuple) or not all(x and isinstance(x, str) for x in stops):
            raise OptionError(f"stop= takes a string or a list of them, none of which is empty, not {stop!r}")
        if stops and not self._tokenizer:
            raise OptionError("stop= needs a tokenizer, and this model has none")
        if not (room := self.context - len(tokens)):
            raise InputError(f"the prompt has {len(tokens):,} tokens, which leaves no room in the context for another")
        most = room + 1 if max_tokens is None else _count("max_tokens", max_tokens, 0)
        choose = partial(sample, sampling, int.from_bytes(os.urandom(16)) if seed is None else _count("seed", seed, 0))
        end_ids = () if ignore_eos else self._settings.end_ids
        request = Request(tokens, len(tokens), len(tokens) + min(most, room), end_ids, choose)
        start = len(tokens) if isinstance(prompt, _Chat) else 0
        transcript = Transcript(self._engine, request, self._tokenizer, start, tuple(stops))
        generation = Generation(self._engine, request, transcript, "length" if most <= room else "context")
        self._engine.add(request)
        return generation

    @explain_calls
    def chat(
        self, messages: Sequence[Mapping[str, Any]], *, template: Mapping[str, Any] | None = None, **options: Any
    ) -> Generation:
        """The assistant's answer. `template` has variables for the chat template, and the rest is as for `generate`."""
        check_keywords(Generator.generate, options, ["template"])
        prompt = render_chat(self._settings, messages, {} if template is None else template)
        return self.generate(_Chat(self._encode(prompt, False)), **options)

    @explain_calls
    def logits(self, ids: Sequence[int]) -> Array:
        """float32 [len(ids), vocabulary], for the token after each one."""
        return self._engine.logits(self._ids(ids), self._vocabulary)

    def close(self) -> None:
        self._engine.close()

    def __reduce__(self) -> NoReturn:
        raise CallError("a Generator cannot be pickled or copied. Send its Model, and make a Generator from that.")

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *details: object) -> None:
        self.close()

    def _encode(self, text: str, add_special_tokens: bool) -> list[int]:
        if not self._tokenizer:
            raise InputError("this model has no tokenizer, so its prompt must be a list of ids")
        try:
            text.encode()
        except UnicodeEncodeError as error:
            raise InputError(f"the prompt is not valid text: {error}") from None
        return list(self._tokenizer().encode(text, add_special_tokens=add_special_tokens).ids)

    def _ids(self, prompt: Any) -> list[int]:
        ids = self._encode(prompt, True) if isinstance(prompt, str) else getattr(prompt, "tolist", lambda: prompt)()
        if not isinstance(ids, list | tuple | range) or not all(
            isinstance(x, Integral) and not isinstance(x, bool) for x in ids
        ):
            raise InputError(f"a prompt is a text or a list of token ids, not {prompt!r:.80}")
        if not ids:
            raise InputError("the prompt is empty, and needs at least one token")
        if len(ids) > self.context:
            raise InputError(f"the prompt has {len(ids):,} tokens, but the context holds only {self.context:,}")
        if outside := [x for x in ids if not 0 <= x < self._vocabulary]:
            raise InputError(f"the token id {outside[0]} is outside the vocabulary of {self._vocabulary:,}")
        return list(map(int, ids))


def _count(name: str, value: Any, least: int) -> int:
    if not isinstance(value, Integral) or isinstance(value, bool) or int(value) < least:
        raise OptionError(f"{name}= must be a whole number from {least} on, not {value!r}")
    return int(value)
