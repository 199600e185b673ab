"""The FastAPI example under uvicorn. It runs on the test's own loop, so whatever it leaves can be seen."""

import asyncio
import contextlib
import csv
import gc
import json
import logging
import socket
import threading

import anyio
import httpx
import pytest
import uvicorn

from examples.service.app import TEST_SET, as_feedback, create_app

pytestmark = [pytest.mark.device, pytest.mark.anyio]
ENDLESS = "/scores?epochs=1000000"


@pytest.fixture
def anyio_backend():
    return "asyncio"


@pytest.fixture(scope="module")
def rows():
    with TEST_SET.open() as file:
        return [as_feedback({name: int(cell) for name, cell in row.items()}) for row in csv.DictReader(file)]


def running():
    threads = {thread for thread in threading.enumerate() if not thread.name.startswith(("AnyIO", "asyncio"))}
    return threads | asyncio.all_tasks()


async def until_only(before):
    with anyio.move_on_after(10):
        while running() - before:
            await anyio.sleep(0.01)
    assert running() - before == set()


@pytest.fixture
def service(digits_run, tmp_path, monkeypatch):
    monkeypatch.setenv("DIGITS_RUN", str(digits_run))
    monkeypatch.setenv("DIGITS_FEEDBACK", str(tmp_path))

    @contextlib.asynccontextmanager
    async def start():
        before = running()
        config = uvicorn.Config(create_app(), log_config=None, ws="none", timeout_graceful_shutdown=0.5)
        server = uvicorn.Server(config)
        with socket.create_server(("127.0.0.1", 0)) as listener:
            address = f"http://127.0.0.1:{listener.getsockname()[1]}"
            serving = asyncio.create_task(server.serve([listener]))
            try:
                async with httpx.AsyncClient(base_url=address, trust_env=False, timeout=60) as client:
                    await client.get("/stats")
                    yield server, client
            finally:
                server.should_exit = True
                await serving
        assert not server.lifespan.shutdown_failed and not server.lifespan.error_occurred
        await until_only(before)
        gc.collect()
        await anyio.sleep(0.01)

    return start


def faults(caplog):
    return [record for record in caplog.records if record.levelno >= logging.WARNING]


async def test_predicts_streams_and_reloads(service, rows, caplog):
    async with service() as (_, client):
        posts = [client.post("/predict", json={"pixels": row["pixels"]}) for row in rows[:40]]
        answers = [response.json() for response in await asyncio.gather(*posts)]
        assert (await client.post("/predict", json={"pixels": [1, 2]})).status_code == 422
        assert (await client.post("/reload")).status_code == 200
        scores = list(map(json.loads, (await client.get("/scores")).text.splitlines()))
        stats = (await client.get("/stats")).json()
    assert [score["label"] for score in scores] == [row["label"] for row in rows]
    assert sum(score["digit"] == score["label"] for score in scores) >= 0.95 * len(rows)
    assert [answer["digit"] for answer in answers] == [score["digit"] for score in scores[:40]]
    assert stats["answered"] == 400 and stats["batches"] < 400 and stats["latency"]["p99"] > 0
    assert faults(caplog) == []


async def test_a_client_that_leaves_mid_stream_leaves_nothing_running(service, rows, caplog):
    async with service() as (_, client):
        # The background pipeline starts its own tasks with its first item.
        await client.post("/feedback", json=rows[0])
        with anyio.fail_after(60):
            while not (await client.get("/stats")).json()["answered"]:
                await anyio.sleep(0.01)
        idle = running()
        for wanted in (0, 1, 200):
            async with client.stream("GET", ENDLESS) as response:
                async with contextlib.aclosing(response.aiter_lines()) as lines:
                    for _ in range(wanted):
                        assert "digit" in json.loads(await anext(lines))
                assert running() - idle
            await until_only(idle)
        assert (await client.get("/stats")).json()["pending"] == 0
    assert faults(caplog) == []


async def test_a_shutdown_under_load_stores_all_accepted_feedback(service, rows, tmp_path, caplog):
    accepted, statuses = [], set()

    async def post(client, path, share):
        with contextlib.suppress(httpx.TransportError):
            for row in share * 1000:
                response = await client.post(path, json=row)
                statuses.add(response.status_code)
                if response.status_code == 202:
                    accepted.append(row)

    async def watch(client):
        with pytest.raises(httpx.TransportError):
            await client.get(ENDLESS)

    async with service() as (server, client), anyio.create_task_group() as group:
        group.start_soon(watch, client)
        for i in range(8):
            group.start_soon(post, client, ["/feedback", "/predict"][i % 2], rows[i::8])
        with anyio.fail_after(60):
            while len(accepted) < 40:
                await anyio.sleep(0.01)
        server.should_exit = True

    (file,) = tmp_path.iterdir()
    stored = list(map(json.loads, file.read_text().splitlines()))
    assert sorted(row["pixels"] for row in stored) == sorted(row["pixels"] for row in accepted)
    assert statuses == {200, 202}
    # Uvicorn reports that it cancelled the endless stream, and that is all.
    for record in faults(caplog):
        cancelled = record.exc_info and record.exc_info[0] is asyncio.CancelledError
        assert cancelled or "timeout graceful shutdown exceeded" in record.getMessage(), caplog.text
