"""Pipelines declared in YAML."""

from pipeline.config.loader import load
from pipeline.config.schema import json_schema

__all__ = ["json_schema", "load"]
