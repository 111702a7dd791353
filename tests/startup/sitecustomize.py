"""Python imports this as it starts, in each process that a test launches. `tests/conftest.py` puts it on the path."""

import gc

# At the default of 700, collections take a quarter of the time that importing torch and Lightning does.
gc.set_threshold(100_000)
