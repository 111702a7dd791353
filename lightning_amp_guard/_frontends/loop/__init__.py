"""The model, training step, optimizers and monitors of `AmpGuard`. `GuardedScaler` and `guard_trainer` share them.

They import the lower layers, and neither Lightning nor another front end.
"""
