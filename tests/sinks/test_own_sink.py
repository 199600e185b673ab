import contextlib
import sqlite3
import threading

import pytest

from pipeline import Pipeline
from pipeline.extend import Sink, Writer, rows_of


class Table(Sink, kind="table"):
    path: str

    def open(self, state, context):
        return TableWriter(self.path)


class TableWriter(Writer):
    """sqlite3 refuses a connection in any thread but the one that opened it."""

    def __init__(self, path):
        self.connection = sqlite3.connect(path)
        self.connection.execute("create table rows(id)")

    def write(self, data, keys):
        self.connection.executemany("insert into rows values(:id)", rows_of(data))

    def prepare(self, final):
        self.connection.commit()

    def commit(self):
        self.connection.commit()

    def close(self, resumable):
        self.connection.close()


@pytest.mark.anyio
@pytest.mark.parametrize("eager", [False, True])
async def test_a_sink_is_used_from_one_thread_that_ends_with_the_run(eager, tmp_path):
    pipe = Pipeline([{"id": i} for i in range(50)]).write(Table(str(tmp_path / "db"))).checkpoint(every=5)
    await pipe.run(run_dir=tmp_path / "run", eager=eager)
    with contextlib.closing(sqlite3.connect(tmp_path / "db")) as connection:
        assert [i for (i,) in connection.execute("select id from rows")] == list(range(50))
    assert not [thread for thread in threading.enumerate() if "sinks" in thread.name]
