"""Helpers that know nothing of the guard: dtypes, memory, exceptions, tensors and trees of them.

It may import only `_migrations`.
"""
