"""This package orders a file source's records: it does shuffles, shards and positions for every format.

A file is cut into *parts*, which can be read independently. A `Format` reads a part as *pieces*, each a few
megabytes of consecutive records. The pieces are handed on in order or in shuffled windows (`streaming`), or
are all loaded for a full shuffle (`pool`). Stored positions depend on these orders, so they must not change.
"""
