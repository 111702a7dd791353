"""Why a step fails, how far it lies from the reference, and the cheapest repair.

`failure.py` diagnoses a step that has failed, and `audit.py` confirms the suspects of one that has not. Both return a
finding, and learn about the step only from replays. Neither words an incident nor adopts a plan.

It may import `_replay`, `_tracing`, `_rollback`, `_incident`, `_plan` and `_utils`.
"""
