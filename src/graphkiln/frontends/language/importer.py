"""From the files of a language model to the graph of one step, with all that generating text needs attached."""

import json
import os
import re
import zlib

from graphkiln.base.errors import OptionError, UnsupportedError, within
from graphkiln.format import language
from graphkiln.format.encoding import encode
from graphkiln.frontends.language.architectures import ARCHITECTURES
from graphkiln.frontends.language.decoder import Decoder
from graphkiln.frontends.language.gguf import read_gguf
from graphkiln.frontends.language.hub_folder import read_folder
from graphkiln.frontends.language.source import LanguageSource
from graphkiln.graph import Graph

# Buffers that older checkpoints store, and that follow from the settings.
_DERIVED = re.compile(r"(rotary_emb\.inv_freq|\.attn\.(masked_)?bias)$")


def import_model(source: LanguageSource) -> Graph:
    with within(source.path):
        checkpoint = read_folder(source.path) if os.path.isdir(source.path) else read_gguf(source.files)
        if checkpoint.is_quantised and source.weights not in (None, "f32"):
            raise OptionError(
                f"{source.path} is quantised already, and rounding it again to {source.weights} would lose more"
            )
        name, decoder = (
            checkpoint.settings.entries.get("model_type"),
            Decoder(checkpoint, source.weights, source.open_quantiser()),
        )
        if not isinstance(name, str) or name not in ARCHITECTURES:
            raise UnsupportedError(
                f"the architecture {name!r} is not supported. These are: {', '.join(ARCHITECTURES)}."
            )
        checkpoint.settings.require(quantization_config=None)
        decoder.progress = source.progress
        logits = ARCHITECTURES[name](decoder)
        if unread := [tensor for tensor in decoder.unread if not _DERIVED.search(tensor)]:
            raise UnsupportedError(f"{name} has no use for the tensor {unread[0]!r}, or for {len(unread) - 1} others")
    texts = checkpoint.chat_template, tuple(checkpoint.special_tokens.items())
    settings = language.LanguageModel(
        name, decoder.context, checkpoint.end_ids, checkpoint.sampling, *texts, decoder.short_context
    )
    attachments = {language.SETTINGS: json.dumps(encode(settings)).encode()}
    if checkpoint.tokenizer:
        attachments[language.TOKENIZER] = zlib.compress(checkpoint.tokenizer, 1)
    return Graph(decoder.inputs, (logits,), ("logits",), attachments=attachments)
