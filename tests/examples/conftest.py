import os
import subprocess
import sys
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[2]


@pytest.fixture(scope="session")
def python():
    """Runs Python in the root of the checkout, on one device as a user would, and gives the process."""

    def run(*arguments, status=0, **variables):
        paths = os.pathsep.join(filter(None, [str(ROOT), os.environ.get("PYTHONPATH")]))
        variables = {**os.environ, "XLA_FLAGS": "", "PYTHONPATH": paths, **variables}
        process = subprocess.run(
            [sys.executable, *map(str, arguments)],
            cwd=ROOT,
            env={name: str(value) for name, value in variables.items()},
            capture_output=True,
            text=True,
            timeout=120,
        )
        assert process.returncode == status, process.stderr
        return process

    return run


@pytest.fixture(scope="session")
def run_example(python):
    def run(name, run_dir, *overrides, **variables):
        file = f"examples/{name}/pipeline.yaml"
        return python("-m", "pipeline", "run", file, *overrides, "--run-dir", run_dir, **variables)

    return run


@pytest.fixture(scope="session")
def digits_run(run_example, tmp_path_factory):
    """The folder of the digits example, trained."""
    folder = tmp_path_factory.mktemp("digits")
    run_example("digits", folder)
    return folder
