"""Sources that are Python objects: sequences, iterables, queues, and functions that give one."""
