"""The user's code around the step: hooks, and the lines between a backward pass and its update.

Each fault is confirmed by calling that code again, and goes to `Run.resolve`. It may import `_run` and all below it.
"""
