"""The observers that follow values through a step, op by op.

`tracer` finds where a non-finite value arose in a replay. `shadows` compares each op with its fp32 result, and
`suspects` says which differences matter. `stalls` finds updates that 16 bits round away. None changes what an op
computes, or runs a step. This folder may import `_rollback`, `_plan`, `_ops` and `_utils`.
"""
