"""The guard: one loop that diagnoses, repairs and redoes a step, for any framework."""
