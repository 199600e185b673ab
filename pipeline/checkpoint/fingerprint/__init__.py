"""Digests of users' code and values that are the same in every process, for resumes and for disk caches.

`code` is the way in. It uses `walker`, the one walk over functions and values, which has a policy for each
purpose. The other modules each answer one of the walker's questions.
"""
