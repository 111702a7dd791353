"""The private names of torch that the package relies on, with those of its two wrappers in `ddp` and `fsdp`.

Only `_emulation` uses others, apart from the few that all of torch's ecosystem does, such as `Module._buffers`.

`tests/test_torch_private.py` looks up each of them, and says which one a new version of torch has dropped. A name that
every step needs is bound on import. The rest are looked up when they are used, so that only their feature breaks.
"""

# ruff: noqa: F401

from __future__ import annotations

import contextlib
import functools
import inspect
import operator
import threading
from collections.abc import Callable, Iterable, Iterator
from contextlib import AbstractContextManager
from types import FrameType
from typing import Any

import torch

try:
    from torch import _amp_foreach_non_finite_check_and_unscale_ as check_and_unscale_
    from torch import _foreach_add_ as foreach_add_
    from torch import _foreach_mul as foreach_mul
    from torch import _foreach_mul_ as foreach_mul_
    from torch import _foreach_norm as foreach_norm

    # Returns the autograd node that is running, or None outside a backward pass.
    from torch._C import _current_autograd_node as current_node
    from torch._C import _DisableAutocast as no_autocast

    # A context for our own ops, which no mode then sees or counts. Tensor subclasses do not work in it.
    from torch._C import _DisableTorchDispatch as no_dispatch

    # Takes an op's name and a dispatch key. The op's own method of this kind also counts Python decompositions.
    from torch._C import _dispatch_has_kernel_for_dispatch_key as has_kernel
    from torch._C import _get_fp32_precision_getter as get_fp32_precision
    from torch._C import _has_storage as has_storage
    from torch._C import _len_torch_dispatch_stack as mode_count
    from torch._C import _set_fp32_precision_setter as set_fp32_precision
    from torch._ops import OpOverload
    from torch.autograd import _get_sequence_nr as next_node_number
    from torch.autograd.graph import _engine_run_backward
    from torch.utils._device import DeviceContext
    from torch.utils._python_dispatch import TorchDispatchMode
    from torch.utils._python_dispatch import _get_current_dispatch_mode as current_mode

    # Returns this thread's dispatch modes. The last is the first to see each op.
    from torch.utils._python_dispatch import _get_current_dispatch_mode_stack as mode_stack
    from torch.utils._python_dispatch import _pop_mode as pop_mode
    from torch.utils._python_dispatch import _push_mode as push_mode
    from torch.utils.data.dataloader import _BaseDataLoaderIter as DataLoaderIterator
except ImportError as error:
    raise ImportError(
        f"lightning_amp_guard relies on a private name that torch {torch.__version__} does not have: {error}. "
        "Upgrade lightning_amp_guard, or install a version of torch that docs/support.md lists."
    ) from error

RUN_BACKWARD = _engine_run_backward.__code__
"""The code of the innermost Python frame around a backward pass."""
CAST = torch.ops.aten._to_copy.default
CALL_MODULE = torch.nn.Module._call_impl.__code__
"""The code of the frame around a module's `forward` and its hooks."""
WRAPPED_CALL = torch.nn.Module._wrapped_call_impl
"""The function that is `nn.Module.__call__`."""
COMPILE_WRAPPER = "compile_wrapper"
_FIRST_KEY = torch.DispatchKey.PythonTLSSnapshot
"""The dispatch key that sees an op first, and only while a dispatch mode is on."""
_AHEAD_OF_MODES = threading.Lock()
CONVERT_TENSORS = "_apply"
"""The method that `.half()`, `.to()` and their like call on every module."""
COMPILED, CHECKPOINTED = "_orig_mod", "_checkpoint_wrapped_module"
"""The names under which the wrappers of `torch.compile` and of `checkpoint_wrapper` hold the real module."""
SHARD = "_local_tensor"
"""The attribute in which a DTensor has this rank's values."""
SCALE = "_scale"
"""The attribute in which a `GradScaler` has its scale, as a tensor. It is None before the first use."""
FORWARD_HOOKS = ("_forward_pre_hooks", "_forward_hooks")
"""The attributes in which a module has its hooks before and after `forward`."""

is_zero_tensor = torch.Tensor._is_zerotensor
hooks_of_tensor = operator.attrgetter("_backward_hooks", "_post_accumulate_grad_hooks")
"""Returns a tensor's hooks before and after its gradient is accumulated, each as a dict or None."""
backward_hooks_of = operator.attrgetter("_backward_pre_hooks", "_backward_hooks")
"""Returns the two dicts of a module's backward hooks."""


def hidden_from_dynamo(function: Callable[..., Any]) -> Callable[..., Any]:
    """Mark a function that torch calls, so that Dynamo compiles neither it nor what it calls. Return it.

    Unlike `torch.compiler.disable`, that costs nothing per call and does not import Dynamo.
    """
    skip = torch._C._dynamo.eval_frame._FrameAction.SKIP
    strategy = torch._C._dynamo.eval_frame._FrameExecStrategy(skip, skip)
    torch._C._dynamo.eval_frame.set_code_exec_strategy(function.__code__, strategy)
    return function


