"""The three monitors, as Lightning callbacks, for guarded runs and for stock ones.

What they measure and write is in `_monitors/` and `_report/`. Of `trainer/` they import only the plugin.
"""
