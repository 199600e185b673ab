import os
import signal
import subprocess
import sys
import textwrap
from pathlib import Path
from typing import NamedTuple

import pytest

from pipeline.cli import main

FUNCTIONS = """
import os, sys, threading, time
import numpy as np

def rows(count=10):
    return [{"n": n} for n in range(count)]

def same(item):
    return item

def picky(item):
    if item["n"] == 3:
        raise ValueError("[bold]three\\x1b[2J")
    return item

def block(at="now"):
    if not os.path.exists("unblocked"):
        print("blocked", file=sys.stderr, flush=True)
        threading.Event().wait()

def stuck(item):
    if item["n"] == 5:
        block()
    return item

def stuck_source():
    block()
    return rows()

def slow(item):
    print("working", file=sys.stderr, flush=True)
    time.sleep(0.05)
    return item
"""


class Result(NamedTuple):
    status: int
    out: str
    err: str


@pytest.fixture
def write(tmp_path, monkeypatch):
    """Writes a file into the working directory, which is new and has `fn.py` in it."""
    monkeypatch.chdir(tmp_path)

    def write(name, text):
        Path(name).write_text(textwrap.dedent(text).lstrip("\n"))

    write("fn.py", FUNCTIONS)
    return write


@pytest.fixture
def pipectl(write, tmp_path, capfd, monkeypatch):
    """Runs the command in this process, and then forgets what it imported from the working directory."""
    monkeypatch.setattr(sys, "path", list(sys.path))

    def pipectl(*words):
        return Result(main(words), *capfd.readouterr())

    yield pipectl
    for name in {path.stem for path in tmp_path.rglob("*.py")} - {"pipeline"}:
        sys.modules.pop(name, None)


class Process(subprocess.Popen):
    def until(self, words):
        """Standard error, up to the line that has `words`."""
        text = ""
        while words not in text:
            line = self.stderr.readline()
            assert line, f"{words!r} never came:\n{text}"
            text += line
        return text


@pytest.fixture
def launch(write):
    """Starts the command as a process. One that hangs is killed by the alarm that it inherits."""
    started = []

    def launch(*words, **streams):
        code = f"import signal, sys; signal.alarm(60); sys.path.insert(0, {str(Path(__file__).parents[2])!r})"
        command = [
            sys.executable,
            "-P",
            "-c",
            f"{code}; import runpy; runpy.run_module('pipeline', None, '__main__')",
        ]
        pipes = dict.fromkeys(("stdin", "stdout", "stderr"), subprocess.PIPE)
        environment = {**os.environ, "TERM": "xterm", "COLUMNS": "100", "PYTHONUNBUFFERED": ""}
        started.append(Process([*command, *words], text=True, env=environment, **{**pipes, **streams}))
        return started[-1]

    yield launch
    for process in started:
        with process:
            process.send_signal(signal.SIGKILL)
