"""What a pipeline is made of, apart from how it runs: declarations, chunks, keys and positions."""