class UnwrappedMode(TorchDispatchMode):
    """The base of a mode whose handler is `hidden_from_dynamo`, in place of the wrapper that each op would pay for."""

    @classmethod
    def _should_skip_dynamo(cls) -> bool:
        return False


def set_mode_stack(modes: list[Any]) -> None:
    """Replace this thread's dispatch modes, without entering or leaving any."""
    for _ in range(mode_count()):
        pop_mode()
    for mode in modes:
        push_mode(mode)


def function_modes() -> list[Any]:
    """Return this thread's function modes. The last is the first to see each call."""
    return list(map(torch._C._get_function_stack_at, range(torch._C._len_torch_function_stack())))


def set_function_modes(modes: list[Any]) -> None:
    """Replace this thread's function modes, without entering or leaving any."""
    for _ in range(torch._C._len_torch_function_stack()):
        torch._C._pop_torch_function_stack()
    for mode in modes:
        torch._C._push_on_torch_function_stack(mode)


def no_modes() -> AbstractContextManager[Any]:
    """Return a context with no dispatch mode. It is slower than `no_dispatch`, but tensor subclasses work in it."""
    return torch.utils._python_dispatch._disable_current_modes()


def set_cublas_allow_tf32(allow: bool) -> None:
    torch._C._set_cublas_allow_tf32(allow)


def has_own_dispatch(tensor: torch.Tensor) -> bool:
    """Return whether the class of `tensor` implements ops itself."""
    return torch._C._dispatch_keys(tensor).has(torch.DispatchKey.Python)


def schema_of(func: Any) -> Any:
    return func._schema


def run_kernel(func: Any, key: torch.DispatchKey, args: Any, kwargs: Any) -> Any:
    """Call the kernel that an op has for one dispatch key, and return its output."""
    return func._op_dk(key, *args, **kwargs)


@contextlib.contextmanager
def as_for_caller(func: Any) -> Iterator[None]:
    """Inside a dispatch mode, turn autocast and the other dispatch keys above the mode back on for the ops in `func`.

    It is right only for an op that the caller has made directly, and not as a part of one that autocast knows.
    """
    included, excluded = torch._C._dispatch_tls_local_include_set(), torch._C._dispatch_tls_local_exclude_set()
    with torch.overrides.enable_reentrant_dispatch():  # It brings back the keys with which the caller's op began.
        for device, key in ("cpu", torch.DispatchKey.AutocastCPU), ("cuda", torch.DispatchKey.AutocastCUDA):
            if torch.is_autocast_enabled(device) and _passes(func.name(), key):
                excluded = excluded.remove(key)
        for key in _FIRST_KEY, torch.DispatchKey.Conjugate, torch.DispatchKey.Negative:
            excluded = excluded.remove(key)
        with torch._C._ForceDispatchKeyGuard(included, excluded):
            yield


def _passes(name: str, key: Any) -> bool:
    """Return whether the op has no kernel at the dispatch `key`, or only a fallthrough."""
    return not has_kernel(name, key) or torch._C._dispatch_kernel_for_dispatch_key_is_fallthrough(name, key)


@contextlib.contextmanager
def ahead_of_modes(names: Iterable[str], kernel: Callable[..., Any]) -> Iterator[None]:
    """Send these ATen ops to `kernel` while any dispatch mode is on, before autocast and autograd have seen them.

    It gets the op, a function that goes on as torch would, and the op's arguments.
    """

    def enter(func: Any, original: Any, keys: Any, *args: Any, **kwargs: Any) -> Any:
        return kernel(func, functools.partial(original.call_boxed, keys), *args, **kwargs)

    with contextlib.ExitStack() as stack:
        if _AHEAD_OF_MODES.acquire(blocking=False):  # Kernels are the same for all threads.
            stack.callback(_AHEAD_OF_MODES.release)
            library = stack.enter_context(torch.library._scoped_library("aten", "IMPL"))
            for func in (operator.attrgetter(name)(torch.ops.aten) for name in names):
                own = functools.partial(enter, func, torch.library.get_kernel(func, _FIRST_KEY))
                library.impl(func, own, _FIRST_KEY.name, with_keyset=True, allow_override=True)
        yield


def number_of(node: Any) -> int:
    """Return what `next_node_number` gave just before autograd made `node`."""
    return node._sequence_nr()


def engine_entry() -> tuple[object, str]:
    """Return the owner and the name of the function that each backward pass goes through, with its outputs first."""
    return torch.autograd, "_engine_run_backward"


def own_backward(node: Any) -> Any:
    """Return the `backward` of the `autograd.Function` that has made `node`, or None for any other node."""
    return node._forward_cls.backward if hasattr(node, "_forward_cls") else None


def function_called_in(frame: FrameType) -> tuple[type, Any] | None:
    """Return the custom `autograd.Function` whose forward or backward pass `frame` calls, and the arguments."""
    if (node := node_called_in(frame)) is not None:
        return node._forward_cls, frame.f_locals.get("args", ())
    if _is_functions_apply(frame) and "cls" in frame.f_locals:
        return frame.f_locals["cls"], frame.f_locals.get("args", ())
    return None


