"""Every source record is output, filtered, dropped or set aside, once, whatever the workers and the stops."""

import collections
import itertools
import json
import shutil
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import anyio
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from pipeline import Pipeline, StageError, sinks, sources
from runners import Queue

KINDS = [
    "fail",
    "filter",
    "flat_map",
    "batch_fail",
    "padded",
    "drop",
    "too_long",
    "prefetch",
    "take",
    "shuffle",
]


def failing(row, n):
    if row["id"] % n == 1:
        raise ValueError(row["id"])
    return row


def failing_batch(batch, n):
    if (batch["id"] % n == 2).any():
        raise ValueError(batch["id"])
    return batch


def keeping(row, n):
    return row["id"] % n != 0


def splitting(row, n):
    for child in range(row["id"] % n):
        row["path"] = f"{row['path'].removesuffix(f'.{child - 1}') if child else row['path']}.{child}"
        yield row


def reversed_without_mask(batch):
    return {name: batch[name][::-1][::-1] for name in ("id", "path")}


def with_tokens(row, n):
    return {**row, "tokens": [1] * (row["id"] % (n + 2))}


def without_tokens(row):
    return {"id": row["id"], "path": row["path"]}


def as_async(function):
    async def call(item, n):
        await anyio.sleep(0)
        return function(item, n)

    return call


def add(pipe, kind, n, name, workers, tasks):
    def call(method, function, **options):
        function = as_async(function) if tasks else function
        return method(function, args={"n": n}, name=name, workers=workers, **options)

    match kind:
        case "fail":
            return call(pipe.map, failing, max_errors=1000)
        case "filter":
            return call(pipe.filter, keeping)
        case "flat_map":
            return call(pipe.flat_map, splitting)
        case "batch_fail":
            return call(pipe.batch(n + 1, last="pad").map, failing_batch, max_errors="unlimited").unbatch()
        case "padded":
            return pipe.batch(n, last="pad").map(reversed_without_mask).unbatch()
        case "drop":
            return pipe.batch(n, last="drop", name=name).unbatch()
        case "too_long":
            pipe = pipe.map(with_tokens, args={"n": n}).bucket([n], 2, too_long="drop", name=name)
            return pipe.unbatch().map(without_tokens)
        case "prefetch":
            return pipe.prefetch(50)
        case "take":
            return pipe.take(4 * n)
        case "shuffle":
            return pipe.shuffle_buffer(n, name=name)


def reference(rows, kind, n, name, lost):
    """The same stage as a lazy generator, which notes in `lost` what becomes of the records that it reads."""

    def unless(rows, test, fate):
        for row in rows:
            if test(row["id"]):
                lost[fate].append((name, row["path"]))
            else:
                yield row

    def groups(rows, size):
        while group := list(itertools.islice(rows, size)):
            yield group

    if kind == "fail":
        yield from unless(rows, lambda i: i % n == 1, "rejected")
    elif kind == "filter":
        yield from unless(rows, lambda i: i % n == 0, "filtered")
    elif kind == "flat_map":
        yield from ({**row, "path": f"{row['path']}.{k}"} for row in rows for k in range(row["id"] % n))
    elif kind == "batch_fail":
        for group in groups(rows, n + 1):
            yield from list(unless(group, lambda i: i % n == 2, "rejected"))
    elif kind == "too_long":
        yield from itertools.chain.from_iterable(
            groups(unless(rows, lambda i: i % (n + 2) > n, "rejected"), 2)
        )
    elif kind in ("drop", "padded"):
        for group in groups(rows, n):
            yield from unless(group, lambda _: kind == "drop" and len(group) < n, "dropped")  # noqa: B023
    elif kind == "shuffle":
        rows = list(rows)
        with Pipeline(range(len(rows))).shuffle_buffer(n, name=name).open() as order:
            yield from [rows[i] for i in order]
    else:
        yield from itertools.islice(rows, 4 * n if kind == "take" else None)


def listed(path):
    entries = [json.loads(line) for line in path.read_text().splitlines()] if path.exists() else []
    return sorted((e["stage"], ".".join(map(str, [e["key"]["row"], *e["key"]["child"]]))) for e in entries)


