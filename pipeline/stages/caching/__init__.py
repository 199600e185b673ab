"""The `cache` stage, in memory and on disk."""
