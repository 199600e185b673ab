"""`rate`, `retry_on`, `backoff` and `Retry-After`. Whatever depends on time runs on a virtual clock."""

import collections
import email.utils
import io
import itertools
import math
import pickle
import random
import time
import urllib.error

import aiohttp
import httpx
import pytest
import requests
import trio
import trio.testing
from multidict import CIMultiDict

from pipeline import DefinitionError, Pipeline, StageError, stages
from pipeline.config import load
from pipeline.engine.workers.messages import StageCall
from pipeline.engine.workers.retries import Attempts
from pipeline.storage.failures import retry_after
from runners.process.rate import ProcessSchedule
from runners.rate import CallSchedule, Spacing


class Refused(Exception):
    def __init__(self, seconds):
        self.headers = {"Retry-After": str(seconds)}


def simulate(function, rows, workers, **options):
    """Call `function` as a stage's tasks do, on a virtual clock. Gives the failed rows and the time taken."""
    stage = stages.map(function, **options)
    pacing, failed = stage.pacing(), []
    schedule = CallSchedule(Spacing.of(*pacing.rate) if pacing.rate else Spacing(), trio.current_time)
    call = StageCall(
        "work", "map", function, None, stage.retries, None, 0, False, None, False, "", pacing, schedule
    )

    async def attempt(row):
        attempts = Attempts(call, [row], 0)
        while True:
            while seconds := attempts.delay():
                await trio.sleep(seconds)
            with attempts:
                return await function(row)

    async def work(waiting):
        for row in waiting:
            try:
                await attempt(row)
            except Exception:
                failed.append(row)

    async def main():
        waiting = iter(range(rows))
        async with trio.open_nursery() as tasks:
            for _ in range(workers):
                tasks.start_soon(work, waiting)
        return failed, trio.current_time()

    return trio.run(main, clock=trio.testing.MockClock(autojump_threshold=0))


class Service:
    """Allows 50 calls in any second, or in each second of the clock. A call takes 2 to 20 ms."""

    def __init__(self, window):
        self.window, self.answered, self.refused = window, [], 0
        self.random = random.Random(0)

    async def call(self, row):
        await trio.sleep(self.random.uniform(0.001, 0.01))
        now = trio.current_time()
        start = now - 1 if self.window == "sliding" else math.floor(now)
        full = len(self.answered) >= 50 and self.answered[-50] >= start
        self.refused += full
        self.answered += [] if full else [now]
        await trio.sleep(self.random.uniform(0.001, 0.01))
        if full:
            raise Refused(1)


@pytest.mark.parametrize("window", ["sliding", "fixed"])
@pytest.mark.parametrize(
    ("rate", "workers"), [("50/s", 2), ("50/s", 200), (None, 8), (None, 200), ("80/s", 200)]
)
def test_a_limited_service_is_used_in_full_and_no_row_fails(window, rate, workers):
    service = Service(window)
    failed, seconds = simulate(service.call, 1000, workers, rate=rate, retries=3)
    assert not failed and len(service.answered) == 1000
    assert (service.refused == 0) == (rate == "50/s")
    assert 1000 / seconds >= (45 if rate != "80/s" else 28)


@pytest.mark.parametrize(
    ("rate", "calls", "span"), [("20/s", 20, 1), ("90/min", 90, 60), ("3/10s", 3, 10), (5, 5, 1)]
)
def test_no_span_has_more_calls_than_the_rate_allows_with_retries_and_after_idling(rate, calls, span):
    starts, tries = [], collections.Counter()

    async def flaky(row):
        starts.append(trio.current_time())
        tries[row] += 1
        await trio.sleep(30 * span if 100 <= row < 108 else 0)
        if row % 3 == 0 and tries[row] < 3:
            raise OSError

    assert simulate(flaky, 200, 8, rate=rate, retries=2)[0] == []
    assert len(starts) == 200 + 2 * 67
    assert min(later - first for first, later in zip(starts, starts[calls:], strict=False)) > span


def test_calls_whose_turns_passed_while_their_loop_was_blocked_do_not_start_together():
    now = 0.0
    schedule = CallSchedule(Spacing.of(10, 1), lambda: now)
    assert sum(schedule.take(False) == 0 for _ in range(30)) == 1
    now = 60.0
    assert sum(schedule.take(True) == 0 for _ in range(29)) == 1


