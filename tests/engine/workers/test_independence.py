"""No item changes because a function or a source edits another, or uses the same memory again."""

import dataclasses
import threading
import types

import numpy as np
import pytest

from pipeline import Pipeline
from runners import Queue


class Sample:
    def __init__(self, x):
        self.x = x


@dataclasses.dataclass
class Record:
    x: object


class Slotted:
    __slots__ = ("x",)

    def __init__(self, x):
        self.x = x


WRAPPERS = {
    "bare": (lambda x: x, lambda item: item),
    "view": (lambda x: x[:1], lambda item: item),
    "dict": (lambda x: {"a": {"x": x}}, lambda item: item["a"]["x"]),
    "tuple": (lambda x: (1, x), lambda item: item[1]),
    "nested list": (lambda x: [[0, x]], lambda item: item[0][1]),
    "object": (Sample, lambda item: item.x),
    "object in a dict": (lambda x: {"s": Sample(x)}, lambda item: item["s"].x),
    "dataclass": (Record, lambda item: item.x),
    "slots": (Slotted, lambda item: item.x),
    "namespace": (lambda x: types.SimpleNamespace(x=x), lambda item: item.x),
}


def with_runner(method, function, runner, **options):
    async def call(item):
        return function(item)

    options |= {"runner": "process"} if runner == "process" else {}
    return method(call if runner == "tasks" else function, **options)


@pytest.mark.parametrize("runner", ["inline", "tasks"])
@pytest.mark.parametrize("wrapper", WRAPPERS)
def test_a_map_may_fill_one_buffer(wrapper, runner, items):
    (wrap, unwrap), buffer = WRAPPERS[wrapper], np.zeros(2)

    def fill(i):
        buffer[:] = i
        return wrap(buffer)

    found = items(with_runner(Pipeline(range(40)).map, fill, runner))
    assert [unwrap(item)[0] for item in found] == list(range(40))


@pytest.mark.parametrize("runner", ["inline", "tasks", "process"])
def test_results_children_and_retries_are_independent_on_every_runner(runner, items):
    buffer, failed = np.zeros(1), set()

    def fill(row):
        buffer[:] = row["x"]
        row["y"] = buffer
        return {**row}

    def windows(row):
        for i in range(2):
            row["i"] = i
            yield row

    def doubling(row):
        row["x"] *= 2
        if not failed:
            failed.add(True)
            raise OSError("temporary")
        return row

    pipe = with_runner(Pipeline([{"x": x} for x in range(1, 30)]).map, fill, runner)
    pipe = with_runner(with_runner(pipe.flat_map, windows, runner).map, doubling, runner, retries=1)
    found = [(row["x"], row["y"][0], row["i"]) for row in items(pipe)]
    assert found == [(2 * x, x, i) for x in range(1, 30) for i in range(2)]


def test_a_fresh_result_and_the_fields_of_the_input_are_not_copied(items):
    made = []

    def make(i):
        item = {"x": np.zeros(4)}
        made.append(id(item["x"]))
        return item

    assert [id(row["x"]) for row in items(Pipeline(range(5)).map(make).map(lambda row: {**row}))] == made


@pytest.mark.parametrize("source", ["list", "column", "data set", "generator"])
@pytest.mark.parametrize("wrapper", WRAPPERS)
def test_an_edit_does_not_reach_the_next_epoch(wrapper, source, items):
    wrap, unwrap = WRAPPERS[wrapper]
    data = [wrap(np.zeros(2))]

    class DataSet:
        def __len__(self):
            return 1

        def __getitem__(self, i):
            return data[i]

    def generate():
        yield from data

    def bump(item):
        values = unwrap(item["cell"] if source == "column" else item)
        values += 1
        return values[0]

    given = {"list": data, "column": {"cell": data}, "data set": DataSet(), "generator": generate}[source]
    assert items(Pipeline(given, epochs=3).map(bump)) == [1, 1, 1]


def test_handles_and_objects_that_all_items_share_keep_their_identity(items):
    event, client = threading.Event(), Sample([])
    found = items(Pipeline([{"done": event, "client": client} for _ in range(9)]).map(lambda row: {**row}))
    assert all(row["done"] is event and row["client"] is client for row in found)
    queue = Queue()
    queue.put_nowait(client)
    queue.close()
    assert items(Pipeline(queue))[0] is client
