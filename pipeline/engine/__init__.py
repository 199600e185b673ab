"""Turns a definition into a plan, and runs the plan under one coordinator."""
