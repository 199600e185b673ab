"""A run folder of format 2 that has the log of a `unique`, stopped after three items."""

import shutil
from pathlib import Path

from pipeline import Pipeline


def test_the_stored_values_are_still_known(tmp_path, items):
    folder = shutil.copytree(Path(__file__).with_name("version_2_unique") / "stopped", tmp_path / "run")
    assert items(Pipeline(["a", 1, [0.5], "a", 1.0, (0.5,), "b"]).unique(), run_dir=folder) == ["b"]
