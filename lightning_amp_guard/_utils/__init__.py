"""Helpers that know nothing of the guard: dtypes, devices, tensors and trees of them."""
