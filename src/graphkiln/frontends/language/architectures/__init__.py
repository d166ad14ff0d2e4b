"""One file for each architecture, with a function `logits(decoder)`. The table is by transformers' `model_type`."""

from collections.abc import Callable

from graphkiln.frontends.language.architectures import llama
from graphkiln.frontends.language.decoder import Decoder
from graphkiln.graph import Value

ARCHITECTURES: dict[str, Callable[[Decoder], Value]] = {
    "llama": llama.logits,
    "mistral": llama.logits,
}
