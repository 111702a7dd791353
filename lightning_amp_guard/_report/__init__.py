"""What users read about faults.

`wording.py` makes incidents of findings, with the sentences of `explanations.py` and `observations.py`. `messages.py`
has the other lines that a run prints, and `incident_log.py` keeps the record. `diagnosis.py` and `recipe.py` are the
report and the fix of `diagnose`, and `run_report.py` is the report that ends a run.

It decides nothing. It may import `_diagnosis`, `_tracing`, `_monitors`, `_incident`, `_plan`, `_ops` and `_utils`.
"""
