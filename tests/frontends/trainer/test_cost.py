"""What a Trainer's monitors cost."""

import lightning as L
import torch

from lightning_amp_guard import ActivationRangeMonitor
from tests.harm.test_cost import Ops, deep
from tests.models import batches, fit_plain


def test_later_samples_of_a_large_model_give_every_peak_for_a_third_of_the_kernels():
    class CountSample(L.Callback):
        def on_train_batch_start(self, trainer, *_):
            self.ops = Kernels().__enter__()

        def on_train_batch_end(self, trainer, *_):
            self.ops.__exit__(None, None, None)
            counts.append(self.ops.count)
            samples.append(monitor.ranges)

    class Kernels(Ops):
        def __torch_dispatch__(self, op, types, args=(), kwargs=None):
            self.count += op.overloadpacket.__name__ in ("aminmax", "copy_")
            return op(*args, **kwargs or {})

    counts, samples, monitor = [], [], ActivationRangeMonitor(every_n_steps=1)
    fit_plain(deep(100), batches(13), callbacks=[monitor, CountSample()], scaler=torch.amp.GradScaler("cpu", 64))
    assert max(counts[1:]) < counts[0] / 3 + 10
    for path, entry in samples[1].items():
        assert entry.activation.peak != samples[0][path].activation.peak
        assert len({sample[path].gradient.peak for sample in samples}) > 1
