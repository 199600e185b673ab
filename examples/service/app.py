"""The digits model behind FastAPI: single predictions, feedback stored in the background, and a stream.

DIGITS_RUN=runs/digits uvicorn --factory examples.service.app:create_app
"""

import contextlib
import json
import os
import time
from pathlib import Path
from typing import Annotated

import anyio
import anyio.lowlevel
import jax
import numpy as np
from fastapi import FastAPI, HTTPException, Query
from fastapi.responses import JSONResponse, StreamingResponse
from pydantic import BaseModel, Field

from examples.digits import model as digits
from pipeline import Overloaded, Pipeline, serve, sinks, sources
from runners import Queue, QueueClosed

TEST_SET = Path(digits.__file__).with_name("test.csv")


class Image(BaseModel):
    pixels: Annotated[list[Annotated[float, Field(ge=0, le=16)]], Field(min_length=64, max_length=64)]


class Feedback(Image):
    label: Annotated[int, Field(ge=0, le=9)]


def classify(state, batch):
    chances = jax.nn.softmax(digits.logits(state["params"], batch["pixels"] / 16))
    return {"digit": chances.argmax(-1), "confidence": chances.max(-1)}


async def lines(run):
    async for item in run:
        yield json.dumps(item) + "\n"
        # Items that are ready come without a pause, and the server needs one to see that its client has gone.
        await anyio.lowlevel.checkpoint()


class PipelineResponse(StreamingResponse):
    """A pipeline's items as JSON Lines.

    The run is opened around the sending, and not inside a generator. Nobody closes a response's generator
    when its client goes away, so a block in there would be left open, and later closed by the wrong task.
    """

    def __init__(self, pipe):
        super().__init__((), media_type="application/x-ndjson")
        self.pipe = pipe

    async def __call__(self, scope, receive, send):
        async with self.pipe.open() as run:
            self.body_iterator = lines(run)
            async with contextlib.aclosing(self.body_iterator):
                await super().__call__(scope, receive, send)


def create_app():
    run_dir = os.environ.get("DIGITS_RUN", "runs/digits")
    folder = Path(os.environ.get("DIGITS_FEEDBACK", "runs/feedback"))
    model = serve(classify, restore=run_dir, example={"pixels": np.zeros(64)})
    feedback = Queue(capacity=1024)

    async def predict(pixels):
        return {name: value.item() for name, value in (await model({"pixels": pixels})).items()}

    async def judge(item):
        """Pipelines share the model with the requests, and give way to them when it is full."""
        while True:
            try:
                return {"label": item["label"], **await predict(item["pixels"])}
            except Overloaded:
                await anyio.sleep(0.05)

    async def annotate(item):
        return {**item, **await judge(item)}

    @contextlib.asynccontextmanager
    async def lifespan(app):
        sink = sinks.jsonl(folder / f"{time.time_ns()}.jsonl")
        storing = Pipeline(feedback).map(annotate, workers=32).write(sink)
        async with model, anyio.create_task_group() as group:
            group.start_soon(storing.run)
            yield
            # The pipeline stores what the queue still holds, and ends; the model is there until it has.
            feedback.close()

    app = FastAPI(lifespan=lifespan)

    @app.exception_handler(Overloaded)
    async def overloaded(request, error):
        return JSONResponse({"detail": str(error)}, 503, {"Retry-After": "1"})

    @app.post("/predict")
    async def predict_one(image: Image):
        return await predict(image.pixels)

    @app.post("/feedback", status_code=202)
    async def take_feedback(item: Feedback):
        try:
            feedback.put_nowait(item.model_dump())
        except (anyio.WouldBlock, QueueClosed):
            raise HTTPException(503, "feedback cannot be taken now") from None

    @app.get("/scores")
    async def stream_scores(epochs: Annotated[int, Query(ge=1)] = 1):
        rows = Pipeline(sources.csv(TEST_SET), epochs=epochs).map(as_feedback)
        return PipelineResponse(rows.map(judge, workers=32))

    @app.post("/reload")
    async def reload():
        await model.update(restore=run_dir)

    @app.get("/stats")
    async def stats():
        return model.stats()

    return app


def as_feedback(row):
    return {"pixels": [row[name] for name in digits.PIXELS], "label": int(row["label"])}
