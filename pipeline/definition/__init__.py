"""This package defines a pipeline apart from how it runs: declarations, and the protocols that they use."""
