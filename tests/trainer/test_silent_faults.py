from tests.repair.test_silent_faults import CHOICES, Lookup  # noqa: F401
