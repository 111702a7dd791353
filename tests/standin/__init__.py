"""A second torch device, "standin", that keeps its tensors in host memory and otherwise behaves as CUDA does.

`backend.install()` changes torch for the rest of the process, and has to come before the first backward pass. Tests
reach the device through the `gpu` fixture of tests/device/, which also runs them on CUDA.

| File | Models |
| --- | --- |
| card.py | The card's state and counters |
| memory.py | Allocation, a memory limit, and copies over the bus |
| kernels.py | Ops: no mixing of devices, a generator of their own, waits, and device-side asserts |
| numerics.py | Sums in fp32 for 16-bit operands, and TF32 |
| attention.py | The fused attention kernels that take only 16 bits |
| norms.py, recurrent.py | cuDNN's batch norm; its RNNs and the generator of their dropout |
| softmax.py | The kernels that go from fp16 to fp32 |
| autocast.py | CUDA's cast lists. Autocast for "cuda" is this device's |
| backend.py | `torch.standin` and the autograd thread |
| trainer.py | A Lightning accelerator |

tests/device/test_assumptions.py holds each of these against real hardware.

It has no streams, pinned memory, fragmentation, library workspaces, atomics, CUDA graphs, sparse tensors, collectives
or `torch.Generator(device=...)`. Errors come at once, as under CUDA_LAUNCH_BLOCKING=1. Code that asks for
`tensor.is_cuda` takes its other branch.
"""
