"""Digests of users' code and values that are the same in every process, for resumes and for disk caches."""
