"""Sampling how much of fp16's range each module's outputs and gradients use."""
