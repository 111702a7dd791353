"""Made-up steps of a few ops, for the rules that no stored reading needs. Each comes with a near miss."""

import math

import torch

from lightning_amp_guard._ops.sites import Site
from lightning_amp_guard._tracing.samples import SAMPLE, Comparison
from tests.suspects.stored import HELPS, NO_HELP, Step, add_result


def op(name, flags="", *, error=0.0, typical=1.0, got=None, size=1024, kind="values", dtype=torch.float16, **measured):
    """One result. `typical` and `got` are the root mean squares of the shadow and of the real value."""
    root = math.sqrt(min(size, SAMPLE))
    wanted, got = typical * root, (typical if got is None else got) * root
    difference, high = error * max(wanted, got), 3 * typical
    comparison = Comparison(difference, difference, wanted, got, 0, 0, 0, high, -high, high)._replace(**measured)
    scaled = "scaled" in flags
    return Site("", None, name, "backward" if scaled else "forward", scaled), kind, dtype, size, flags, comparison


def chain(*ops, negligible=math.inf):
    """A step in which each op reads the one before it."""
    step = Step([], [], [], negligible)
    for order, (site, kind, dtype, size, flags, comparison) in enumerate(ops):
        add_result(step, site, kind, dtype, size, [order - 1] if order else [], flags, comparison)
    return step


def integers(size, unequal, off_by):
    difference = off_by * math.sqrt(unequal)
    return op("long", kind="integer", dtype=torch.int64, size=size, unequal=unequal, difference=difference)


def number(value, off_by, flags=""):
    return op("item", flags, kind="number", dtype=torch.int64, size=1, unequal=1, difference=off_by, high=value)


NOISE = op("sub", error=1, typical=1e-7, got=1e-3)
OVERFLOW = op("exp", typical=1e5, broken=3)
FLUSHED = op("square", error=1, typical=1e-8, got=0)
ROUNDED = op("sub", error=0.5)
SOUND_GRADIENT = op("mm", "scaled matmul")


def matmul_gradient(**facts):
    return op("bmm", "scaled matmul", **facts)


