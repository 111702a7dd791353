"""Running a recorded window again, under another plan, and leaving no trace.

`replayer.py` runs one replay, in which the step reports to a `recorder.Recorder`, which fills an `outcome.Outcome`.
`memory.py` and `pieces.py` make a replay fit on the device. Only a subclass in `_distributed` knows of other ranks.

It may import `_tracing`, `_rollback`, `_plan`, `_ops` and `_utils`.
"""