@settings(max_examples=120)
@given(
    length=st.integers(0, 60),
    stages=st.lists(st.tuples(st.sampled_from(KINDS), st.integers(3, 6)), min_size=1, max_size=5),
    attempts=st.lists(st.tuples(st.integers(0, 12), st.sampled_from([1, 3]), st.booleans()), max_size=3),
    nested=st.booleans(),
    writes=st.booleans(),
    tasks=st.booleans(),
)
def test_each_record_has_the_fate_of_a_plain_reference(length, stages, attempts, nested, writes, tasks):
    kinds = [kind for kind, _ in stages]
    if "shuffle" in kinds:  # The reference reads all of a buffer's input, so nothing may end before that.
        stages = [(kind, n) for kind, n in stages if kind != "take"]
    data = [{"id": i, "path": str(i)} for i in range(length)]
    lost, read, prefix = collections.defaultdict(list), [], "concat/0/" * nested
    expected = (read.append(row) or row for row in data)
    for i, (kind, n) in enumerate(stages):
        expected = reference(expected, kind, n, f"{prefix}s{i}", lost)
    expected = [row["path"] for row in expected]

    def pipe(workers):
        pipe = Pipeline(data)
        for i, (kind, n) in enumerate(stages):
            pipe = add(pipe, kind, n, f"s{i}", workers, tasks)
        pipe = Pipeline(sources.concat([pipe])) if nested else pipe
        return (pipe.write(sinks.jsonl(folder / "out.jsonl")) if writes else pipe).checkpoint(
            every=3, keep=99
        )

    with tempfile.TemporaryDirectory() as name:
        folder, found = Path(name), []
        for count, workers, crashes in [*attempts, (None, 2, False)]:
            with pipe(workers).open(run_dir=folder / "run") as run:
                del found[run._execution.plan.progress(run._execution.start) :]  # `stats` counts read-ahead.
                found += [row["path"] for row in itertools.islice(run, count)]
            saved = sorted((folder / "run" / "checkpoints").glob("0*"))
            if crashes and len(saved) > 1:  # The lists and the output are then ahead of the checkpoint.
                shutil.rmtree(saved[-1])
        if writes:
            found = [json.loads(line)["path"] for line in (folder / "out.jsonl").read_text().splitlines()]
        stats = run.stats()
        assert found == expected
        assert listed(folder / "run" / "rejected.jsonl") == sorted(lost["rejected"])
        assert listed(folder / "run" / "dropped.jsonl") == sorted(lost["dropped"])
        assert (stats.rejected, stats.dropped) == (len(lost["rejected"]), len(lost["dropped"]))
        if not nested:
            assert stats.read == len(read)
            assert sum(stage.filtered for stage in stats.stages.values()) == len(lost["filtered"])


def fifth_fails(x):
    if x % 10 == 5:
        raise ValueError(x)
    return x


@pytest.mark.parametrize("options", [{}, {"workers": 4}, {"workers": 2, "runner": "process"}])
def test_read_ahead_that_nobody_consumed_counts_for_nothing(options, tmp_path):
    pipe = Pipeline(range(10_000)).map(fifth_fails, max_errors="unlimited", **options).prefetch(500)
    with pipe.open(run_dir=tmp_path) as run:
        assert list(itertools.islice(run, 14))[-1] == 14
        time.sleep(0.1)
    assert (run.stats().read, run.stats().rejected) == (15, 1)
    assert listed(tmp_path / "rejected.jsonl") == [("fifth_fails", "5")]


def test_a_position_carries_the_counts():
    pipe = (
        Pipeline(range(95)).map(fifth_fails, max_errors="unlimited").shuffle_buffer(20).batch(4, last="drop")
    )
    with pipe.open() as run:
        next(run)
        position = run.position()
    assert run.stats().read == 22
    with pipe.open(position=position) as run:
        list(run)
    assert (run.stats().read, run.stats().rejected, run.stats().dropped) == (95, 9, 2)


def test_a_filter_that_fails_is_not_said_to_have_filtered():
    stats = Pipeline(range(20), epochs=3).filter(lambda x: fifth_fails(x) > 1, max_errors=2).run_sync()
    assert (stats.items, stats.rejected, stats.stages["lambda"].filtered) == (48, 2, 6)


