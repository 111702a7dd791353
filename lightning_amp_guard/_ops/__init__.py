"""Intercepting ops: the one dispatch mode, what is known of each op, and the rewrites that change how ops run.

`mode.OpMode` hands each `op.Op` to a list of rewrites and observers. This folder imports only `_utils`, so an observer
that needs more lives where it is used, as the tracer and the shadows do in `_tracing`.
"""
