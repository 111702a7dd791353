"""Strategies that own their precision."""

import lightning as L
import pytest
from lightning.pytorch import strategies

from lightning_amp_guard import GuardedPrecision

NAMES = ("FSDPStrategy", "DeepSpeedStrategy", "XLAStrategy", "SingleDeviceXLAStrategy")


def _strategy(name):
    """Lightning's class, past its checks for a GPU and for a library that is not installed."""
    cls = type(name, (getattr(strategies, name),), {})
    if name == "FSDPStrategy":
        return cls()
    strategy = cls.__new__(cls)
    strategies.Strategy.__init__(strategy)
    return strategy


@pytest.mark.parametrize("name", NAMES)
@pytest.mark.parametrize("as_plugin", [False, True])
def test_they_are_refused_with_the_way_to_use_the_callbacks(name, as_plugin):
    precision = {"plugins": [GuardedPrecision()]} if as_plugin else {"precision": "guarded16"}
    with pytest.raises(ValueError, match=f"cannot be used with {name}.*callbacks=.LossScaleMonitor"):
        L.Trainer(accelerator="cpu", strategy=_strategy(name), **precision)
