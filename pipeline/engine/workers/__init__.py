"""Calling users' functions in threads, tasks, processes or on a Dask cluster."""
