"""One verdict from many ranks, and the state of DDP and FSDP2."""
