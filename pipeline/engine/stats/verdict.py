"""The verdict says which part of a run is the bottleneck, and what to do about it.

The times of stages that share a thread, or a pool of workers, are added up. The busiest thread or pool limits
the run, and its costliest stage is named. Compile time, the warm-up of the workers' first calls, and waits
for the GIL while another stage holds it are left out.
"""

from __future__ import annotations

import collections
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from pipeline.engine.stats.gil import GilUse
from pipeline.engine.stats.meters import ConsumerMeter, Meter, Verdict
from runners.cores import cores

_GENERATOR_SHARE = 0.2
_NOTABLE_WAIT = 0.1
_NOTABLE_PAUSE, _RATE_BOUND = 0.25, 0.8
_FAST_CALL = 20e-6
_SHORT_SECONDS, _SHORT_SHARE = 1.0, 0.25


class Cost(NamedTuple):
    """The `seconds` for which a stage kept one `place` busy: a thread or a pool of workers.

    `role` says how: by "calls" of its function, by its "own" work, by a "transfer" to the device, or as a
    source that is "awaited" or that workers are "reading". `total` is the time that `gil` describes, summed
    over the `threads` that shared the work.
    """

    meter: Meter
    role: str
    place: object
    seconds: float
    gil: GilUse
    total: float
    threads: int = 1


def _own_times(meters: Sequence[Meter], consumer: ConsumerMeter) -> tuple[list[Cost], float]:
    """The stages' costs and the consumer's seconds, each less its waits for a GIL that another held."""
    costs = [cost for meter in meters for cost in _costs(meter) if cost.seconds > 0]
    shares = [cost.gil.shares(cost.total) for cost in costs]
    consumer_holds, consumer_waits = consumer.gil.shares(consumer.busy)
    held = [cost.total * holds for cost, (holds, _) in zip(costs, shares, strict=True)]
    loads: dict[object, float] = collections.defaultdict(float)
    for cost in costs:
        loads[cost.place] += cost.seconds
    waited: dict[Meter, float] = collections.defaultdict(float)
    own = []
    for cost, (_, waits), holding in zip(costs, shares, held, strict=True):
        others = sum(held) - holding + consumer.busy * consumer_holds
        wait = min(waits * min(cost.seconds, cost.total), others)
        waited[cost.meter] += wait * cost.threads
        # Time with the GIL cannot be spread over workers, so all of it counts against their pool.
        own.append(cost._replace(seconds=max(cost.seconds - wait, min(holding, loads[cost.place]))))
    for meter, wait in waited.items():
        meter.record_gil_wait(wait)
    seconds = consumer.busy - consumer.compiling
    return own, seconds - min(consumer_waits * seconds, sum(held))


def _limit(costs: Sequence[Cost]) -> tuple[Cost, float]:
    """Find the busiest thread or pool, and return its main cost and its total seconds."""
    places = collections.defaultdict(list)
    for cost in costs:
        places[cost.place].append(cost)
    costs = max(places.values(), key=lambda costs: sum(cost.seconds for cost in costs))
    total = sum(cost.seconds for cost in costs)
    # A generator runs in parallel with the thread that reads it, so the measured wait understates its cost.
    # Any notable wait for it therefore makes it the bottleneck.
    awaited = [cost for cost in costs if cost.role == "awaited" and cost.seconds > _GENERATOR_SHARE * total]
    return max(awaited or costs, key=lambda cost: cost.seconds), total


def _costs(meter: Meter) -> Iterator[Cost]:
    gil, busy = meter.gil, meter.busy
    if meter.runner is not None:
        load = max(meter.steady_load(), meter.rate_use.spaced + meter.rate_use.paused)
        yield Cost(meter, "calls", meter.pool or meter.thread, load, gil, busy, meter.workers)
    elif meter.awaited or meter.live:
        yield Cost(meter, "awaited", meter.thread, busy + meter.input_wait * meter.live, gil, busy)
    else:
        yield Cost(meter, "own", meter.thread, busy - meter.compiling, gil, busy)
    if (readers := meter.readers) is not None:
        total = meter.reading * readers.workers if readers.runner == "thread" else 0.0
        yield Cost(meter, "reading", readers.pool, meter.reading, gil, total)
    if meter.upstream is not None:
        yield Cost(
            meter, "transfer", meter.upstream.thread, meter.transfer, meter.transfer_gil, meter.transfer
        )


