"""Making the processes of a run agree, and looking after the state of DDP and FSDP2.

Other folders talk to the ranks only through `Ranks`, which for a single process is the identity. `lockstep.py` replays
a window on all ranks at once, and `rescue.py` sees a step through that has failed on some of them.

It may import `_diagnosis`, `_replay`, `_tracing`, `_rollback`, `_incident`, `_plan` and `_utils`.
"""
