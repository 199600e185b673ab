"""Stages whose function is a class: each worker builds an instance, which lasts until the run ends.

An executor lasts for one pass over its input, so what holds an instance is kept outside it, in `Lifetimes`.
"""
