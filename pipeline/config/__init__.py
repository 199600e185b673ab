"""Pipelines declared in YAML."""

from pipeline.config.loader import load

__all__ = ["load"]
