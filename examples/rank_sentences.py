"""Rank sentences by how close they are in meaning to a query, with MiniLM.

    pip install ".[examples]"
    python examples/rank_sentences.py [QUERY [SENTENCE ...]]

The model is compiled once. Its batch size and sequence length stay symbolic, so it takes texts of any shape.
"""

import argparse

import numpy as np
from huggingface_hub import hf_hub_download
from tokenizers import Tokenizer

import graphkiln as gk

REPOSITORY = "Xenova/all-MiniLM-L6-v2"
LONGEST = 256
QUERY = "How do I make my neural network run faster?"
SENTENCES = [
    "The bread needs another ten minutes in the oven.",
    "Compiling a deep learning model to native code cuts its inference time.",
    "She ran the marathon in under three hours.",
    "Fusing operators saves memory traffic on the processor.",
    "The network was down for most of the morning.",
]


def embed(model: gk.Model, tokenizer: Tokenizer, texts: list[str]) -> np.ndarray:
    """A unit vector for each text: the direction of the sum of its tokens' vectors."""
    encodings = tokenizer.encode_batch(texts)
    ids = np.array([encoding.ids for encoding in encodings])
    mask = np.array([encoding.attention_mask for encoding in encodings])
    outputs = model.run({"input_ids": ids, "attention_mask": mask, "token_type_ids": np.zeros_like(ids)})
    vectors = (outputs["last_hidden_state"] * mask[..., None]).sum(axis=1)
    return vectors / np.linalg.norm(vectors, axis=1, keepdims=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("query", nargs="?", default=QUERY)
    parser.add_argument("sentences", nargs="*", default=SENTENCES)
    args = parser.parse_args()

    tokenizer = Tokenizer.from_file(hf_hub_download(REPOSITORY, "tokenizer.json"))
    tokenizer.enable_padding()
    tokenizer.enable_truncation(LONGEST)
    model = gk.compile(hf_hub_download(REPOSITORY, "onnx/model.onnx"), dims={"sequence_length": (1, LONGEST)})

    scores = embed(model, tokenizer, args.sentences) @ embed(model, tokenizer, [args.query])[0]
    print(args.query)
    for index in np.argsort(-scores):
        print(f"{scores[index]:6.2f}  {args.sentences[index]}")


if __name__ == "__main__":
    main()
