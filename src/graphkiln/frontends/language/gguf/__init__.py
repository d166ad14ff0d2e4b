"""Reading llama.cpp's GGUF files."""

from graphkiln.frontends.language.gguf.model import read_gguf

__all__ = ["read_gguf"]
