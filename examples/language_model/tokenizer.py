"""A token is a byte of UTF-8, or the mark that ends a document."""

import numpy as np

END = 256
VOCABULARY = 257


def encode(row):
    return {"tokens": np.array([*row["text"].encode(), END], np.int32)}
