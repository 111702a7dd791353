"""Making the processes of a run agree, and maintaining the state of DDP and FSDP2.

Other folders talk to the ranks only through `Ranks`, which for a single process is the identity. `Ranks.shards` are
those that can only run the model together. `lockstep.py` replays a window on all ranks at once, and `rescue.py` sees a
step through that has failed on some of them.

It may import `_diagnosis`, `_replay`, `_tracing`, `_rollback`, `_incident`, `_plan` and `_utils`.
"""
