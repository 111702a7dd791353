"""The precision plugin, and what gets it between a Trainer and the module's steps and hooks.

Of the callbacks it imports only `base.py`, except in `registration.py`, which adds them to a run.
"""
