"""Sentence embeddings from an ONNX model."""

import numpy as np
import onnxruntime
from huggingface_hub import hf_hub_download
from tokenizers import Padding, Tokenizer, Truncation


class Embedder:
    """Adds a unit vector `embedding` to each row of a batch. Each worker builds one of these."""

    def __init__(self, model: str, max_tokens: int = 256) -> None:
        tokenizer = Tokenizer.from_file(hf_hub_download(model, "tokenizer.json"))
        tokenizer.truncation = Truncation(max_tokens)
        tokenizer.padding = Padding()
        self.tokenizer = tokenizer.compile()
        options = onnxruntime.SessionOptions()
        options.intra_op_num_threads = 1  # The workers share out the cores.
        self.session = onnxruntime.InferenceSession(hf_hub_download(model, "onnx/model.onnx"), options)

    def __call__(self, batch: dict) -> dict:
        encoded = self.tokenizer.encode_batch(list(batch["text"]))
        ids = np.array([each.ids for each in encoded], np.int64)
        mask = np.array([each.attention_mask for each in encoded], np.int64)
        inputs = {"input_ids": ids, "attention_mask": mask, "token_type_ids": np.zeros_like(ids)}
        (states,) = self.session.run(["last_hidden_state"], inputs)
        # The model was trained on the mean over the real tokens, which has the direction of their sum.
        total = np.einsum("btd,bt->bd", states, mask.astype(np.float32))
        return {**batch, "embedding": total / np.linalg.norm(total, axis=1, keepdims=True)}
