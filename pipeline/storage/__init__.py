"""Storage: every lock, rename and sync of run folders, sinks, caches, traces and status files.

No other package makes those system calls, so a new kind of storage has its rules in this one alone.
"""
