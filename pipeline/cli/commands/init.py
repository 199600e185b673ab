"""Write a small project that trains: a pipeline, a model and made-up data. It replaces no file."""

from __future__ import annotations

import argparse
import json
import os
import shlex
from importlib import resources

import numpy as np

from pipeline.cli.failures import UsageError
from pipeline.cli.messages import say
from pipeline.config.schema import json_schema
from pipeline.storage.paths import local_path


def configure(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "folder",
        metavar="DIR",
        nargs="?",
        default=".",
        help="the folder to write in (default: the working directory)",
    )


def execute(arguments: argparse.Namespace) -> int:
    folder = local_path(arguments.folder, "a project folder")
    starter = resources.files("pipeline.cli") / "starter"
    files = {
        "pipeline.yaml": (starter / "pipeline.yaml").read_text("utf-8"),
        "model.py": (starter / "model.py.txt").read_text("utf-8"),
        "train.csv": _rings(2048, seed=0),
        "test.csv": _rings(512, seed=1),
        "pipeline.schema.json": json.dumps(json_schema()) + "\n",
    }
    if taken := [name for name in files if os.path.lexists(folder / name)]:
        raise UsageError(f"{folder / taken[0]} already exists, so nothing was written; name a new folder")
    try:
        folder.mkdir(parents=True, exist_ok=True)
        for name, text in files.items():
            (folder / name).write_text(text, encoding="utf-8")
    except OSError as error:
        raise UsageError(f"cannot write in {folder}: {error.strerror}") from None
    command = ["pipectl", "run", str(folder / "pipeline.yaml"), "--run-dir", str(folder / "runs" / "first")]
    say(f"wrote {', '.join(files)}\nnext: {shlex.join(command)}")
    return 0


def _rings(count: int, seed: int) -> str:
    rng = np.random.default_rng(seed)
    rings, angles = rng.integers(3, size=count), rng.uniform(0, 2 * np.pi, count)
    radii = 0.3 + 0.7 * rings + rng.normal(0, 0.12, count)
    rows = zip(radii * np.cos(angles), radii * np.sin(angles), rings, strict=True)
    return "x,y,ring\n" + "".join(f"{x:.3f},{y:.3f},{ring}\n" for x, y, ring in rows)