def judge(
    meters: Sequence[Meter], consumer: ConsumerMeter, seconds: float
) -> tuple[str | None, Verdict | None]:
    """The name of the slowest stage, and the verdict, which may blame the consumer instead.

    Call it before the meters' snapshots are taken, since it tells them their waits for the GIL.
    """
    costs, own = _own_times(meters, consumer)
    if not costs:
        return None, None
    cost, total = _limit(costs)
    # Until the last stage has had a turn, which may be a long compilation, only the first ones have times.
    if not meters[-1].busy:
        return cost.meter.name, None
    name = cost.meter.name
    fed = [meter for meter in meters if meter.node.feeds_device]
    seconds -= consumer.compiling + sum(meter.compiling for meter in meters)
    waited = _device_wait(fed[-1], consumer, seconds) if fed else None
    if own > total:
        advice = "the loop that takes the items is slower than the pipeline, so speed up that loop"
        return name, Verdict(None, "consumer", _share(own, seconds), waited, advice)
    cause, advice = _advise(cost)
    if cause == "device" and waited is not None and waited > _NOTABLE_WAIT:
        advice += "; batches also come late at times, so speed up the stages before it too"
    if seconds < _SHORT_SECONDS and total < _SHORT_SHARE * seconds:
        advice = "so little has been done that there is nothing to tune"
    return name, Verdict(name, cause, _share(total, seconds), waited, advice)


def _share(part: float, whole: float) -> float:
    return min(1.0, max(0.0, part) / max(whole, 1e-9))


def _device_wait(meter: Meter, consumer: ConsumerMeter, seconds: float) -> float:
    if meter.node.when_slowest.cause != "device":  # The stage only places batches; the consumer computes.
        return _share(consumer.waited - consumer.first_wait, seconds - consumer.first_wait)
    waited = meter.input_wait - meter.demand_wait - meter.first_wait
    return meter.idle_share() * _share(waited, seconds - meter.first_wait)


def _advise(cost: Cost) -> tuple[str, str]:
    meter = cost.meter
    if cost.role == "transfer":
        return "transfer", "moving batches to the device is slow, so use larger batches or narrower types"
    if cost.role == "calls":
        return _advise_on_calls(meter)
    if meter.live:
        return "source", "the pipeline waits for whatever feeds it"
    if meter.upstream is None:
        if cost.role == "awaited":
            return "source", "let it yield names or indexes, and do the slow part in a map with workers"
        if meter.node.kind == "cache":
            return "source", "cache fewer or smaller fields, or keep the cache on a faster disk"
        return "source", "read fewer fields, a faster format or a nearer disk, or cache it"
    return meter.node.when_slowest


def _advise_on_calls(meter: Meter) -> tuple[str, str]:
    spaced, paused, _ = meter.rate_use
    if paused > _NOTABLE_PAUSE * meter.steady_load():
        remedy = "lower its rate" if spaced else "give it a rate"
        return "rate", f"Retry-After has paused it for {paused:.1f} s, so {remedy}, or get a higher limit"
    if spaced > _RATE_BOUND * meter.steady_load():
        return (
            "rate",
            "its rate is the limit, so raise that if the service allows, or send a batch in each call",
        )
    if meter.runner == "thread" and meter.busy < _FAST_CALL * meter.calls():
        return "stage", "its calls are too short for workers to help, so move it after batch and vectorize it"
    if meter.runner == "thread" and meter.gil.is_bound(meter.busy, meter.workers, cores()):
        more = " and workers: auto" if meter.workers == 1 and not meter.tuned else ""
        return "gil", f"it holds the GIL, so set runner: process{more}"
    if meter.runner == "dask":
        return "workers", f"it runs {meter.workers} calls at a time, so give it more of a larger cluster"
    if meter.tuned:
        return "stage", f"workers: auto is at {meter.workers}, so make it cheaper, or set more if it waits"
    if meter.runner in ("thread", "process") and meter.workers >= cores():
        return "workers", f"raise workers above {meter.workers} if it waits; if it computes, it needs cores"
    return "workers", f"raise workers above {meter.workers}, or set workers: auto"