@pytest.mark.parametrize("rate", [None, "10/s"])
def test_a_retry_after_pauses_every_worker(rate, caplog):
    starts, refusals = [], []

    async def call(row):
        starts.append(trio.current_time())
        await trio.sleep(0.3)
        if row == 20 and not refusals:
            refusals.append(trio.current_time())
            raise Refused(30)

    assert simulate(call, 60, 4, rate=rate, retries=1)[0] == []
    assert min(start for start in starts if start > refusals[0]) == pytest.approx(refusals[0] + 30)
    assert caplog.messages == ['stage "work" pauses for 30 s, as an error\'s Retry-After asks']


@pytest.mark.parametrize(("retries", "pauses"), [(0, 0), (2, 2)])
def test_a_record_that_is_always_refused_fails_and_no_pause_is_over_an_hour(retries, pauses):
    async def call(row):
        raise Refused(10**9)

    assert simulate(call, 1, 1, rate="1/s", retries=retries) == ([0], pytest.approx(3600 * pauses))


@pytest.mark.parametrize(
    ("backoff", "pauses"),
    [(None, [0.05, 0.1, 0.2, 0.4]), ("2s", [2, 4, 8, 16, 32, 32]), (["1s", 3], [1, 2, 3, 3])],
)
def test_pauses_double_up_to_the_longest_and_differ_between_calls(backoff, pauses):
    starts, state = collections.defaultdict(list), random.getstate()

    async def call(row):
        starts[row].append(trio.current_time())
        raise OSError

    simulate(call, 20, 20, retries=len(pauses), backoff=backoff)
    for times in starts.values():
        taken = [later - first for first, later in itertools.pairwise(times)]
        assert all(0.499 <= one / pause <= 1.501 for one, pause in zip(taken, pauses, strict=True))
    assert len({times[1] for times in starts.values()}) == 20 and random.getstate() == state


def errors_of_each_client(headers):
    response = requests.Response()
    response.status_code = 429
    response.headers.update(headers)
    request = httpx.Request("GET", "http://127.0.0.1/")
    wrapped = RuntimeError()
    wrapped.__cause__ = requests.HTTPError(response=response)
    return [
        urllib.error.HTTPError(
            "http://127.0.0.1/",
            429,
            "",
            email.message_from_string("".join(f"{k}: {v}\n" for k, v in headers.items())),
            io.BytesIO(),
        ),
        requests.HTTPError(response=response),
        httpx.HTTPStatusError("", request=request, response=httpx.Response(429, headers=headers)),
        aiohttp.ClientResponseError(None, (), status=429, headers=CIMultiDict(headers)),
        wrapped,
    ]


@pytest.mark.parametrize(
    ("headers", "seconds"),
    [
        ({"retry-after": "7"}, 7),
        ({"Retry-After": "0.25"}, 0.25),
        ({"Retry-After": "Sun, 06 Nov 1994 08:50:07 GMT", "Date": "Sun, 06 Nov 1994 08:49:37 GMT"}, 30),
        ({"Retry-After": "Thu, 01 Jan 1970 00:02:00 GMT"}, 20),
        ({"Retry-After": "Thu Jan  1 00:02:00 1970"}, 20),
        *[({"Retry-After": text}, 0) for text in ("-3", "nan", "soon", "", "Thu, 01 Jan 1970 00:00:05 GMT")],
        ({}, 0),
    ],
)
def test_retry_after_is_read_from_the_errors_of_each_client(headers, seconds, monkeypatch):
    errors = errors_of_each_client(headers)
    monkeypatch.setattr(time, "time", lambda: 100.0)
    assert list(map(retry_after, errors)) == [seconds] * 5


def test_processes_share_turns_and_pauses():
    first = ProcessSchedule(Spacing.of(1, 1000))
    second = pickle.loads(pickle.dumps(first))
    assert first.take(False) == 0 and 1000 < second.take(False) < 2000 < first.take(False)
    assert second.pause(10_000) and not first.pause(10) and first.take(True) > 9000
    first.close()


RUNNERS = [{}, {"workers": 3}, {"workers": 2, "runner": "process"}, {"workers": 8, "asynchronous": True}]


def as_stage(pipe, function, asynchronous=False, **options):
    async def awaited(item):
        return function(item)

    return pipe.map(awaited if asynchronous else function, name="work", **options)


@pytest.mark.parametrize("options", RUNNERS)
def test_all_the_workers_lanes_and_shards_share_the_rate(options, caplog):
    pipe = Pipeline(range(32), lanes=4, shard=(0, 2))
    with as_stage(pipe, lambda _: time.monotonic(), rate="100/s", **options).batch(4).open() as run:
        starts = [start for batch in run for start in batch]
        began = time.monotonic() - run.stats().seconds
    assert len(starts) == 16 and max(starts) - began > 14 / 50


