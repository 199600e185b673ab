"""Byte-level codecs that sources, sinks and the event log share."""
