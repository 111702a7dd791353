"""The front ends, which turn what a Trainer, a hand-written loop or `diagnose` does into events for the guard.

This is the top layer, so it may import any other. It alone knows Lightning, and imports its two namespaces here.
Lightning's private names are used only in `private.py`.
"""

import contextlib
import importlib
import sys

from lightning_utilities.core import rank_zero

# Whichever namespace is imported last takes over Lightning's info messages, which would undo the user's settings for
# the logger of the one that they use.
if "pytorch_lightning" not in sys.modules:
    importlib.import_module("lightning.pytorch")
_users_logger = rank_zero.log
importlib.import_module("lightning.pytorch")
with contextlib.suppress(ImportError):
    importlib.import_module("pytorch_lightning")
rank_zero.log = _users_logger
