"""The state machine of a window: `Guard` runs a `Step`, checks it, has it diagnosed, and redoes it.

It knows no framework. It may import `_hooks`, `_run` and all below them.
"""
