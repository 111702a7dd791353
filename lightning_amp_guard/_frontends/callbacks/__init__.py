"""The three monitors, as Lightning callbacks, for guarded runs and for stock ones.

What they measure and write is in `_monitors/` and `_report/`. In a guarded run `base.Monitors` feeds their logs, and
their hooks for each batch are off. Of `trainer/` they import only the plugin.
"""
