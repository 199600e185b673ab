"""Watching a run: the verdict, the timeline, the status file and the graph."""
