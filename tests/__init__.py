from tests.startup import sitecustomize  # noqa: F401  Before anything imports torch.
