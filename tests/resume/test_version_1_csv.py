"""Format 1 guessed at CSV files that are refused now. Its runs resume as they were. Never edit the JSON."""

import json
from pathlib import Path

import pytest

from pipeline import Pipeline, PipelineError, sources

STORED = json.loads(Path(__file__).with_name("version_1_csv.json").read_text())


@pytest.mark.parametrize("name", STORED)
def test_a_position_in_an_unclear_file_gives_the_rows_that_it_would_have(tmp_path, items, name):
    (tmp_path / "a.csv").write_text(STORED[name]["text"])
    pipe = Pipeline(sources.csv(tmp_path / "a.csv"))
    with pytest.raises(PipelineError):
        items(pipe)
    assert items(pipe, position=bytes.fromhex(STORED[name]["position"])) == STORED[name]["rest"]
