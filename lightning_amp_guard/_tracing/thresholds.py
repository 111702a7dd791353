"""The numbers in the rules for suspects. `tests/suspects/test_rules.py` holds how far each can move.

An error is the norm of a tensor's difference from its shadow, over the larger of their norms.
"""

from lightning_amp_guard._utils.formats import FP16

# How large an error is
TAINTED = 0.05
"""The error from which a value is followed. Healthy ResNets and transformers stay below 0.01."""
NEARLY_TAINTED = 0.025
"""An input with this error can explain a tainted output, which is then no accident of one op."""
WRONG = 0.2
"""The error from which a value can do harm."""
GRADIENT_SHARE = 0.1
"""A gradient counts if it is off by this share of the step's largest gradient."""
HANDED_ON = 0.5
"""An op only hands an error on if one of its inputs was off by this share as much."""
GROWTH = 3
"""A dismissed suspect counts again once it is this many times as bad."""

# Zeros and small values
ZERO = 0.02
"""A value is zero by construction if its shadow is this share of it, or less."""
BLOWN_UP = 10
"""An op that makes noise this many times larger, as a division by the noise's own spread does, still gives noise."""
SUBNORMAL = 1e-6
"""The size below which fp16 has four bits or fewer left."""
FLUSHED = 2
"""Rounding to fp16's least value can at most double a number. What has grown more than that did not underflow."""
NORMAL = 1e-4
"""The size from which fp16 has all its bits, so that a wrong value is more than a tiny term that was flushed."""
SIZEABLE = 0.1
"""A difference from a constant that is this large is a signal, and not the noise between two equal computations."""
HIGHEST_PEAK = FP16.largest / 2
"""Peaks are compared only below this. Above it they may be masks, or overflow, which has rules of its own."""

# Indices, integers and comparisons
CHOICE_REGRET = 0.02
"""How much worse the picks of an `argmax` or a `topk` may score than the shadow's, in spreads of the scores."""
ORDER_REGRET = 0.1
"""The same for a sort, where near-ties are many and each swap counts."""
WRONG_TESTS = 0.3
"""How many answers of a comparison such as `x > t` may be wrong, as a share of the rarer answer."""
TIED = 0.1
"""The share of pairs of scores that rounding may make equal. A metric that ranks them can be off by as much."""
WRONG_INTEGERS = 0.3
"""The share of integers that may differ from the shadow's."""
COLLIDING_INTEGERS = 0.05
"""The same, where they are made from values whose dtype cannot hold every integer."""
FEW_INTEGERS = 8
"""Among fewer integers than this, a large share may fall on the other side of a whole number by chance."""
LARGEST_COUNT = 2**14
"""A Python number whose shadow is whole is taken for a count below this. Above it, fp32 values are whole by chance."""
OFF_BY_ONE = 2
"""The mean squared difference of the unequal integers, up to which they are off by about one."""
WRONG_LEVELS = 0.2
"""The error that 8-bit integers may have. Pixels and quantized values bear being off by a level or two."""
