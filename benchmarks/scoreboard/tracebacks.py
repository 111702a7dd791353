"""Which modules a traceback points at, going by its text alone, as its reader must."""

import functools
import inspect
import re

from torch import nn


def modules_in(text, model):
    """Return the paths of the modules whose source holds the innermost frame that lies in any module's source.

    A traceback shows a class and no instance, so all instances of that class get the benefit of the doubt.
    """
    for file, line in reversed(re.findall(r'File "(.*)", line (\d+)', text)):
        if paths := {path for path, module in model.named_modules() if (file, int(line)) in source_of(type(module))}:
            return paths
    return set()


@functools.cache
def source_of(cls):
    """Return the (file, line) pairs of a class, and of the helpers in its file that it names."""
    file, words = inspect.getmodule(cls), set(re.findall(r"\w+", inspect.getsource(cls)))
    named = [value for name, value in vars(file).items() if name in words and inspect.getmodule(value) is file]
    helpers = [value for value in named if inspect.isfunction(value) or is_plain_class(value)]
    blocks = map(inspect.getsourcelines, [cls, *helpers])
    return {(file.__file__, first + offset) for lines, first in blocks for offset in range(len(lines))}


def is_plain_class(value):
    return inspect.isclass(value) and not issubclass(value, nn.Module)
