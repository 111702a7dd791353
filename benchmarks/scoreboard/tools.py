"""The rows of the scoreboard, each with its default options. To add one, derive from `Tool` and list it in `TOOLS`."""

import re

import torch
from lightning.pytorch.plugins import MixedPrecision

from lightning_amp_guard import GuardedPrecision


class Tool:
    """Stock mixed precision, and the base of the tools that add to it."""

    name: str
    dtype: torch.dtype | None = None
    """By default, the one that the program starts in."""

    def set_up(self, model, dtype, device):
        """Attach the tool to the model, and return its arguments for the Trainer."""
        return {"plugins": [MixedPrecision("16-mixed" if dtype == torch.float16 else "bf16-mixed", device)]}

    def reports(self, trainer, output):
        """Return, for each report of the tool's own, the path of the module that it names, or None.

        `output` is what the run printed and warned. Exceptions and tracebacks are read for all tools alike.
        """
        return []


class Fp32(Tool):
    """The reference, which has no row."""

    name, dtype = "fp32", torch.float32

    def set_up(self, model, dtype, device):
        return {}


class StockFp16(Tool):
    name, dtype = "stock fp16", torch.float16


class StockBf16(Tool):
    name, dtype = "stock bf16", torch.bfloat16


class DetectAnomaly(Tool):
    name = "`detect_anomaly`"

    def set_up(self, model, dtype, device):
        return super().set_up(model, dtype, device) | {"detect_anomaly": True}


class DebugUnderflowOverflow(Tool):
    name = "`DebugUnderflowOverflow`"

    def set_up(self, model, dtype, device):
        from transformers import debug_utils  # It takes seconds.

        class Debugger(debug_utils.DebugUnderflowOverflow):
            def analyse_variable(self, var, ctx):
                """It would crash on a mask, for want of a CPU kernel for `abs`, and so lose its chance."""
                super().analyse_variable(var.byte() if getattr(var, "dtype", None) == torch.bool else var, ctx)

        Debugger(model)
        return super().set_up(model, dtype, device)

    def reports(self, trainer, output):
        """Its dump lists the latest module calls, sound or not, and ends with the first that held an inf or a NaN."""
        return re.findall(r"^ {18}(\S*) \w+$", output, re.MULTILINE)[-1:]


class Guard(Tool):
    name = "the guard"

    def set_up(self, model, dtype, device):
        return {"plugins": [GuardedPrecision(dtype=dtype)]}

    def reports(self, trainer, output):
        warnings = re.findall(r"^amp-guard", output, re.MULTILINE)  # Such as that of a collapsing loss scale.
        return [incident.module for incident in trainer.precision_plugin.incidents] + [None] * len(warnings)


TOOLS = [StockFp16(), StockBf16(), DetectAnomaly(), DebugUnderflowOverflow(), Guard()]
