"""The manual's links lead somewhere, and its whole programs run."""

import os
import re
import runpy
import subprocess
import sys
from pathlib import Path

import numpy as np
import pyarrow.parquet
import pytest

ROOT = Path(__file__).parent.parent
PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/**/*.md")), *sorted(ROOT.glob("examples/*/README.md"))]
PROGRAMS = {
    f"{page.stem}-{number}": code
    for page in PAGES
    # The generated pages' examples come from docstrings, and need not be whole programs.
    if "Generated from the code" not in page.read_text()
    for number, code in enumerate(re.findall(r"(?s)```python\n(.*?)```", page.read_text()), 1)
    if code.startswith(("import ", "from "))
}


@pytest.mark.parametrize("name", PROGRAMS)
def test_a_program_runs(name, tmp_path):
    (tmp_path / "snippet.py").write_text(PROGRAMS[name])
    done = subprocess.run([sys.executable, "snippet.py"], cwd=tmp_path, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr


@pytest.mark.parametrize("page", PAGES, ids=lambda page: str(page.relative_to(ROOT)))
def test_links_lead_somewhere(page):
    text = re.sub(r"(?s)```.*?```|`[^`\n]*`", "", page.read_text())
    for target, anchor in re.findall(r"\]\((?!https?:)([^)#]*)#?([^)]*)\)", text):
        linked = page.parent / target if target else page
        assert linked.exists(), target
        if anchor:
            headings = re.findall(r"(?m)^#+ (.*)", linked.read_text())
            assert anchor in [
                re.sub(r"[^\w -]", "", heading).lower().replace(" ", "-") for heading in headings
            ]


def test_the_reference_is_that_of_the_code():
    for path, text in runpy.run_path(ROOT / "docs/reference/generate.py")["pages"]().items():
        assert path.read_text(encoding="utf-8") == text, f"{path.name} is stale: run `make reference`"


def test_the_tutorial_can_be_followed(tmp_path):
    blocks = re.findall(r"(?s)```sh\n(.*?)```", (ROOT / "docs/tutorial.md").read_text())
    script = "\n".join([f'set -e; pipectl() {{ "{sys.executable}" -m pipeline "$@"; }}', *blocks])
    environment = {**os.environ, "XLA_FLAGS": ""}
    done = subprocess.run(
        ["bash", "-c", script], cwd=tmp_path, env=environment, capture_output=True, text=True
    )
    assert done.returncode == 0, done.stderr
    assert "resuming after step" in done.stderr
    guesses = pyarrow.parquet.read_table(tmp_path / "guesses.parquet").to_pydict()
    assert np.mean(np.equal(guesses["guess"], guesses["ring"])) > 0.9


@pytest.mark.parametrize("page", ["README.md", "docs/yaml.md"])
def test_the_first_yaml_example_runs_in_a_new_project(page, tmp_path):
    example = re.search(r"(?s)```yaml\n(.*?)```", (ROOT / page).read_text())[1]
    pipectl = [sys.executable, "-m", "pipeline"]
    subprocess.run([*pipectl, "init"], cwd=tmp_path, check=True)
    (tmp_path / "pipeline.yaml").write_text(example)
    done = subprocess.run([*pipectl, "run", "pipeline.yaml"], cwd=tmp_path, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr


def test_the_readme_leads_to_every_page():
    readme = (ROOT / "README.md").read_text()
    pages = [page.relative_to(ROOT).as_posix() for page in ROOT.glob("docs/**/*.md")]
    assert [page for page in pages if f"]({page})" not in readme] == []
