import json
import re
from pathlib import Path

import jsonschema
import pytest
from ruamel.yaml import YAML

from pipeline.config.schema import json_schema

ROOT = Path(__file__).parents[2]
START = "source: {python: 'fn:numbers'}\n"


@pytest.fixture(scope="module")
def validator():
    schema = json.loads(json.dumps(json_schema()))
    jsonschema.Draft7Validator.check_schema(schema)
    return jsonschema.Draft7Validator(schema)


def read(text):
    return YAML(typ="safe", pure=True).load(text)


@pytest.mark.parametrize(
    "text",
    [
        f"{START}epochs: null\nshard: [0, 2]\ncheckpoint: {{every: 5m}}\nx-any: 1\nplugins: [fn]",
        f"{START}seed: ${{SEED:-1}}\nstages: [unbatch, prefetch, {{batch: 2, last: pad}}, {{unbatch: }}]",
        f"{START}stages: [{{batch: , size: 2}}, {{map: 'fn:add', workers: auto, args: {{by: 2}}}}]",
        f"{START}sink: [{{jsonl: a/}}, {{parquet: b/, compression: zstd}}]",
        "source: {mix: [{csv: [a, b]}, {source: {text: c}, stages: [take: 1]}], weights: [1, 0.5]}",
    ],
)
def test_schema_and_loader_both_accept(project, validator, text):
    validator.validate(read(text))
    project.load(text)


@pytest.mark.parametrize(
    "text",
    [
        "epochs: 1",
        f"{START}epoch: 1",
        f"{START}shard: [0]",
        f"{START}checkpoint: {{every: soon}}",
        f"{START}stages: [batch]",
        f"{START}stages: [{{batch: }}]",
        f"{START}stages: [batch: 0]",
        f"{START}stages: [{{batch: 1, last: dorp}}]",
        f"{START}stages: [{{batch: 1, take: 1}}]",
        f"{START}stages: [map: add]",
        "source: {concat: [{source: {cvs: a}}]}",
    ],
)
def test_schema_and_loader_both_refuse(project, validator, text):
    assert not validator.is_valid(read(text))
    project.refusal(text)


def test_the_examples_and_the_manual_fit_the_schema(validator):
    texts = [path.read_text() for path in ROOT.glob("examples/**/*.yaml")]
    texts += re.findall(r"(?s)```yaml\n(.*?)```", (ROOT / "docs/yaml.md").read_text())
    assert len(texts) > 2
    for text in texts:
        validator.validate(read(text))
