import textwrap

import pytest

import pipeline

FUNCTIONS = """
def numbers(count=4):
    return range(count)

def add(item, by=1):
    return item + by

def anything(item, **args):
    return args
"""


class Project:
    """A folder with `fn.py` in it, which is the working directory's child."""

    def __init__(self, folder):
        self.folder = folder
        self.write("fn.py", FUNCTIONS)

    def write(self, name, text):
        path = self.folder / name
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_bytes(text if isinstance(text, bytes) else textwrap.dedent(text).lstrip("\n").encode())
        return path

    def load(self, text, *overrides):
        self.write("p.yaml", text)
        return pipeline.load(f"{self.folder.name}/p.yaml", overrides)

    def items(self, text, *overrides):
        with self.load(text, *overrides).open() as run:
            return list(run)

    def refusal(self, text, *overrides):
        with pytest.raises(pipeline.DefinitionError) as caught:
            self.load(text, *overrides)
        return str(caught.value).replace(f"{self.folder.name}/p.yaml", "p.yaml")


@pytest.fixture
def project(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    return Project(tmp_path / "my [1] project")


@pytest.fixture
def other_project(tmp_path):
    return Project(tmp_path / "other")
