"""pipectl: an async data-pipeline runtime for JAX."""

from typing import TYPE_CHECKING

from runners.exports import export_lazily

if TYPE_CHECKING:
    from pipeline import sinks, sources, stages
    from pipeline.builder import Pipeline
    from pipeline.config import load
    from pipeline.definition.keys import Key
    from pipeline.engine.run import Run
    from pipeline.engine.stats import RunStats, StageStats, Verdict
    from pipeline.errors import (
        CheckpointError,
        DataError,
        DefinitionError,
        HostError,
        Overloaded,
        PipelineError,
        PipelineWarning,
        StageError,
    )
    from pipeline.models.loading import load_state
    from pipeline.models.serving import Server, ServerStats, serve
    from pipeline.registry import register

__all__ = [
    "CheckpointError",
    "DataError",
    "DefinitionError",
    "HostError",
    "Key",
    "Overloaded",
    "Pipeline",
    "PipelineError",
    "PipelineWarning",
    "Run",
    "RunStats",
    "Server",
    "ServerStats",
    "StageError",
    "StageStats",
    "Verdict",
    "load",
    "load_state",
    "register",
    "serve",
    "sinks",
    "sources",
    "stages",
]

export_lazily(
    __name__,
    {
        "CheckpointError": "errors",
        "DataError": "errors",
        "DefinitionError": "errors",
        "HostError": "errors",
        "Key": "definition.keys",
        "Overloaded": "errors",
        "Pipeline": "builder",
        "PipelineError": "errors",
        "PipelineWarning": "errors",
        "Run": "engine.run",
        "RunStats": "engine.stats",
        "Server": "models.serving",
        "ServerStats": "models.serving",
        "StageError": "errors",
        "StageStats": "engine.stats",
        "Verdict": "engine.stats",
        "load": "config",
        "load_state": "models.loading",
        "register": "registry",
        "serve": "models.serving",
        "sinks": "sinks:*",
        "sources": "sources:*",
        "stages": "stages:*",
    },
)