STEPS = {
    "two of four integers are off by one": (chain(integers(4, 2, off_by=1)), []),
    "two of four integers are off by five": (chain(integers(4, 2, off_by=5)), ["tie at :long"]),
    "half of many integers are off by one": (chain(integers(64, 32, off_by=1)), ["tie at :long"]),
    "a tenth of many integers are off by one": (chain(integers(64, 6, off_by=1)), []),
    "a count leaves as a number": (chain(number(1403.0, off_by=3)), ["tie at :item"]),
    "a loss leaves as a number": (chain(number(1403.2, off_by=3)), []),
    "a huge loss leaves as a number": (chain(number(3e7, off_by=1e4)), []),
    "a number comes back as an integer": (chain(number(1403.2, 3, "comes_back")), ["tie at :item"]),
    "a number comes back off by one": (chain(number(1403.2, 1, "comes_back")), []),
    "a metric collects scores that tie": (chain(op("sigmoid", "pointwise ranked kept", tied=99)), ["tie at :sigmoid"]),
    "a metric collects scores with few ties": (chain(op("sigmoid", "pointwise ranked kept", tied=9)), []),
    "scores that tie are only returned": (chain(op("sigmoid", "pointwise kept", tied=99)), []),
    # Where an error begins
    "an overflow after rounding": (chain(ROUNDED, op("exp", "escapes", typical=1e5, broken=3)), ["overflow at :exp"]),
    "more rounding after rounding": (chain(ROUNDED, op("exp", "kept", error=0.5)), ["drift at :sub"]),
    "noise is divided by its own spread": (chain(NOISE, op("div", "pointwise kept", error=1)), []),
    "noise goes into a value of its own size": (
        chain(NOISE, op("add", "pointwise kept", error=0.5, typical=2e-3)),
        ["drift at :add, lost at sub"],
    ),
    "a sum whose terms cancel": (chain(op("mul", error=0.001), op("sum", "reduces kept", error=0.5)), []),
    "a sum of terms that are nearly tainted": (
        chain(op("mul", error=0.04), op("sum", "reduces kept", error=0.5)),
        ["drift at :sum"],
    ),
    "a matmul whose terms cancel": (chain(op("mm", "reduces matmul kept", error=0.5)), ["drift at :mm"]),
    "a single number is off": (chain(op("sub", "kept", error=0.5, size=1)), []),
    "two numbers are off": (chain(op("sub", "kept", error=0.5, size=2)), ["drift at :sub"]),
    "a few elements cross a kink": (chain(op("sign", "pointwise kept", error=0.3, common_difference=0)), []),
    "all elements are off": (chain(op("sign", "pointwise kept", error=0.3)), ["drift at :sign"]),
    "a tiny value that rounding has made large": (chain(op("sub", "kept", error=1, typical=1e-8, got=1e-3)), []),
    "a count saturates in a place that is not sampled": (
        chain(op("index_add", "indexed kept", high=8000, peak=2048)),
        ["drift at :index_add"],
    ),
    "a mask is indexed": (chain(op("index", "indexed kept", low=-1e9, peak=math.inf)), []),
    # What it reaches
    "a sigmoid makes the right thing of inf": (chain(OVERFLOW, op("sigmoid")), []),
    "inf goes into an op that is sampled elsewhere": (chain(OVERFLOW, op("cat", size=4096)), ["overflow at :exp"]),
    "a flushed term stays tiny": (chain(FLUSHED, op("mul", "feeds_matmul", error=1, typical=1e-7, got=0)), []),
    "a flushed term is scaled up": (chain(FLUSHED, op("mul", error=1, got=0)), ["underflow at :square"]),
    "flushed values are kept": (chain(op("square", "kept", error=1, typical=1e-8, got=0)), ["underflow at :square"]),
    "one flushed number is kept": (chain(op("square", "kept", error=1, typical=1e-8, got=0, size=1)), []),
    "rounding feeds a matmul": (chain(op("sub", "feeds_matmul", error=0.5)), ["drift at :sub"]),
    "less rounding feeds a matmul": (chain(op("sub", "feeds_matmul", error=0.1)), []),
    "rounding reaches nothing": (chain(ROUNDED, op("add")), []),
    "rounding is added to a buffer": (chain(ROUNDED, op("add", "kept")), ["drift at :sub"]),
    "two equal runs are subtracted": (chain(op("sub", "kept", error=1, typical=1e-3, got=0)), []),
    "a constant is subtracted": (chain(op("sub", "unary kept", error=1, got=0)), ["drift at :sub"]),
    "small values of one sign are lost beside a constant": (
        chain(op("rsub", "unary kept", error=1, typical=1e-3, got=0, low=1e-4)),
        ["drift at :rsub"],
    ),
    "the ratio of two equal runs, less 1": (chain(op("sub", "unary kept", error=1, typical=1e-3, got=0)), []),
    "1 less their cosine": (chain(op("rsub", "unary kept", error=1, typical=1e-5, got=0, low=1e-6)), []),
    # Gradients
    "a gradient is off": (chain(matmul_gradient(error=0.5)), ["drift at :bmm, only in gradients"]),
    "a gradient is a little off": (chain(matmul_gradient(error=0.12)), []),
    "a gradient is off before any matmul": (chain(SOUND_GRADIENT, op("mul", "scaled", error=0.5)), []),
    "and that matmul starts again from the real values": (
        chain(SOUND_GRADIENT, op("mul", "scaled feeds_matmul escapes", error=0.5), SOUND_GRADIENT),
        ["drift at :mul, only in gradients"],
    ),
    "unless it is all that is left of the loss's gradient": (
        chain(op("mul", "scaled"), op("norm", "scaled feeds_matmul escapes", error=0.9, typical=1e-3)),
        [],
    ),
    "a small gradient is off": (chain(SOUND_GRADIENT, matmul_gradient(error=0.5, typical=0.02)), []),
    "a gradient overflows": (chain(matmul_gradient(error=0.5, typical=1e5, broken=3)), [HELPS]),
    "the gradient of two equal runs": (chain(matmul_gradient(error=1, got=0)), []),
    "a small gradient that Adam follows is flushed": (
        chain(SOUND_GRADIENT, matmul_gradient(error=1, typical=1e-7, got=0), negligible=1e-8),
        ["underflow at :bmm"],
    ),
    "a small gradient that SGD ignores is flushed": (
        chain(SOUND_GRADIENT, matmul_gradient(error=1, typical=1e-7, got=0)),
        [],
    ),
    "a gradient is inf after an op with no shadow": (
        chain(op("mul", "scaled after_unchecked", high=math.inf)),
        [HELPS],
    ),
    "a gradient is inf in fp32 too": (chain(op("mul", "scaled", high=math.inf)), [NO_HELP]),
}
