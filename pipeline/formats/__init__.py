"""This package holds the byte-level codecs that sources, sinks and the event log share."""
