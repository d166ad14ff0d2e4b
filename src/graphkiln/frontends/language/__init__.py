"""The front end for language models, from a Hugging Face folder or a GGUF file. It needs no PyTorch."""
