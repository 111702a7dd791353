from tests.repair.test_repair import FAULTS  # noqa: F401
