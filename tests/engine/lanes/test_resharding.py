"""Random pipelines, resharded at random positions, give the batches of an unbroken run on one host."""

import dataclasses
import itertools
import json
import os
import random

import numpy as np
import pytest

from pipeline import Pipeline, sources
from pipeline.stages import flow

SEEDS = range(int(os.environ.get("PIPECTL_LANE_SEEDS", 24)))


def record(number):
    return {"id": number, "size": 1 + number * 7 % 5}


def generated(count):
    yield from map(record, range(count))


def jitter(row, rng):
    return {**row, "id": row["id"] * 10 + int(rng.integers(10))}


async def awaited(row):
    return {**row, "id": row["id"] + 1}


def uneven(row):
    return row["id"] % 4 or row["id"] % 3 == 0


def children(row):
    for child in range(row["id"] % 3):
        yield {**row, "id": row["id"] * 3 + child}


def fussy(row):
    if row["id"] % 11 == 3:
        raise ValueError("no")
    return row


def tokens(row):
    return {"id": np.full(row["size"], row["id"])}


def centred(batch):
    return {**batch, "id": batch["id"] * 2 - batch["id"].min()}


@pytest.fixture(autouse=True)
def lanes_may_fall_short(monkeypatch):
    """A random `take` may be more than one lane has, which would fail the run before its order is seen."""
    monkeypatch.setattr(flow._LaneShares, "add", lambda *_: None)


def random_source(draw, folder, depth=0):
    count = draw.randrange(30, 120)
    kinds = ["list", "arrays", "generator", "jsonl", "streamed"] + ["mix", "concat", "zip"] * (not depth)
    kind = draw.choice(kinds)
    rows = list(generated(count))
    if kind == "list":
        return rows
    if kind == "arrays":
        return {name: np.array([row[name] for row in rows]) for name in rows[0]}
    if kind == "generator":
        return sources.python(generated, args={"count": count})
    if kind in ("jsonl", "streamed"):
        path = folder / f"{draw.random()}.jsonl"
        path.write_text("".join(json.dumps(row) + "\n" for row in rows))
        return sources.jsonl(path, **({"shuffle_bytes": 600} if kind == "streamed" else {}))
    if kind == "zip":
        return sources.zip([rows, {"other": np.arange(count)}], fields="merged")
    inner = [random_stages(draw, Pipeline(random_source(draw, folder, 1)), 2, inner=True) for _ in range(2)]
    if kind == "concat":
        return sources.concat(inner)
    return sources.mix(inner, weights=[1, draw.choice([1, 3])], until=draw.choice(["first", "all"]))


def random_stage(draw, pipe, inner):
    workers = {"workers": draw.choice([1, 1, 3])}
    choices = [
        pipe.map(jitter, **workers),
        pipe.map(awaited, **workers),
        pipe.filter(uneven, **workers),
        pipe.flat_map(children, **workers),
        pipe.map(fussy, max_errors=1000, **workers),
        pipe.shuffle_buffer(draw.randrange(1, 40)),
        pipe.prefetch(draw.randrange(1, 9)),
    ]
    counting = [pipe.take(draw.randrange(40, 200)), pipe.skip(draw.randrange(12))]
    return draw.choice(choices if inner else [*choices, *counting, pipe.batch(3).map(centred).unbatch()])


def random_stages(draw, pipe, most, inner=False):
    for _ in range(draw.randrange(most + 1)):
        pipe = random_stage(draw, pipe, inner)
    return pipe


def random_pipeline(draw, folder, lanes):
    """A pipeline, and what becomes of its last batches. Without `lanes`, its batches have a lane's size."""
    options = {"shuffle": draw.random() < 0.6, "epochs": draw.choice([1, 2, 3]), "seed": draw.randrange(9)}
    source = random_source(draw, folder)
    pipe = random_stages(draw, Pipeline(source, lanes=lanes, **options), 4)
    if draw.random() < 0.1 and not isinstance(source, sources.mix):
        pipe = pipe.cache()
    if draw.random() < 0.3:
        pipe = pipe.map(tokens).pack(8, open_rows=2, contiguous=draw.random() < 0.3)
    last = draw.choice(["keep", "pad", "drop"])
    pipe = pipe.batch((lanes or 1) * draw.randrange(1, 4), last=last)
    for _ in range(draw.choice([0, 0, 1, 2])):
        pipe = draw.choice(
            [pipe.map(centred), pipe.take(draw.randrange(3, 30)), pipe.prefetch(3), pipe.shuffle_buffer(3)]
        )
    return pipe, last


