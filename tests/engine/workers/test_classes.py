"""A class that defines `__call__` is built, entered and left once for each worker."""

import collections
import contextlib
import dataclasses
import functools
import os
import signal
import threading
import time
import typing

import anyio
import psutil
import pytest

from pipeline import CheckpointError, DefinitionError, Pipeline, StageError, sources
from pipeline.config import load
from tests.engine.workers.diary import Async, Plain, assert_whole_lives, lives, wait_for

WAYS = {
    "one thread": (Plain, {}, {}, 1),
    "threads": (Plain, {"workers": 3}, {}, 3),
    "processes": (Plain, {"workers": 2, "runner": "process"}, {}, 2),
    "tasks": (Async, {"workers": 8}, {}, 1),
    "eager": (Plain, {"workers": 3}, {"eager": True}, 1),
    "eager async": (Async, {"workers": 3}, {"eager": True}, 1),
}


@pytest.fixture(autouse=True)
def nothing_is_left():
    children = set(psutil.Process().children(recursive=True))
    yield
    assert set(psutil.Process().children(recursive=True)) <= children
    assert not [thread for thread in threading.enumerate() if thread.name.startswith("pipectl")]


@pytest.fixture
def diary(tmp_path):
    return tmp_path / "diary"


@pytest.fixture(params=WAYS)
def way(request, diary):
    kind, options, opening, most = WAYS[request.param]

    class Way:
        open = staticmethod(lambda pipe, **more: pipe.open(**opening, **more))
        check = staticmethod(lambda: assert_whole_lives(diary, most))

        @staticmethod
        def map(pipe, max_errors=0, retries=0, **args):
            more = {"max_errors": max_errors, "retries": retries, **options}
            return pipe.map(kind, name="work", args={"path": str(diary), **args}, **more)

    return Way


def test_an_instance_lasts_for_all_epochs_and_is_left_before_the_data_ends(way):
    inner = way.map(Pipeline(range(20)), add=100)
    with way.open(Pipeline(sources.concat([inner.take(15), Pipeline([0])]), epochs=4)) as run:
        assert list(run) == [*range(100, 115), 0] * 4
        way.check()


def test_lanes_share_the_instances(way):
    with way.open(way.map(Pipeline(range(64), lanes=8, epochs=2), add=1).batch(8)) as run:
        assert sorted(int(item) for batch in run for item in batch) == sorted([*range(1, 65)] * 2)
    way.check()


