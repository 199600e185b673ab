"""This package reads Parquet and Arrow files.

Only `sources` is imported before a run opens, because the other modules need pyarrow.

sources          the options
dataset          joins many files into one table, for both formats
arrays           converts Arrow's columns to NumPy
ipc              reads Arrow's own format
parquet          reads Parquet, with `parquet_pages` to seek and `parquet_memory` to bound memory
"""
