"""Fingerprints are digests of users' code and values, the same in every process, for resumes and caches.

`code` is the entry point. It uses `walker`, which walks over functions and values under a policy for each
purpose. The other modules each do one job for the walker.
"""