@pytest.mark.parametrize("ending", ["own failure", "later failure", "stop", "break"])
def test_clean_up_runs_however_the_run_ends(way, ending):
    pipe = way.map(Pipeline(range(10**9)), fail_in="call" if ending == "own failure" else None)
    pipe = pipe.prefetch(4).map(lambda n: 1 // (n - 5) if ending == "later failure" else n)
    with (
        pytest.raises(StageError) if "failure" in ending else contextlib.nullcontext(),
        way.open(pipe) as run,
    ):
        for item in run:
            if item == 5 and ending == "break":
                break
            if item == 5 and ending == "stop":
                run.request_stop()
    way.check()


@pytest.mark.parametrize("step", ["init", "enter"])
def test_a_failure_to_start_is_one_error_and_no_record_is_charged(way, diary, step):
    pipe = way.map(Pipeline(range(50)), fail_in=step, max_errors="unlimited", retries=2)
    message = rf'"work" \(.*test_classes.py:\d+\) failed: \w+ could not be started: OSError: no {step}'
    with pytest.raises(StageError, match=message) as caught, way.open(pipe) as run:
        list(run)
    assert (caught.value.key, caught.value.others, type(caught.value.__cause__)) == (None, [], OSError)
    assert (run.stats().rejected, run.stats().failed_stage) == (0, "work")
    assert len(lives(diary)) <= 3 and all(life[-1][0] == step for life in lives(diary))


@pytest.mark.parametrize("count", [None, 3])
def test_a_failure_to_clean_up_fails_the_run(way, count):
    pipe = way.map(Pipeline(range(100_000 if count else 10)), fail_in="exit")
    with pytest.raises(StageError, match="could not be cleaned up: OSError: no exit"), way.open(pipe) as run:
        for item in run:
            if item == count:
                break
    assert run.stats().status == "failed"


@pytest.mark.anyio
@pytest.mark.parametrize(
    ("kind", "options", "eager"),
    [(Async, {"workers": 4}, False), (Plain, {"runner": "process"}, False), (Async, {}, True)],
)
async def test_a_cancellation_interrupts_the_call_and_then_cleans_up(diary, caplog, kind, options, eager):
    pipe = Pipeline(range(9)).map(kind, args={"path": str(diary), "hang_on": 0}, **options)
    async with anyio.create_task_group() as tasks:
        tasks.start_soon(functools.partial(pipe.run, eager=eager))
        await anyio.to_thread.run_sync(wait_for, diary, "call")
        tasks.cancel_scope.cancel()
    assert_whole_lives(diary, 1)
    assert not caplog.records


@pytest.mark.anyio
async def test_an_async_class_on_the_callers_loop(diary):
    async with Pipeline(range(30)).map(Async, args={"path": str(diary)}, workers=8).open() as run:
        assert [item async for item in run] == list(range(30))
    assert_whole_lives(diary, 1)
    assert lives(diary)[0][0][1] == f"{os.getpid()}.{threading.get_native_id()}"


def test_at_the_end_of_the_data_clean_up_may_outlast_the_grace_period(diary):
    class Slow(Plain):
        def __exit__(self, *error):
            time.sleep(0.5)
            super().__exit__()

    Pipeline(range(3)).map(Slow, args={"path": str(diary)}).run_sync(grace=0.2)
    assert_whole_lives(diary, 1)


def test_a_worker_that_replaces_a_dead_one_builds_its_own(diary, tmp_path, items):
    class Dies(Plain):
        def __call__(self, item):
            if item == 3 and not (tmp_path / "died").exists():
                (tmp_path / "died").touch()
                os.kill(os.getpid(), signal.SIGKILL)
            return super().__call__(item)

    assert items(Pipeline(range(6)).map(Dies, args={"path": str(diary)}, runner="process")) == [*range(6)]
    assert [(life[0][0], life[-1][0]) for life in lives(diary)] == [("init", "call"), ("init", "exit")]


def test_fused_classes_are_left_in_reverse_even_if_a_later_one_cannot_start(diary):
    pipe = Pipeline([1]).map(Plain, args={"path": str(diary)}, runner="process")
    with pytest.raises(StageError, match='"second"'):
        pipe.map(
            Plain, args={"path": str(diary), "fail_in": "enter"}, name="second", runner="process"
        ).run_sync()
    assert [life[-1][0] for life in lives(diary)] == ["exit", "enter"]


def test_filter_flat_map_rng_and_partial(items):
    @dataclasses.dataclass
    class Above:
        least: int

        def __call__(self, item):
            return item > self.least

    class Draws:
        async def __call__(self, item, rng):
            for _ in range(item):
                yield rng.random()

    def draws(item, rng):
        return [rng.random() for _ in range(item)]

    got = items(Pipeline(range(4)).filter(functools.partial(Above, 1)).flat_map(Draws, name="draws"))
    assert got == items(Pipeline(range(4)).filter(lambda n: n > 1).flat_map(draws)) and len(got) == 5


def test_other_classes_still_convert_each_item(items):
    @dataclasses.dataclass
    class Box:
        value: int
        label: str = ""

    Single = collections.namedtuple("Single", "value")
    assert items(Pipeline(["1"]).map(int).map(Box, args={"label": "a"})) == [Box(1, "a")]
    assert items(Pipeline([[("a", 1)]]).map(dict).map(Single)) == [Single({"a": 1})]
    assert items(Pipeline([1]).map(type)) == [int]


class OnlyAsyncEntry:
    async def __aenter__(self): ...
    async def __aexit__(self, *error): ...
    def __call__(self, item): ...


class NoEntry:
    def __exit__(self, *error): ...
    def __call__(self, item): ...


class Yields:
    def __call__(self, item):
        yield item


@pytest.mark.parametrize(
    ("kind", "options", "message"),
    [
        (Plain, {}, "built once with args, but that fails: missing a required argument: 'path'"),
        (Plain, {"args": {"pth": 1}}, r'not a parameter of Plain.__init__; did you mean "path"'),
        (Async, {"args": {"path": 1}, "runner": "process"}, "takes no runner"),
        (OnlyAsyncEntry, {}, "its __call__ must be an async def"),
        (NoEntry, {}, "must define both __enter__ and __exit__"),
        (Yields, {}, "Yields yields, so it belongs in flat_map"),
    ],
)
def test_a_class_that_cannot_work_is_refused(kind, options, message):
    with pytest.raises(DefinitionError, match=message):
        Pipeline([1]).map(kind, **options)


def test_in_yaml_and_an_edit_is_noticed_on_a_resume(tmp_path):
    def declared(folder, factor):
        (tmp_path / folder).mkdir()
        (tmp_path / folder / "work.py").write_text(
            "def numbers():\n    yield from range(9)\n"
            f"class Scale:\n    def __init__(self, by):\n        self.by = by * {factor}\n"
            "    def __call__(self, item):\n        return item * self.by\n"
        )
        text = "source: {python: 'work:numbers'}\nstages:\n- {map: 'work:Scale', args: {by: 2}, workers: 2}"
        (tmp_path / folder / "pipeline.yaml").write_text(text)
        return load(tmp_path / folder / "pipeline.yaml")

    with declared("first", 1).open() as run:
        assert [next(run), next(run)] == [0, 2]
        position = run.position()
    with declared("same", 1).open(position=position) as run:
        assert next(run) == 4
    with pytest.raises(CheckpointError, match="Scale"), declared("edited", 3).open(position=position):
        pass


@pytest.mark.parametrize("name", WAYS)
@pytest.mark.parametrize(
    ("ending", "told"),
    [
        ("end", None),
        ("stop", None),
        ("break", None),
        ("own", StageError),
        ("later", StageError),
        ("block", KeyError),
    ],
)
def test_exit_is_told_of_a_failure_and_cannot_suppress_it(name, ending, told, diary):
    kind, options, opening, _ = WAYS[name]

    class Told(kind):
        def note(self, step):
            if step == self.fail_in:
                raise OSError

        def __exit__(self, kind, error, traceback):
            with open(self.path, "a") as file:
                file.write(f"{type(error).__name__}\n")
            return True

        def __enter__(self): ...

        async def __aexit__(self, *error):
            self.__exit__(*error)
            await self.tasks.__aexit__(*error)  # It raises the error again, in a group.

        async def __aenter__(self):
            await Async.__aenter__(self)

    args = {"path": str(diary), "fail_in": "call" if ending == "own" else None}
    pipe = Pipeline(range(9 if ending == "end" else 10**9)).map(Told, args=args, **options)
    pipe = pipe.prefetch(2).map(lambda n: 1 // (n - 5)) if ending == "later" else pipe
    with pytest.raises(told) if told else contextlib.nullcontext() as caught, pipe.open(**opening) as run:
        for _ in run:
            if ending == "block":
                raise KeyError
            if ending == "break":
                break
            if ending == "stop":
                run.request_stop()
    assert set(diary.read_text().split()) == {told.__name__ if told else "NoneType"}
    assert not told or "cleaned up" not in str(getattr(caught.value, "others", None))


def test_an_async_enter_under_the_plain_name_is_refused():
    class Misnamed(Plain):
        async def __enter__(self): ...

    with pytest.raises(DefinitionError, match="is an async def, so name it __aenter__"):
        Pipeline([1]).map(Misnamed, args={"path": ""})


def test_args_for_a_class_without_call_say_what_it_lacks():
    class Model:
        def __init__(self, path): ...

    with pytest.raises(DefinitionError, match="Model needs a method __call__"):
        Pipeline([1]).map(Model, args={"path": ""})


def test_a_generic_class_is_built_once_too(items):
    class Add(typing.Generic[typing.AnyStr]):
        def __call__(self, item):
            return item + "!"

    assert items(Pipeline(["a"]).map(Add[str])) == ["a!"]
