"""Storage: every lock, rename and sync of run folders, sinks, caches, traces and status files.

No other package makes those system calls. Their owners still create, read and delete the files themselves.
"""
