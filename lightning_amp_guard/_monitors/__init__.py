"""What is measured and charted while a run is healthy: the ranges of outputs and gradients, and the loss scale.

`hooks.py` and `recorder.py` take one sample of ranges. `range_log.py` and `scale_log.py` decide when to write and to
warn, `charts.py` what to show, and `board.py` writes it. `monitoring.py` passes a guard's events to the two logs.
`extremes.py` keeps the worst that was seen, for the run's report.
They see a run only as a `RunView`, and never a Trainer.

It may import `_incident`, `_plan`, `_ops` and `_utils`.
"""
