"""Putting a Trainer on the stand-in."""

import torch
from lightning.pytorch.accelerators import CUDAAccelerator
from lightning.pytorch.strategies import SingleDeviceStrategy

from tests.standin.card import NAME


class StandInAccelerator(CUDAAccelerator):
    """Passes for CUDA's, without its calls to the driver."""

    def setup_device(self, device):
        pass

    def setup(self, trainer):
        pass

    def teardown(self):
        pass

    @staticmethod
    def is_available():
        return True

    @staticmethod
    def parse_devices(devices):
        return [0]

    @staticmethod
    def get_parallel_devices(devices):
        return [torch.device(NAME, 0)]


def trainer_options():
    return {"accelerator": StandInAccelerator(), "devices": 1, "strategy": SingleDeviceStrategy(torch.device(NAME, 0))}
