"""Guarding the user's code around the step: hooks, and the lines between a backward pass and its update."""
