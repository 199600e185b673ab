import shutil
from pathlib import Path

import numpy as np
import pyarrow.parquet
import pytest

EXAMPLE = Path(__file__).parents[2] / "examples/embeddings"


@pytest.fixture
def model():
    hub = pytest.importorskip("huggingface_hub")
    for name in ("tokenizer.json", "onnx/model.onnx"):
        try:
            hub.hf_hub_download("Xenova/all-MiniLM-L6-v2", name)
        except Exception as error:
            pytest.skip(f"the model cannot be had: {type(error).__name__}")


@pytest.mark.filterwarnings("ignore")
def test_only_new_texts_are_embedded_and_like_ones_are_neighbours(model, run_example, tmp_path):
    texts, output = tmp_path / "texts", tmp_path / "embeddings"
    texts.mkdir()
    for day in ("monday", "friday"):
        shutil.copy(EXAMPLE / f"{day}.jsonl", texts)
        run_example("embeddings", tmp_path / "run", TEXTS=texts, EMBEDDINGS=output)
    old, new = (pyarrow.parquet.read_table(part).to_pydict() for part in sorted(output.iterdir()))
    assert (old["id"], new["id"]) == ([1, 2, 3, 4], [5, 6, 7])
    vectors = np.array(new["embedding"])
    assert vectors.shape == (3, 384) and np.allclose(np.linalg.norm(vectors, axis=1), 1, atol=1e-5)
    nearest = (vectors @ np.array(old["embedding"]).T).argmax(axis=1)
    assert [old["id"][i] for i in nearest] == [4, 1, 2]