@pytest.mark.parametrize("options", RUNNERS)
@pytest.mark.parametrize(("limit", "advice"), [("rate", "its rate is the limit"), ("pause", "Retry-After")])
def test_the_verdict_names_the_rate(options, limit, advice, tmp_path):
    def call(item):
        if limit == "pause" and item == 3 and not (tmp_path / "refused").exists():
            (tmp_path / "refused").touch()
            error = OSError()
            error.retry_after = 0.5
            raise error

    pipe = as_stage(Pipeline(range(20)), call, rate="40/s" if limit == "rate" else None, retries=1, **options)
    verdict = pipe.run_sync().verdict
    assert (verdict.stage, verdict.cause) == ("work", "rate") and advice in verdict.advice


@pytest.mark.parametrize("options", RUNNERS)
def test_a_wait_for_the_rate_is_no_stall_or_timeout_and_ends_with_the_run(options, caplog):
    timeout = {"timeout": "200ms"} if len(options) > 1 else {}
    with as_stage(Pipeline(range(50)), str, rate="1/h", **timeout, **options).open(stall=0.5) as run:
        time.sleep(0.9)
    assert run.stats().status == "stopped" and not [text for text in caplog.messages if "work" in text]


@pytest.mark.parametrize("options", [RUNNERS[0], *RUNNERS[2:]])
@pytest.mark.parametrize("retry_on", ["OSError", [KeyError, lambda error: "again" in str(error)]])
def test_only_the_named_errors_are_retried(options, retry_on, tmp_path):
    def call(item):
        with open(tmp_path / "calls", "a") as file:
            file.write(str(item))
        raise ValueError("never") if item else ConnectionError("again")

    more = {"retries": 2, "retry_on": retry_on, "backoff": "1ms", "max_errors": 2, **options}
    assert as_stage(Pipeline(range(2)), call, **more).run_sync().rejected == 2
    assert sorted((tmp_path / "calls").read_text()) == list("0001")


def test_a_timeout_that_retry_on_leaves_out_is_not_retried(tmp_path):
    def hang(item):
        with open(tmp_path / "calls", "a") as file:
            file.write("x")
        time.sleep(60)

    with pytest.raises(StageError, match="TimeoutError"):
        Pipeline([1]).map(hang, runner="process", timeout="300ms", retries=2, retry_on=KeyError).run_sync()
    assert (tmp_path / "calls").read_text() == "x"


@pytest.mark.parametrize(
    ("options", "message"),
    [
        *[
            ({"rate": rate}, "rate must be a number of calls above zero in a time, such as 20/s")
            for rate in (
                "fast",
                "20",
                "0/s",
                "-1/s",
                "20/week",
                "20/0s",
                "1.2.3/s",
                "",
                0,
                math.nan,
                math.inf,
            )
        ],
        ({"rate": True}, "rate must be text or a number"),
        ({"retry_on": OSError}, "retry_on has no effect without retries"),
        ({"retries": 1, "retry_on": []}, "retry_on is empty"),
        ({"retries": 1, "retry_on": "httpx.HTTPError"}, "no built-in exception; .* module:name"),
        ({"retries": 1, "retry_on": KeyboardInterrupt}, "subclasses of Exception"),
        ({"retries": 1, "retry_on": lambda: True}, r"cannot call lambda\(error\)"),
        ({"retries": 1, "backoff": "soon"}, "backoff must be a duration"),
        ({"retries": 1, "backoff": ["5s", "1s"]}, "backoff must give the first pause"),
    ],
)
def test_a_bad_option_is_refused(options, message):
    with pytest.raises(DefinitionError, match=rf"test_retries.py:\d+: map: .*{message}"):
        Pipeline([1]).map(str, **options)


def test_in_yaml_and_a_change_does_not_block_a_resume(tmp_path):
    (tmp_path / "lines.txt").write_text("a\nb\nc\n")

    def declared(options):
        text = f"source: {{text: lines.txt}}\nstages:\n- {{map: 'builtins:repr', {options}}}"
        (tmp_path / "pipeline.yaml").write_text(text)
        return load(tmp_path / "pipeline.yaml")

    first = declared(
        "rate: 600/minute, retries: 1, retry_on: [TimeoutError, 'httpx:HTTPError'], backoff: [1s, 1m]"
    )
    assert first.stages[0].pacing() == ((600, 60), (TimeoutError, httpx.HTTPError), (), 1, 60)
    with first.open() as run:
        next(run)
        position = run.position()
    with declared("rate: 1000, retries: 2, retry_on: 'operator:truth', backoff: 2").open(
        position=position
    ) as run:
        assert len(list(run)) == 2
