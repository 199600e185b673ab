"""pipectl: an async data-pipeline runtime for JAX."""

from pipeline import sinks, sources, stages
from pipeline.builder import Pipeline
from pipeline.definition.keys import Key
from pipeline.engine.run import Run
from pipeline.engine.stats import RunStats, StageStats
from pipeline.errors import (
    CheckpointError,
    DataError,
    DefinitionError,
    PipelineError,
    PipelineWarning,
    StageError,
)
from pipeline.models.loading import load_state
from pipeline.registry import register

__all__ = [
    "CheckpointError",
    "DataError",
    "DefinitionError",
    "Key",
    "Pipeline",
    "PipelineError",
    "PipelineWarning",
    "Run",
    "RunStats",
    "StageError",
    "StageStats",
    "load_state",
    "register",
    "sinks",
    "sources",
    "stages",
]