def test_a_failed_stage_lists_what_it_had_set_aside(tmp_path):
    with pytest.raises(StageError, match="one more than max_errors=2"):
        Pipeline(range(100)).map(fifth_fails, max_errors=2).batch(64).run_sync(run_dir=tmp_path)
    assert listed(tmp_path / "rejected.jsonl") == [("fifth_fails", "15"), ("fifth_fails", "5")]


def test_records_that_a_longer_run_gets_back_are_no_longer_dropped(tmp_path):
    def run(epochs):
        return Pipeline([[1], [1], [1]], epochs=epochs).bucket([2], 2, last="drop").run_sync(run_dir=tmp_path)

    assert [run(1).dropped, run(1).dropped, listed(tmp_path / "dropped.jsonl")] == [1, 1, [("bucket", "2")]]
    assert [run(2).dropped, listed(tmp_path / "dropped.jsonl")] == [0, []]


def test_a_dropped_batch_of_packed_rows_lists_its_documents(tmp_path):
    stats = Pipeline([[1, 2]] * 6).pack(4).batch(2, last="drop").run_sync(run_dir=tmp_path)
    assert stats.dropped == 2
    assert listed(tmp_path / "dropped.jsonl") == [("batch", "4.0"), ("batch", "5.0")]


FULL_DISK = """
import resource, signal, sys
from pipeline import Pipeline

def check(x):
    if x % 4 == 0:
        raise ValueError("long " * 100)

signal.signal(signal.SIGXFSZ, signal.SIG_IGN)
resource.setrlimit(resource.RLIMIT_FSIZE, (int(sys.argv[1]), resource.RLIM_INFINITY))
Pipeline(range(400)).map(check, max_errors="unlimited").checkpoint(every=50).run_sync(run_dir="run")
"""


def test_a_full_disk_loses_no_line(tmp_path):
    (tmp_path / "job.py").write_text(FULL_DISK)
    full, roomy = (
        subprocess.run([sys.executable, "job.py", str(size)], cwd=tmp_path, capture_output=True, text=True)
        for size in (20_000, 2**30)
    )
    assert "cannot be listed" in full.stderr and (full.returncode, roomy.returncode) == (1, 0)
    assert listed(tmp_path / "run" / "rejected.jsonl") == sorted(("check", str(x)) for x in range(0, 400, 4))


def test_a_restarted_service_reads_its_queue(tmp_path):
    for day in range(3):
        queue = Queue()
        for i in range(4):
            queue.put_nowait({"id": np.int64(10 * day + i)})
        queue.close()
        stats = Pipeline(queue).write(sinks.jsonl(tmp_path / "out")).run_sync(run_dir=tmp_path / "run")
    rows = [
        json.loads(line)
        for part in sorted((tmp_path / "out").glob("part*"))
        for line in part.read_text().splitlines()
    ]
    assert [row["id"] for row in rows] == [10 * day + i for day in range(3) for i in range(4)]
    assert (stats.status, stats.written) == ("finished", 12)


@pytest.mark.parametrize("combine", [sources.merge, sources.concat])
def test_a_restarted_service_does_not_read_its_backlog_again(combine, tmp_path, items):
    found = []
    for day in (1, 2):
        queue = Queue()
        queue.put_nowait(100 * day)
        queue.close()
        found += items(Pipeline(combine([range(5), queue])).map(abs), run_dir=tmp_path)
    assert sorted(found) == [0, 1, 2, 3, 4, 100, 200]


@pytest.mark.parametrize("ordered", [True, False])
@pytest.mark.parametrize("count", [2, 292, 300])
def test_the_last_records_of_a_stage_with_workers_are_counted_and_listed(ordered, count, tmp_path):
    pipe = Pipeline([{"id": number} for number in range(400)]).take(count)
    pipe = pipe.map(failing, args={"n": 10}, max_errors="unlimited", workers=2, ordered=ordered)
    bad = list(range(1, count, 10))
    summary = pipe.run_sync(run_dir=tmp_path)
    assert (summary.rejected, summary.items) == (len(bad), count - len(bad))
    with Pipeline(sources.rejected(tmp_path, source=[{"id": n} for n in range(400)])).open() as run:
        assert [row["id"] for row in run] == bad
