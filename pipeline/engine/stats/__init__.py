"""Measuring a run: meters for each stage, and the monitor, verdict, timeline and status that read them."""
