"""`files(data=False)` gives paths, and never opens the files."""

import pytest

from pipeline import Pipeline, sources
from pipeline.errors import ChangedError
from pipeline.testing import check_resume


@pytest.fixture
def videos(tmp_path):
    paths = [tmp_path / "videos" / kind / f"{n}.jpg" for kind in ("cat", "dog") for n in range(2)]
    for path in paths:
        path.parent.mkdir(parents=True, exist_ok=True)
        with path.open("wb") as file:
            file.truncate(3 << 30)
    return paths


def test_files_of_any_size_are_not_opened_even_for_a_checkpoint(videos, tmp_path, items, monkeypatch):
    opened = []
    monkeypatch.setattr("pipeline.sources.filesystem.data_file.DataFile.open_stored", opened.append)
    pipe = Pipeline(sources.files(tmp_path / "videos", data=False)).map(dict, workers=2)
    assert items(pipe, run_dir=tmp_path / "run") == [{"path": str(path)} for path in videos]
    assert items(pipe, run_dir=tmp_path / "run") == []
    assert opened == []


def test_paths_shuffle_resume_and_keep_their_labels(videos, tmp_path):
    rows = check_resume(Pipeline(sources.images(tmp_path / "videos", data=False), shuffle=True))
    assert sorted((row["path"], row["label"]) for row in rows) == [
        (str(path), i // 2) for i, path in enumerate(videos)
    ]


def test_a_file_that_was_written_since_refuses_a_resume(videos, tmp_path, items):
    pipe = Pipeline(sources.files(tmp_path / "videos", data=False))
    with pipe.open() as run:
        next(run)
        position = run.position()
    with videos[2].open("r+b") as file:
        file.write(b"new")
    with pytest.raises(ChangedError, match=r"dog/0\.jpg.* was written or copied since"):
        items(pipe, position=position)
    assert len(items(pipe, position=position, accept_changes=True)) == 3
