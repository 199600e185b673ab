"""This package defines what flows through a pipeline: chunks, columns, batches, keys and positions."""