def rows_of(batch):
    """A batch's rows, with `None` for padding."""
    valid = batch.get("valid", np.ones(len(batch["id"]), bool))
    return [row.tolist() if real else None for row, real in zip(batch["id"], valid, strict=True)]


def read_shards(pipe, last, count, positions, steps):
    """Up to `steps` global batches of `count` shards, and the shards' positions after them."""
    shards = []
    for index in range(count):
        with dataclasses.replace(pipe, shard=(index, count)).open(position=positions) as run:
            shards.append([(rows_of(batch), run.position()) for batch in itertools.islice(run, steps)])
            shards[-1].append((None, run.position()))
    taken = (min if last == "drop" else max)(map(len, shards)) - 1
    if last == "drop" and taken != steps:
        return joined(shards, taken, last), None
    return joined(shards, taken, last), [shard[-1][1] for shard in shards]


def joined(shards, taken, last):
    batches = []
    for step in range(taken):
        parts = [shard[step][0] if step < len(shard) else None for shard in shards]
        size = max(len(part or ()) for part in parts)
        batches.append([row for part in parts for row in part or [None] * (size * (last == "pad"))])
    return batches


def resharded(draw, pipe, last, counts, total):
    seen, positions = [], None
    for count in counts:
        batches, positions = read_shards(pipe, last, count, positions, draw.randrange(1, total // 2 + 2))
        seen += batches
        if positions is None:
            return seen
    return seen + read_shards(pipe, last, counts[-1], positions, None)[0]


@pytest.mark.filterwarnings("ignore::pipeline.PipelineWarning")
@pytest.mark.parametrize("seed", SEEDS)
def test_shards_see_the_batches_of_one_host_however_they_change(seed, tmp_path):
    draw = random.Random(seed)
    lanes = draw.choice([2, 4, 4, 6])
    pipe, last = random_pipeline(draw, tmp_path, lanes)
    with pipe.open() as run:
        unbroken = list(map(rows_of, run))
    counts = draw.choices([count for count in range(1, 7) if not lanes % count], k=4)
    assert resharded(draw, pipe, last, counts, len(unbroken)) == unbroken


@pytest.mark.filterwarnings("ignore::pipeline.PipelineWarning")
@pytest.mark.parametrize("seed", SEEDS[::2])
def test_a_run_without_lanes_goes_on_with_fewer_shards(seed, tmp_path):
    draw = random.Random(-seed)
    pipe, last = random_pipeline(draw, tmp_path, None)
    unbroken = read_shards(pipe, last, 4, None, None)[0]
    counts = [4, *draw.choices([1, 2], k=2), draw.choice([1, 2, 4])]
    assert resharded(draw, pipe, last, counts, len(unbroken)) == unbroken


@pytest.mark.filterwarnings("ignore::pipeline.PipelineWarning")
@pytest.mark.parametrize("seed", SEEDS[::4])
def test_single_items_keep_their_order_across_a_resume(seed, tmp_path):
    draw = random.Random(seed)
    pipe = random_stages(draw, Pipeline(random_source(draw, tmp_path), lanes=4, epochs=2, shuffle=True), 3)
    with pipe.open() as run:
        unbroken = list(run)
    whole = run.stats()
    seen, position = [], None
    for count in (draw.randrange(30), draw.randrange(30), None):
        with pipe.open(position=position) as run:
            seen += itertools.islice(run, count)
            position = run.position()
    assert seen == unbroken
    assert (run.stats().read, run.stats().items) == (whole.read, len(unbroken))
    assert run.stats().rejected == whole.rejected
