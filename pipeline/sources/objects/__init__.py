"""These sources read Python objects: sequences, iterables, queues, and functions that give one."""
