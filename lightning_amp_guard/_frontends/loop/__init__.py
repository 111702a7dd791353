"""The parts of `AmpGuard`: its model, its training step, its optimizers and its monitors.

They import the lower layers, and neither Lightning nor another front end.
"""
