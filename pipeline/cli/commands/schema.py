"""Print the JSON Schema of a pipeline's YAML, with which editors complete and check it."""

from __future__ import annotations

import argparse
import json
import os

from pipeline.config.imports import import_module
from pipeline.config.schema import json_schema
from pipeline.config.tree import Origin


def configure(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "plugins", metavar="MODULE", nargs="*", default=[], help="modules that register your own kinds"
    )


def execute(arguments: argparse.Namespace) -> int:
    for name in arguments.plugins:
        import_module(name, os.getcwd(), Origin("schema", os.getcwd()))
    print(json.dumps(json_schema(), indent=2))
    return 0
