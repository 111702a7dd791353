"""A benchmark for faults of precision, which docs/scoreboard.md explains."""
