import types

import pytest

from pipeline import Pipeline
from pipeline.data.keys import RowKeys
from pipeline.data.schema import Schema
from pipeline.storage.paths import locate


class Session:
    """Drives a sink's writer as the engine does."""

    def __init__(self, sink, state=None, *, shard=(0, 1), run_dir=None, run_folder=None):
        self.warnings = []
        context = types.SimpleNamespace(
            shard=shard,
            lanes=1,
            local_lanes=1,
            run_dir=run_dir and locate(run_dir, "a run folder"),
            run_folder=run_folder,
            coordinator=self,
            warn=self.warnings.append,
            schema=Schema,
            upstream=Pipeline([]),
        )
        self.writer = sink.open(state, context)
        self.resumable = run_dir is not None
        self.count = 0

    def write(self, data):
        self.writer.write(data, RowKeys("rows", range(self.count, self.count + len(data))))
        self.count += len(data)

    def checkpoint(self, final=False):
        state = self.writer.prepare(final)
        self.writer.commit()
        return state

    def __enter__(self):
        return self

    def __exit__(self, *error):
        self.writer.close(self.resumable)


@pytest.fixture(scope="session")
def session():
    return Session


@pytest.fixture(scope="session")
def write():
    """Writes each chunk, finishes the output, and returns the warnings."""

    def write(sink, *chunks, **options):
        with Session(sink, **options) as run:
            for chunk in chunks:
                run.write(chunk)
            run.checkpoint(final=True)
        return run.warnings

    return write


@pytest.fixture(scope="session")
def contents():
    """Every file under a folder, by its relative name."""

    def contents(folder, hidden=True):
        paths = folder.rglob("*") if hidden else folder.glob("[!.]*")
        return {str(path.relative_to(folder)): path.is_file() and path.read_bytes() for path in paths}

    return contents
