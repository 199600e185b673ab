"""A resume is refused if any file's data changed, and goes on if the files were only moved or copied."""

import contextlib
import itertools
import os
import shutil
import threading

import fsspec
import pytest

from pipeline import CheckpointError, Pipeline, sources
from pipeline.sources.filesystem import data_file, file_set


def position_in(path):
    with Pipeline(sources.text(path)).open() as run:
        next(run)
        return run.position()


def second_line(path, position, **options):
    with Pipeline(sources.text(path)).open(position=position, **options) as run:
        return next(run)["text"]


def edit(path, at):
    """Changes one byte, and keeps the file's size and mtime."""
    before = path.stat()
    with path.open("r+b") as file:
        file.seek(at)
        file.write(b"#")
    os.utime(path, ns=(before.st_atime_ns, before.st_mtime_ns))


@pytest.fixture
def folder(tmp_path):
    """300 small files and a large one."""
    (folder := tmp_path / "data").mkdir()
    for n in range(300):
        (folder / f"{n:03}.txt").write_text(f"{n}a\n{n}b\n")
    (folder / "large.txt").write_bytes(b"line\n" * 2_000_000)
    return folder


@pytest.mark.parametrize(("name", "at"), [("001.txt", 0), ("157.txt", 4), ("large.txt", 5_123_457)])
def test_one_changed_byte_in_any_file_is_refused(folder, name, at):
    position = position_in(folder)
    assert len(position) < 1500
    edit(folder / name, at)
    for options in ({}, {"accept_changes": True}):
        with pytest.raises(CheckpointError, match=r"contents of a file from .* have changed"):
            second_line(folder, position, **options)


def test_a_copy_resumes_on_another_disk_or_store(folder, tmp_path):
    position = position_in(folder)
    copy = shutil.copytree(folder, tmp_path / "copy", copy_function=shutil.copyfile)
    assert second_line(copy, position) == "0b"
    memory = fsspec.filesystem("memory")
    memory.put(str(folder), "/copied", recursive=True)
    try:
        assert second_line("memory://copied", position) == "0b"
        memory.pipe("/copied/299.txt", b"299b\n299a\n")
        with pytest.raises(CheckpointError, match="have changed"):
            second_line("memory://copied", position)
    finally:
        memory.rm("/copied", recursive=True)


def test_files_are_not_read_for_a_run_that_saves_nothing_or_finds_them_untouched(folder, monkeypatch):
    position, opened, open_stored = position_in(folder), set(), data_file.DataFile.open_stored
    monkeypatch.setattr(
        data_file.DataFile, "open_stored", lambda file: opened.add(file.name) or open_stored(file)
    )
    for given in (None, position):
        with Pipeline(sources.text(folder)).open(position=given, eager=True) as run:
            next(run)
            assert given is None or run.position()
    assert str(folder / "large.txt") not in opened


def test_data_beyond_the_digest_resumes_only_with_its_times_or_by_consent(folder, tmp_path, monkeypatch):
    monkeypatch.setattr(file_set, "_QUICK_BYTES", 1000)
    monkeypatch.setattr(file_set.FileSet, "_digest_slowly", lambda self: None)
    position = position_in(folder)
    assert second_line(shutil.copytree(folder, tmp_path / "with times"), position) == "0b"
    copy = shutil.copytree(folder, tmp_path / "without", copy_function=shutil.copyfile)
    with pytest.raises(CheckpointError, match=r"written or copied.*accept.changes"):
        second_line(copy, position)
    assert second_line(copy, position, accept_changes=True) == "0b"


def test_large_data_is_digested_in_the_background(folder, tmp_path, monkeypatch):
    done, digest_slowly = threading.Event(), file_set.FileSet._digest_slowly
    monkeypatch.setattr(file_set, "_QUICK_BYTES", 1000)
    monkeypatch.setattr(file_set.FileSet, "_digest_slowly", lambda self: digest_slowly(self) or done.set())
    with Pipeline(sources.text(folder)).open(run_dir=tmp_path / "run") as run:
        next(run)
        assert done.wait(60)
        position = run.position()
    assert (
        second_line(shutil.copytree(folder, tmp_path / "copy", copy_function=shutil.copyfile), position)
        == "0b"
    )


def test_a_digest_that_was_cut_off_covers_what_it_had_reached(tmp_path, monkeypatch):
    def three_blocks(self):
        with contextlib.closing(self._groups[0].steps(bool)) as steps:
            list(itertools.islice(steps, 3))
        done.set()

    done = threading.Event()
    monkeypatch.setattr(file_set, "_QUICK_BYTES", 1000)
    monkeypatch.setattr(file_set, "_BLOCK_BYTES", 1000)
    monkeypatch.setattr(file_set.FileSet, "_digest_slowly", three_blocks)
    (path := tmp_path / "a.txt").write_bytes(b"line\n" * 2000)
    with Pipeline(sources.text(path)).open() as run:
        next(run)
        run.position()
        assert done.wait(60)
        position = run.position()
    path.write_bytes(path.read_bytes())
    with pytest.raises(CheckpointError, match="written or copied"):
        second_line(path, position)
    edit(path, 2999)
    with pytest.raises(CheckpointError, match="have changed"):
        second_line(path, position, accept_changes=True)
