"""The command as a real process: signals, pipes and a terminal."""

import contextlib
import json
import os
import pty
import shlex
import signal
from pathlib import Path

import pytest

from pipeline.events import EventLog

STUCK = "source: {python: fn:rows}\nstages: [map: fn:stuck]\nsink: {jsonl: out.jsonl}"


def test_one_signal_ends_a_run_that_blocks_for_ever_and_it_resumes(launch, pipectl, write):
    write("p.yaml", STUCK)
    process = launch("run", "p.yaml", "--stall", "0.2", "--grace", "200ms")
    warning = process.until("in block")
    assert 'stage "stuck" has been stuck on' in warning and "row 5" in warning and "in stuck" in warning
    process.send_signal(signal.SIGINT)
    err = process.until("to go on")
    assert process.wait() == 130 and "did not stop within 0.2 s" in err and "stopped after" in err
    _, *words = shlex.split(err.splitlines()[-1].partition(": ")[2])
    write("unblocked", "")
    assert pipectl(*words).status == 0
    assert [json.loads(line)["n"] for line in Path("out.jsonl").read_text().split()] == list(range(10))


def test_a_second_signal_does_not_wait_for_the_grace_period(launch, write):
    write("p.yaml", STUCK)
    process = launch("run", "p.yaml", "--grace", "1h")
    process.until("blocked")
    process.send_signal(signal.SIGTERM)
    process.until("stopping")
    process.send_signal(signal.SIGTERM)
    assert process.wait() == 143


@pytest.mark.parametrize("source", ["fn:stuck_source", "importing:f"])
def test_a_signal_ends_a_run_that_is_still_starting(launch, write, source):
    write("importing.py", "import fn\nfn.block()")
    write("p.yaml", f"source: {{python: {source}}}")
    process = launch("run", "p.yaml", "--grace", "0.1")
    process.until("blocked")
    process.send_signal(signal.SIGTERM)
    assert process.wait() == 143 and "Traceback" not in process.stderr.read()
    assert not Path("runs").exists()


def test_a_child_that_a_function_forks_can_still_be_terminated(launch, write):
    write(
        "forking.py",
        """
        import multiprocessing, time

        def wait(ready):
            ready.set()
            time.sleep(60)

        def source():
            fork = multiprocessing.get_context("fork")
            child = fork.Process(target=wait, args=[ready := fork.Event()])
            child.start()
            ready.wait()
            child.terminate()
            child.join()
            return [{"status": child.exitcode}]
        """,
    )
    write("p.yaml", "source: {python: forking:source}\nsink: {jsonl: '-'}")
    assert launch("run", "p.yaml").stdout.read() == '{"status":143}\n'


def test_a_live_source_loses_nothing_that_it_has_read(launch, write):
    write("p.yaml", "source: {text: '-'}\nstages: [map: fn:slow, batch: 100]\nsink: {jsonl: '-'}")
    process = launch("run", "p.yaml")
    process.stdin.write("line\n" * 10)
    process.stdin.flush()
    process.until("working")
    process.send_signal(signal.SIGINT)
    assert process.stdout.read() == '{"text":"line"}\n' * 10
    assert process.wait() == 130


def test_a_live_source_behind_a_stuck_function_ends_too(launch, write):
    write("p.yaml", "source: {text: '-'}\nstages: [map: fn:block]")
    process = launch("run", "p.yaml", "--grace", "0.1")
    process.stdin.write("line\n")
    process.stdin.flush()
    process.until("blocked")
    process.send_signal(signal.SIGINT)
    assert process.wait() == 130 and "are dropped" in process.stderr.read()


@pytest.mark.parametrize("words", [["run"], ["peek", "-n", "1000000"]])
def test_a_closed_pipe_ends_quietly(launch, write, words):
    write("p.yaml", "source: {python: fn:rows}\nepochs: null\nsink: {jsonl: '-'}")
    process = launch(*words, "p.yaml")
    process.stdout.readline()
    process.stdout.close()
    assert process.wait() == 141
    assert [line for line in process.stderr if not line.startswith(("running", "item"))] == []


def test_a_terminal_gets_a_display_that_shows_names_as_they_are(launch, write):
    write("p.yaml", 'source: {python: fn:rows}\nstages: [{map: fn:stuck, name: "[/red]:cat:\\e[2J"}]')
    ours, theirs = pty.openpty()
    process = launch("run", "p.yaml", "--grace", "0", stderr=theirs)
    os.close(theirs)
    with open(ours, "rb", buffering=0) as terminal:
        screen = b""
        while b"[/red]:cat:\\x1b[2J" not in screen:
            screen += terminal.read(4096)
        process.send_signal(signal.SIGINT)
        with contextlib.suppress(OSError):
            while more := terminal.read(4096):
                screen += more
    assert process.wait() == 130 and b" of 10" in screen and b"\x1b[2J" not in screen
    assert screen.rfind(b"\x1b[?25h") > screen.rfind(b"\x1b[?25l") > 0


def test_a_log_gets_plain_lines_and_rich_stays_unloaded(launch, write):
    write("probe.py", "import atexit, sys\natexit.register(lambda: print({'rich', 'jax'} & {*sys.modules}))")
    write("p.yaml", f"{STUCK}\nplugins: probe")
    process = launch("run", "p.yaml", "--grace", "0")
    assert "\x1b" not in process.until(" of 10, ")
    process.send_signal(signal.SIGINT)
    assert process.stdout.read() == "set()\n"


def test_following_a_log_ends_at_a_signal(launch):
    with EventLog("log") as log:
        process = launch("events", "log", "--follow")
        for step in (1, 2):
            log.scalar("loss", 0.5, step=step)
            log.flush()
            assert process.stdout.readline() == f".\tloss\t{step}\t0.5\n"
    process.send_signal(signal.SIGINT)
    assert process.wait() == 130
