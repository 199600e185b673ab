"""A pipeline inside an asyncio program: one task feeds a queue while another takes batches on the device.

python examples/embedded/asyncio_app.py
"""

import asyncio

import numpy as np

from pipeline import Pipeline
from runners import Queue


async def receive(requests):
    """Stands for a socket or a message broker. `put` waits whenever the pipeline falls behind."""
    for number in range(1000):
        await requests.put(number)
    requests.close()


async def fetch(number):
    """Stands for a call to a feature store."""
    await asyncio.sleep(0.01)
    return {"id": number, "features": np.full(8, number, np.float32)}


def jitter(item, rng):
    return {**item, "features": item["features"] + rng.normal(0, 0.01, 8).astype(np.float32)}


async def main():
    requests = Queue(capacity=64)
    pipe = Pipeline(requests).map(fetch, workers=64).map(jitter).batch(100).to_device()
    receiver = asyncio.create_task(receive(requests))
    async with pipe.open() as run:
        async for batch in run:
            print(
                f"a batch of {batch['features'].shape} on {next(iter(batch['features'].devices())).platform}"
            )
    await receiver
    summary = run.stats()
    print(f"{summary.read} requests in {summary.items} batches")


if __name__ == "__main__":
    asyncio.run(main())
