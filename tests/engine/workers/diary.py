"""Stage classes that write each step of their life to a file, which any process can do."""

import collections
import os
import threading
import time
import uuid

import anyio


def lives(path):
    """For each instance, its steps in order, as pairs of a name and the thread that took it."""
    found = collections.defaultdict(list)
    for line in path.read_text().splitlines() if path.exists() else ():
        instance, step, thread = line.split()
        found[instance].append((step, thread))
    return list(found.values())


def assert_whole_lives(path, most):
    """Between one and `most` instances were built, entered, called and left, each in one thread."""
    found = lives(path)
    assert 1 <= len(found) <= most
    for life in found:
        steps = [step for step, _ in life]
        assert steps == ["init", "enter", *["call"] * (len(steps) - 3), "exit"]
        assert len({thread for _, thread in life}) == 1


def wait_for(path, step):
    deadline = time.monotonic() + 60
    while not any(step == name for life in lives(path) for name, _ in life):
        assert time.monotonic() < deadline
        time.sleep(0.01)


class Diary:
    def __init__(self, path, fail_in=None, hang_on=None, add=0):
        self.path, self.fail_in, self.hang_on, self.add = path, fail_in, hang_on, add
        self.name = uuid.uuid4().hex
        self.note("init")

    def note(self, step):
        with open(self.path, "a") as file:
            file.write(f"{self.name} {step} {os.getpid()}.{threading.get_native_id()}\n")
        if step == self.fail_in:
            raise OSError(f"no {step}")


class Plain(Diary):
    def __enter__(self):
        self.note("enter")

    def __call__(self, item):
        self.note("call")
        if item == self.hang_on:
            time.sleep(600)
        return item + self.add

    def __exit__(self, *error):
        self.note("exit")


class Async(Diary):
    calls = 0

    async def __aenter__(self):
        self.note("enter")
        self.tasks = await anyio.create_task_group().__aenter__()  # Only its own task may leave it.

    async def __call__(self, item):
        self.note("call")
        self.calls += 1
        try:
            await anyio.sleep(600 if item == self.hang_on else 0)
        finally:
            self.calls -= 1
        return item + self.add

    async def __aexit__(self, *error):
        await anyio.sleep(0.01)
        try:
            await self.tasks.__aexit__(*error)
        finally:
            self.note("exit" if not self.calls else "exit-during-a-call")
