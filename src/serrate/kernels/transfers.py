"""Small transfers between the host and a card that keep the card from standing idle."""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor


def upload(numbers: Any, device: torch.device) -> Tensor:
    """Integers, or lists of them. `torch.tensor` would wait for all the work queued on a card."""
    staged = torch.tensor(numbers, dtype=torch.int64, device="cpu")
    if device.type != "cuda":
        return staged.to(device)
    return staged.pin_memory().to(device, non_blocking=True)


def download(number: Tensor) -> Callable[[], float]:
    """Start a copy. Calling the result waits for the work queued so far, and for none since."""
    if not number.is_cuda:
        return number.item
    copy = torch.empty(number.shape, dtype=number.dtype, device="cpu").pin_memory()
    copy.copy_(number, non_blocking=True)
    arrived = torch.cuda.current_stream(number.device).record_event()

    def wait() -> float:
        arrived.synchronize()
        return copy.item()

    return wait


class HostReads:
    """Flat int64 tensors that the host must know. Those asked for so far come in one read."""

    def __init__(self) -> None:
        self._asked: list[Tensor] = []
        self._known: list[list[int]] = []

    def ask(self, numbers: Tensor) -> Callable[[], list[int]]:
        if numbers.is_cpu:
            return numbers.tolist
        self._asked.append(numbers)
        return partial(self._answer, len(self._asked) - 1)

    def _answer(self, index: int) -> list[int]:
        if index >= len(self._known):
            unread = self._asked[len(self._known) :]
            parts = torch.cat(unread).cpu().split_with_sizes(list(map(len, unread)))
            self._known += map(Tensor.tolist, parts)
        return self._known[index]
