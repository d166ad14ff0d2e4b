"""`Generator`, and the iterators of tokens that it gives."""

from __future__ import annotations

import json
from collections import deque
from collections.abc import Iterator, Mapping, Sequence
from numbers import Integral
from typing import Any, Literal, Self

import numpy as np

from graphkiln.base.calls import check_keywords, explain_calls
from graphkiln.base.dtypes import Array
from graphkiln.base.errors import InputError, OptionError
from graphkiln.base.once import once
from graphkiln.base.records import record
from graphkiln.format import language
from graphkiln.format.encoding import decode
from graphkiln.generation.engine import Engine, Request
from graphkiln.generation.pages import PagePool
from graphkiln.generation.sampling import sample, with_choices
from graphkiln.generation.text import TextStream, open_tokenizer, render_chat
from graphkiln.runtime.core.compiled import CompiledModel, attachment_of
from graphkiln.runtime.core.executor import Executor

Reason = Literal["eos", "stop", "length", "context"]


@record
class Token:
    """`text` is all that has become certain with this token. It is empty if the model has no tokenizer."""

    id: int
    text: str


class Generation(Iterator[Token]):
    """The tokens that follow one prompt. Those of several generations are computed together."""

    def __init__(
        self, engine: Engine, request: Request, stream: TextStream | None, end_ids: Sequence[int], limit: Reason
    ) -> None:
        self._engine, self._request, self._stream, self._end_ids, self._limit = engine, request, stream, end_ids, limit
        self._reason: Reason | None = None
        # The last of these waits for the next token if text is held back, since it must carry that if none follows.
        self._queue = deque[Token]()
        self.prompt_tokens, self.text = len(request.tokens), ""

    @property
    def finish_reason(self) -> Reason | None:
        """Why it ended, once all its tokens have been taken."""
        return None if self._queue else self._reason

    @property
    def reused_tokens(self) -> int:
        """How many tokens of the prompt were in the cache already."""
        return self._request.reused

    def __next__(self) -> Token:
        while not self._reason and len(self._queue) <= bool(self._queue and self._stream and self._stream.is_holding):
            self._fetch()
        if not self._queue:
            raise StopIteration
        self.text += (token := self._queue.popleft()).text
        return token

    def _fetch(self) -> None:
        token, stream, request = self._engine.next_token(self._request), self._stream, self._request
        if token is not None and token not in self._end_ids:
            self._queue.append(Token(token, stream.push(token) if stream else ""))
            if not (stream and stream.stopped) and not (request.ended and not request.ready and not request.error):
                return
        if stream and stream.is_holding and not stream.stopped:
            self._queue[-1] = Token(self._queue[-1].id, self._queue[-1].text + stream.flush())
        request.ended = True
        self._reason = "stop" if stream and stream.stopped else "eos" if token in self._end_ids else self._limit

    def close(self) -> None:
        """End it early, and give back its pages. Dropping it does the same."""
        self._request.ended, self._reason = True, self._reason or "stop"
        self._queue.clear()

    __del__ = close


@explain_calls
class Generator:
    """Owns the key-value cache of a language model. Threads may share it."""

    def __init__(self, model: CompiledModel, threads: int | None = None, context: int | None = None) -> None:
        if not isinstance(model, CompiledModel) or not (stored := attachment_of(model, language.SETTINGS)):
            raise OptionError(f"a Generator needs a Model from compile_language_model, not {model!r:.80}")
        self._model = model
        self._settings: language.LanguageModel = decode(language.LanguageModel, json.loads(stored))
        self.context = self._settings.context if context is None else _count("context", context, 1)
        if self.context > self._settings.context:
            raise OptionError(f"context= cannot be {context:,}, since the model's limit is {self._settings.context:,}")
        cache, self._vocabulary = model.inputs[-1], int(model.outputs[0].shape[1])
        pool = PagePool(tuple(map(int, cache.shape[1:])), cache.dtype, self.context)
        self._engine = Engine(Executor(model, threads), pool)

    @once
    def _tokenizer(self) -> Any:
        stored = attachment_of(self._model, language.TOKENIZER)
        return stored and open_tokenizer(stored)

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
        tokens, stops = self._ids(prompt), [stop] if isinstance(stop, str) else stop or []
        rules = {"temperature": temperature, "top_k": top_k, "top_p": top_p, "min_p": min_p}
        sampling = with_choices(self._settings.sampling, rules | {"repetition_penalty": repetition_penalty})
        if not isinstance(stops, list | tuple) or not all(x and isinstance(x, str) for x in stops):
            raise OptionError(f"stop= takes a string or a list of them, none of which is empty, not {stop!r}")
        if stops and not self._tokenizer:
            raise OptionError("stop= needs a tokenizer, and this model has none")
        if not (room := self.context - len(tokens)):
            raise InputError(f"the prompt has {len(tokens):,} tokens, which leaves no room in the context for another")
        most = room + 1 if max_tokens is None else _count("max_tokens", max_tokens, 0)
        seed, end = None if seed is None else _count("seed", seed, 0), len(tokens) + min(most, room)
        random = np.random.default_rng(seed) if sampling.temperature else None
        end_ids = () if ignore_eos else self._settings.end_ids

        def choose(logits: Array, earlier: Sequence[int]) -> tuple[int, bool]:
            token = sample(logits, earlier, sampling, random)
            return token, token in end_ids or len(earlier) + 1 == end

        stream = TextStream(self._tokenizer, tokens, stops) if self._tokenizer else None
        request = Request(tokens, choose, ended=not most)
        generation = Generation(self._engine, request, stream, end_ids, "length" if most <= room else "context")
        self._engine.add(request)
        return generation

    def chat(
        self, messages: Sequence[Mapping[str, Any]], *, template: Mapping[str, Any] | None = None, **options: Any
    ) -> Generation:
        """The assistant's answer. `template` has variables for the chat template, and the rest is as for `generate`."""
        check_keywords(Generator.generate, options)
        return self.generate(self._encode(render_chat(self._settings, messages, template or {}), False), **options)

    @explain_calls
    def logits(self, ids: Sequence[int]) -> Array:
        """float32 [len(ids), vocabulary], for the token after each one."""
        return self._engine.logits(self._ids(ids), self._vocabulary)

    def close(self) -> None:
        self._engine.close()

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
        return list(self._tokenizer.encode(text, add_special_tokens=add_special_tokens).ids)

    def _ids(self, prompt: Any) -> list[int]:
        ids = self._encode(prompt, True) if isinstance(prompt, str) else getattr(prompt, "tolist", lambda: prompt)()
        if not isinstance(ids, list | tuple | range) or not all(
            isinstance(x, Integral) and not isinstance(x, bool) for x in ids
        ):
            raise InputError(f"a prompt is a text or a list of token ids, not {prompt!r:.80}")
        if not 0 < len(ids) <= self.context:
            raise InputError(
                f"the prompt has {len(ids):,} tokens, and may have from 1 to the context, {self.context:,}"
            )
        if outside := [x for x in ids if not 0 <= x < self._vocabulary]:
            raise InputError(f"the token id {outside[0]} is outside the vocabulary of {self._vocabulary:,}")
        return list(map(int, ids))


def _count(name: str, value: Any, least: int) -> int:
    if not isinstance(value, Integral) or isinstance(value, bool) or int(value) < least:
        raise OptionError(f"{name}= must be a whole number from {least} on, not {value!r}")
    return int(value)
