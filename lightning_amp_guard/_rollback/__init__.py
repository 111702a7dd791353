"""Saving what a step can change, telling what it has changed, and going back.

An `Inventory` lists a model's state, and `discover` finds all other objects. `ModelState` chooses the `Targets` among
them, which a `Snapshot` saves, compares and restores. A `Window` is a snapshot with the batches since. `HealthCheck`
makes the one read of a step's health.

It knows no framework and no ranks, and imports only `_plan` and the layers below that.
"""
