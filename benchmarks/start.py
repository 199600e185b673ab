"""Launch to first batch, without JAX, against importing anyio, the YAML parser and NumPy."""

import os
import subprocess
import sys
import tempfile
from pathlib import Path

from benchmarks.harness import rates

PIPELINE = """
source: {python: "work:numbers"}
stages:
  - batch: 256
  - map: work:leave
"""
WORK = """
import os

def numbers():
    return range(100_000)

def leave(batch):
    os._exit(7)
"""
ARRIVED = 7
BASELINE = f"import anyio, numpy, os, ruamel.yaml; os._exit({ARRIVED})"


def measure() -> dict[str, float]:
    """Launches a second. Both leave the moment that they have arrived, so neither is timed winding up."""
    with tempfile.TemporaryDirectory() as folder:
        Path(folder, "pipeline.yaml").write_text(PIPELINE)
        Path(folder, "work.py").write_text(WORK)
        # An installed package has its bytecode, which a checkout may lack; the warm-up turn writes it.
        environment = {**os.environ, "PYTHONPYCACHEPREFIX": f"{folder}/bytecode"}
        environment.pop("PYTHONDONTWRITEBYTECODE", None)

        def launch(*words: str) -> None:
            done = subprocess.run([sys.executable, *words], cwd=folder, env=environment, capture_output=True)
            if done.returncode != ARRIVED:
                raise RuntimeError(f"the launch failed: {done.stderr.decode()}")

        contenders = {
            "baseline": lambda: launch("-c", BASELINE),
            "pipectl": lambda: launch("-m", "pipeline", "run", "pipeline.yaml"),
        }
        return rates(contenders, items=1, rounds=11)
