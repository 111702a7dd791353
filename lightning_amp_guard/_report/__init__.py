"""What users read about faults: the wording of incidents, the incident log, and the report and the fix of `diagnose`.

It decides nothing. It may import `_diagnosis`, `_tracing`, `_monitors`, `_incident`, `_plan` and `_utils`.
"""
