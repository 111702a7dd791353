"""One interface to the stand-in and to a real GPU, so that a test or a benchmark is written once."""

import contextlib
import dataclasses
import gc
import json
import tempfile
from pathlib import Path

import lightning as L
import pytest
import torch
from lightning.pytorch.plugins import MixedPrecision
from torch.utils.data import DataLoader

from lightning_amp_guard import GuardedPrecision
from tests.models import QUIET
from tests.standin import trainer as standin_trainer
from tests.standin.card import NAME, card


@dataclasses.dataclass
class Usage:
    """What a stretch of code asked of the device. The peaks count from what was in use when it began."""

    launches: int = 0
    waits: int = 0
    """Times that the host stood still until the device had caught up, blocking uploads included."""
    bytes_to_host: int = 0
    bytes_to_device: int = 0
    failed_allocations: int = 0
    peak_bytes: int = 0
    peak_host_bytes: int | None = None
    """Host tensors that were filled from the device. Only the stand-in knows."""

    @property
    def bus_bytes(self):
        return self.bytes_to_host + self.bytes_to_device


class Gpu:
    def stock(self, scaler=None):
        """The plugin that `precision="16-mixed"` stands for."""
        return MixedPrecision("16-mixed", self.device.type, scaler)

    def trainer(self, plugin=None, **options):
        """A quiet Trainer for one epoch on this device, which is guarded unless it is given another plugin."""
        plugins = [plugin or GuardedPrecision()]
        return L.Trainer(**self.trainer_options() | QUIET | {"max_epochs": 1, "plugins": plugins} | options)

    def fit(self, model, batches, plugin=None, **options):
        """Train on a DataLoader, or on a list of batches."""
        trainer = self.trainer(plugin, **options)
        trainer.fit(model, batches if isinstance(batches, DataLoader) else DataLoader(batches, batch_size=None))
        return trainer

    def fill(self, share, run):
        """Call `run`, and from then on limit memory so that the same run would fill `share` of the card."""
        self.limit(None)
        self.limit(self.memory_needed(run) / share)

    def rng_state(self):
        return torch.get_device_module(self.device).get_rng_state(self.device)


class StandIn(Gpu):
    name, is_real = "stand-in", False

    def __init__(self):
        from tests.standin import backend  # It needs torch 2.10.

        backend.install()
        self.device = torch.device(NAME, 0)

    def trainer_options(self):
        return standin_trainer.trainer_options()

    def reset(self):
        card.reset()

    def require_ampere(self):
        """Have TF32 and flash attention until the test ends."""
        card.ampere = True

    def limit(self, free):
        """Leave only so many bytes free until the test ends. None lifts the limit."""
        gc.collect()
        card.capacity = torch.inf if free is None else card.memory.live + free

    def memory_needed(self, run):
        gc.collect()
        with self.measure() as usage:
            run()
        return usage.peak_bytes

    def allocated(self):
        return card.memory.live

    def take_peak(self):
        """The most bytes that were allocated since the last call."""
        peak, card.memory.peak = card.memory.peak, card.memory.live
        return peak

    def synchronize(self):
        card.check()

    @contextlib.contextmanager
    def measure(self):
        """Yields a `Usage`, which is filled in when the block ends. Measurements do not nest."""
        usage, counters = Usage(), ("launches", "waits", "bytes_to_host", "bytes_to_device", "failed_allocations")
        before = {name: getattr(card, name) for name in counters}
        card.memory.peak, card.host_memory.peak = live, on_host = card.memory.live, card.host_memory.live
        yield usage
        vars(usage).update({name: getattr(card, name) - count for name, count in before.items()})
        usage.peak_bytes, usage.peak_host_bytes = card.memory.peak - live, card.host_memory.peak - on_host


class Cuda(Gpu):
    is_real = True

    def __init__(self):
        self.device = torch.device("cuda", 0)
        self.name = torch.cuda.get_device_name(0)

    def trainer_options(self):
        return {"accelerator": "cuda", "devices": 1}

    def reset(self):
        torch.cuda.set_per_process_memory_fraction(1.0)

    def require_ampere(self):
        if torch.cuda.get_device_capability() < (8, 0):
            pytest.skip("needs TF32 and flash attention")

    def limit(self, free):
        """The allocator reserves 2 or 20 MB at a time, so a limit bites only on models far larger than that."""
        self._release()
        total = torch.cuda.get_device_properties(0).total_memory
        allowed = total if free is None else min(total, torch.cuda.memory_reserved() + free)
        torch.cuda.set_per_process_memory_fraction(allowed / total)

    def memory_needed(self, run):
        run()  # The first run also allocates workspaces that stay.
        self._release()
        torch.cuda.reset_peak_memory_stats()
        before = torch.cuda.memory_reserved()
        run()
        return torch.cuda.max_memory_reserved() - before

    def allocated(self):
        return torch.cuda.memory_allocated()

    def take_peak(self):
        peak = torch.cuda.max_memory_allocated()
        torch.cuda.reset_peak_memory_stats()
        return peak

    def synchronize(self):
        torch.cuda.synchronize()

    @contextlib.contextmanager
    def measure(self):
        usage, live, failed = Usage(), self.allocated(), torch.cuda.memory_stats().get("num_ooms", 0)
        torch.cuda.reset_peak_memory_stats()
        with torch.autograd.profiler.profile(use_device="cuda", use_cpu=False, use_kineto=True) as profile:
            yield usage
        with tempfile.TemporaryDirectory() as folder:
            profile.export_chrome_trace(f"{folder}/trace.json")
            count_events(json.loads(Path(folder, "trace.json").read_text())["traceEvents"], usage)
        usage.peak_bytes = torch.cuda.max_memory_allocated() - live
        usage.failed_allocations = torch.cuda.memory_stats().get("num_ooms", 0) - failed

    def _release(self):
        gc.collect()
        torch.cuda.empty_cache()


GPUS = {"standin": StandIn, "cuda": Cuda}


def count_events(events, usage):
    """Add up a trace of torch's profiler. Its own waits, which are for the whole device, are left out."""
    for event in events:
        kind, name = event.get("cat"), event.get("name", "")
        usage.launches += kind == "kernel" or name.startswith("Memcpy DtoD")
        usage.waits += name in ("cudaStreamSynchronize", "cudaEventSynchronize")
        usage.bytes_to_host += event["args"]["bytes"] if name.startswith("Memcpy DtoH") else 0
        usage.bytes_to_device += event["args"]["bytes"] if name.startswith("Memcpy HtoD") else 0
