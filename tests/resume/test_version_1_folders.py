"""A run of format 1 keeps the files and samples that it began with. Never regenerate the JSON file."""

import io
import json
import tarfile
from pathlib import Path

import fsspec
import pytest

from pipeline import CheckpointError, Pipeline, sources

NAMES = ["1", "10", "2", "_x9", "a1", "a[1]", "._a", "_sub/b", "test-0", "train-0"]
PIPELINES = {
    "folder": Pipeline(sources.text("texts"), shuffle=True, epochs=2),
    "glob": Pipeline(sources.text("texts/**/*.txt")),
    "remote glob": Pipeline(sources.text("memory://version-1/*.txt")),
    "remote brackets": Pipeline(sources.text("memory://version-1/a[1].txt"), epochs=3),
    "zip": Pipeline(sources.zip([sources.text("texts/[0-9]*.txt"), range(3)])),
    "tar as text": Pipeline(sources.text("b.tar")).take(4),
    "tar": Pipeline(sources.webdataset("a.tar")),
}


def write_data():
    for name in NAMES:
        fsspec.filesystem("memory").pipe(f"/version-1/{name}.txt", name.encode())
        Path("texts", name).parent.mkdir(exist_ok=True)
        Path("texts", f"{name}.txt").write_text(name)
    with tarfile.open("a.tar", "w") as archive:
        for name in ("a.txt", "b.txt", "a.cls", "22.05.txt", "22.05.cls", "22.06.txt"):
            member = tarfile.TarInfo(name)
            member.size = 1
            archive.addfile(member, io.BytesIO(b"1"))
    with tarfile.open("b.tar", "w") as archive:
        member = tarfile.TarInfo("b.txt")
        member.size = 10
        archive.addfile(member, io.BytesIO(b"a\nb\nc\nd\ne\n"))


@pytest.fixture
def stored(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    write_data()
    yield json.loads(Path(__file__).with_name("version_1_folders.json").read_text())
    fsspec.filesystem("memory").rm("/version-1", recursive=True)


@pytest.mark.parametrize("name", PIPELINES)
def test_it_goes_on_as_it_began_through_further_positions(stored, name):
    with PIPELINES[name].open(position=bytes.fromhex(stored[name]["position"])) as run:
        first, position = next(run), run.position()
    with PIPELINES[name].open(position=position) as run:
        assert json.loads(json.dumps([first, *run])) == stored[name]["rest"]


def test_it_is_refused_if_what_it_knew_of_the_contents_has_changed(stored):
    Path("texts/1.txt").write_text("9")
    with (
        pytest.raises(CheckpointError),
        PIPELINES["glob"].open(position=bytes.fromhex(stored["glob"]["position"])),
    ):
        pass
