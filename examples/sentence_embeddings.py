"""Rank sentences by meaning, with MiniLM as it is published. It downloads 90 MB once.

uv run --group examples examples/sentence_embeddings.py
"""

import numpy as np
from huggingface_hub import hf_hub_download
from tokenizers import Tokenizer

import tvm_ep

REPOSITORY = "Xenova/all-MiniLM-L6-v2"

tokenizer = Tokenizer.from_file(hf_hub_download(REPOSITORY, "tokenizer.json"))
tokenizer.enable_padding()
session = tvm_ep.InferenceSession(hf_hub_download(REPOSITORY, "onnx/model.onnx"), provider="tvm")


def embed(sentences):
    """One compiled program serves every batch size and length."""
    encodings = tokenizer.encode_batch(sentences)
    ids = np.array([encoding.ids for encoding in encodings])
    mask = np.array([encoding.attention_mask for encoding in encodings])
    feeds = {"input_ids": ids, "attention_mask": mask, "token_type_ids": np.zeros_like(ids)}
    tokens = session.run(None, feeds)[0]
    sums = (tokens * mask[..., None]).sum(axis=1)
    return sums / np.linalg.norm(sums, axis=1, keepdims=True)


answers = ["The train leaves at noon.", "Knead the dough, then let it rise.", "Owls hunt at night."]
scores = embed(answers) @ embed(["How do I bake bread?"])[0]
for score, answer in sorted(zip(scores, answers, strict=True), reverse=True):
    print(f"{score:5.2f}  {answer}")
print(session.report())
