"""Checks that padded rows and tokens are neither trained on nor averaged."""
