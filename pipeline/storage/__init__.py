"""What run folders, sinks, caches and traces need of a file system: local paths, whole files and locks."""
