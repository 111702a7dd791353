"""The old paths that benchmarks/hardware/verdicts.py imports. Delete this folder once it imports tests.repair."""
