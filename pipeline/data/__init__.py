"""What flows through a pipeline: chunks, columns, batches, keys and positions."""
