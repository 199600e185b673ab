"""A pipeline and a served model inside a trio program: readings stream in, and each is scored as it comes.

python examples/embedded/trio_app.py
"""

import numpy as np
import trio

from pipeline import Pipeline, serve
from runners import Queue

SENSORS, READINGS, LIMIT = 20, 50, 10.0


async def sensor(number, readings):
    """Stands for a connection to a device. The last reading of every fifth sensor is far off."""
    rng = np.random.default_rng(number)
    for tick in range(READINGS):
        await trio.sleep(0.001)
        offset = 100 if tick == READINGS - 1 and number % 5 == 0 else 0
        await readings.put({"sensor": number, "values": rng.normal(offset, 1, 8)})


async def receive(readings):
    async with trio.open_nursery() as nursery:
        for number in range(SENSORS):
            nursery.start_soon(sensor, number, readings)
    readings.close()


def distance(state, batch):
    return abs(batch - state["usual"]).max(axis=1)


async def main():
    readings = Queue(capacity=64)
    async with serve(distance, state={"usual": np.zeros(8)}, example=np.zeros(8)) as model:

        async def score(reading):
            return {**reading, "distance": await model(reading["values"])}

        pipe = Pipeline(readings).map(score, workers=32).filter(lambda reading: reading["distance"] > LIMIT)
        async with trio.open_nursery() as nursery, pipe.open() as run:
            nursery.start_soon(receive, readings)
            async for reading in run:
                print(f"sensor {reading['sensor']} is {reading['distance']:.0f} off")
    print(f"{model.stats().answered} readings in {model.stats().batches} batches")


if __name__ == "__main__":
    trio.run(main)