def node_called_in(frame: FrameType) -> Any:
    """Return the node of the custom `autograd.Function` whose backward pass `frame` calls, or None."""
    node = frame.f_locals.get("self") if _is_functions_apply(frame) else None
    return node if hasattr(node, "_forward_cls") else None


def _is_functions_apply(frame: FrameType) -> bool:
    return frame.f_code.co_name.startswith("apply") and frame.f_globals.get("__name__") == "torch.autograd.function"


def in_autograd_grad() -> bool:
    """Return whether the backward pass that is running is for chosen inputs, as that of `torch.autograd.grad` is."""
    return not torch.autograd._is_checkpoint_valid()


def in_func_transform() -> bool:
    """Return whether a `torch.func` transform is active, under which no tensor that outlives it may be written to."""
    return torch._C._are_functorch_transforms_active()


def eager_stance() -> tuple[object, str, object]:
    """Return the owner, the name and the value of what `torch.compiler.set_stance("force_eager")` sets."""
    from torch._dynamo import eval_frame

    return eval_frame, "_stance", eval_frame.DynamoStance("force_eager")


def autocast_of_compiled_backward() -> tuple[object, str]:
    """Return the owner and the name of the setting that says under which autocast a backward pass is compiled."""
    from torch._functorch import config

    return config, "backward_pass_autocast"


def enters_compiled_code(frame: FrameType) -> bool:
    """Return whether `frame` is that of the wrapper which `torch.compile` puts around a function."""
    return frame.f_code.co_name == COMPILE_WRAPPER and frame.f_globals.get("__name__") == "torch._dynamo.eval_frame"


def is_compiled(function: Any) -> bool:
    """Return whether a function, or one that it decorates, is what `torch.compile` has returned."""
    function = inspect.unwrap(function, stop=lambda outer: hasattr(outer, "_torchdynamo_orig_callable"))
    return hasattr(function, "_torchdynamo_orig_callable") and not getattr(function, "_torchdynamo_disable", False)


def is_call_compiled(module: torch.nn.Module) -> bool:
    """Return whether `module.compile()` has been called, which compiles its hooks too."""
    return getattr(module, "_compiled_call_impl", None) is not None


def step_post_hooks(optimizer: Any) -> Any:
    """Return the ordered dict of an optimizer's hooks after `step`, or None for a wrapper that has none."""
    return vars(optimizer).get("_optimizer_step_post_hooks")


def count_as_stepped(optimizer: Any) -> None:
    """Spare the user torch's warning that the scheduler has stepped before the optimizer."""
    optimizer._opt_called = True


def schedulers_in(scheduler: Any) -> list[Any]:
    """Return a scheduler, and those that it is made of if it is a `SequentialLR` or a `ChainedScheduler`."""
    return [scheduler, *getattr(scheduler, "_schedulers", ())]


def takes_found_inf(optimizer: Any) -> bool:
    """Return whether `GradScaler` leaves it to this optimizer to skip an update, as it does with a fused one."""
    return getattr(optimizer, "_step_supports_amp_scaling", False)


def start_scaling(scaler: Any, device: torch.device) -> torch.Tensor:
    """Have a `GradScaler` make its tensors, as its first `scale` does. Return the scale."""
    scaler._lazy_init_scale_growth_tracker(device)
    return scaler._scale


def unscaled_in(scaler: Any) -> list[int]:
    """Return the `id` of each optimizer whose gradients a `GradScaler` has unscaled since its last `update`."""
    return [key for key, state in scaler._per_optimizer_states.items() if state["found_inf_per_device"]]


def take_found_inf(scaler: Any, optimizer: Any) -> list[torch.Tensor]:
    """Return the flag that `unscale_` has set for an optimizer on each device, and have the scaler forget that call."""
    state = scaler._per_optimizer_states.pop(id(optimizer), None)
    return [] if state is None else list(state["found_inf_per_device"].values())


def process_groups() -> list[Any]:
    return list(torch.distributed.distributed_c10d._world.pg_map)


def timeout_of(group: Any, device: torch.device) -> float:
    """Return for how many seconds a collective of a group, by default of all ranks, waits. Not a collective."""
    return (group or torch.distributed.group.WORLD)._get_backend(device).options._timeout.total_seconds()  # type: ignore[union-attr]


def collectives_of(group: Any) -> int:
    """Return how many collectives this process has started in a group. Not a collective."""
    return group._get_sequence_number_for_group()


def finished_work(result: list[torch.Tensor]) -> Any:
    """Return the handle that a c10d op gives for a collective, already finished with `result`."""
    future: torch.futures.Future[list[torch.Tensor]] = torch.futures.Future()
    future.set_result(result)
    return torch._C._distributed_c10d._create_work_from_future(future).boxed()  # type: ignore[attr-defined]


def tells_its_kind(reduce_op: Any) -> bool:
    """Return whether the boxed `ReduceOp` of a c10d op has the method `op`."""
    return reduce_op._has_method("op")
