"""pipectl, installed outside the checkout, trains the example. Its dependencies are those already
installed.
"""

import json
import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

ROOT = Path(__file__).parent.parent
PIP = [sys.executable, "-m", "pip", "--quiet"]
OFFLINE = ["--no-deps", "--no-index", "--no-build-isolation"]


@pytest.mark.parametrize("origin", ["wheel", "git"])
def test_an_installed_copy_trains_the_example(origin, tmp_path):
    source, site = tmp_path / "source", tmp_path / "site"
    for package in ("pipeline", "runners"):
        shutil.copytree(ROOT / package, source / package, ignore=shutil.ignore_patterns("__pycache__"))
    for name in ("pyproject.toml", "README.md", "LICENSE", ".gitignore"):
        shutil.copy(ROOT / name, source)
    if origin == "wheel":
        subprocess.run([*PIP, "wheel", *OFFLINE, "--wheel-dir", tmp_path, source], check=True)
        (requirement,) = tmp_path.glob("*.whl")
    else:
        if shutil.which("git") is None:
            pytest.skip("git is not installed")
        git = ["git", "-C", source, "-c", "user.name=test", "-c", "user.email=test@example.invalid"]
        for command in (["init"], ["add", "."], ["commit", "--no-gpg-sign", "-m", "test"]):
            subprocess.run([*git, *command], check=True, capture_output=True)
        requirement = f"git+{source.as_uri()}"
    subprocess.run([*PIP, "install", *OFFLINE, "--no-compile", "--target", site, requirement], check=True)
    example = shutil.copytree(ROOT / "examples/digits", tmp_path / "digits")
    outside = {"cwd": example, "env": {**os.environ, "PYTHONPATH": str(site), "XLA_FLAGS": ""}}
    found = subprocess.check_output(
        [sys.executable, "-c", "import pipeline; print(pipeline.__file__)"], **outside
    )
    assert found.decode().startswith(str(site))
    subprocess.run([site / "bin/pipectl", "run", "pipeline.yaml", "--run-dir", "run"], check=True, **outside)
    assert json.loads((example / "run/summary.json").read_text())["metrics"]["eval/accuracy"] >= 0.95
