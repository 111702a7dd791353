"""The user's code around the step: hooks, and the lines between a backward pass and its update.

A `Wrapper`, in `hook.py`, takes each call of a hook through layers, and each other file has those for one kind of
fault. A fault is confirmed by calling that code again, which `HookCall.trial` does, and goes to `Run.resolve`. There
are two exceptions: a call with casts is a redo that counts, and clipping is tried by redoing the whole step.

It may import `_run` and all below it.
"""
