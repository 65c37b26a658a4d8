"""The device that these tests run on: `SERRATE_DEVICE` is cuda (the default), cpu or fake."""

import os
from contextlib import contextmanager

import torch

KIND = os.environ.get("SERRATE_DEVICE", "cuda")
if KIND == "fake":
    from tests.gpu import fake_card

    fake_card.install()
NAME = "cpu" if KIND == "cpu" else "cuda"
PRESENT = KIND == "cpu" or torch.cuda.is_available()


@contextmanager
def waiting_is(mode):
    """What happens when the host waits for the card: an "error", or with "warn" a warning."""
    if NAME == "cpu":
        yield
        return
    torch.cuda.set_sync_debug_mode(mode)
    try:
        yield
    finally:
        torch.cuda.set_sync_debug_mode("default")


def waits_among(caught):
    """Where the host waited, from the warnings that were recorded meanwhile."""
    waits = [each for each in caught if "called a synchronizing" in str(each.message)]
    return [f"{each.filename}:{each.lineno}: {each.message}" for each in waits]
