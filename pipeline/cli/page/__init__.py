"""The report's HTML."""
