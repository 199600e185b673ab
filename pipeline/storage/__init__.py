"""This package does every lock, rename and sync of run folders, sinks, caches, traces and status files.

No other package makes those system calls. The other packages still create, read and delete their own files.
"""
