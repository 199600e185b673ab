"""Format 1 found a file's encoding by itself. Its runs resume once they name it. Never edit the JSON."""

import json
from pathlib import Path

import pytest

from pipeline import CheckpointError, Pipeline, sources

STORED = json.loads(Path(__file__).with_name("version_1_encodings.json").read_text())
WORDS = ["é€" * (n % 7) + "ü" for n in range(120)]
TEXTS = {
    "csv": "n,größe\n" + "".join(f"{n},{word}\n" for n, word in enumerate(WORDS)),
    "jsonl": "".join(f'{{"n": {n}, "t": "{word}"}}\n' for n, word in enumerate(WORDS)),
}


def pipeline(folder, name, encoding=None):
    kind, stored_as, _, order = name.split()
    path = folder / f"rows.{kind}"
    path.write_bytes(TEXTS[kind].encode(stored_as))
    source = getattr(sources, kind)(path, encoding=encoding or stored_as, shuffle_bytes=1500)
    return Pipeline(source, shuffle=order == "shuffled")


@pytest.mark.parametrize("name", STORED)
def test_a_position_resumes_at_the_same_record_and_again_later(tmp_path, items, name):
    pipe = pipeline(tmp_path, name)
    with pipe.open(position=bytes.fromhex(STORED[name]["position"])) as run:
        rows = [next(run) for _ in range(30)]
        later = run.position()
    rows += items(pipe, position=later)
    assert [tuple(row.values()) for row in rows] == [(n, WORDS[n]) for n in STORED[name]["rest"]]


@pytest.mark.parametrize("name", ["csv cp1252 found ordered", "csv cp1252 named ordered"])
def test_another_encoding_than_it_was_read_with_is_refused(tmp_path, items, name):
    with pytest.raises(CheckpointError, match="cp1251"):
        items(pipeline(tmp_path, name, "cp1251"), position=bytes.fromhex(STORED[name]["position"]))
