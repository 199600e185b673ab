"""pipectl: an async data-pipeline runtime for JAX."""

from typing import TYPE_CHECKING

from pipeline import sinks, sources, stages
from pipeline.builder import Pipeline
from pipeline.definition.keys import Key
from pipeline.engine.run import Run
from pipeline.engine.stats import RunStats, StageStats
from pipeline.errors import (
    CheckpointError,
    DataError,
    DefinitionError,
    Overloaded,
    PipelineError,
    PipelineWarning,
    StageError,
)
from pipeline.models.loading import load_state
from pipeline.models.serving import serve
from pipeline.registry import register

if TYPE_CHECKING:
    from pipeline.config import load

__all__ = [
    "CheckpointError",
    "DataError",
    "DefinitionError",
    "Key",
    "Overloaded",
    "Pipeline",
    "PipelineError",
    "PipelineWarning",
    "Run",
    "RunStats",
    "StageError",
    "StageStats",
    "load",
    "load_state",
    "register",
    "serve",
    "sinks",
    "sources",
    "stages",
]

if not TYPE_CHECKING:

    def __getattr__(name):
        """`load` is imported on first use, so that a program without YAML does not wait for its parser."""
        if name != "load":
            raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
        from pipeline.config import load

        return load
