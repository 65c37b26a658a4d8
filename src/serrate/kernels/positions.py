"""Where the values of jagged rows lie, in plain torch."""

import torch
from torch import Tensor


def row_of_each(offsets: Tensor, count: int) -> Tensor:
    """Offsets `[0, 2, 2, 3]` give `[0, 0, 2]`. Unlike `repeat_interleave`, it exports."""
    ends = offsets[1:].long()
    return ends.new_zeros(count + 1).scatter_add(0, ends, torch.ones_like(ends)).cumsum(0)[:count]


def positions_of(starts: Tensor, lengths: Tensor) -> Tensor:
    """Every position in some runs: starts `[7, 2]` and lengths `[2, 1]` give `[7, 8, 2]`."""
    shifts = torch.repeat_interleave(starts - (lengths.cumsum(0) - lengths), lengths)
    return shifts + torch.arange(shifts.shape[0], device=shifts.device)
