"""Moving runs of rows, which is all that padding, cutting and selecting jagged values take."""

from typing import NamedTuple

from torch import Tensor

from serrate.kernels.positions import positions_of

COPY, ADD, MULTIPLY = range(3)


class Move(NamedTuple):
    """Run n is `lengths[n]` rows from `starts[n]` of `source`, for `targets[n]` of `size` rows.

    Runs are in the order of their targets, and do not overlap there. With `repeats`, a run's
    place may be that of the one before, and they add up. The other rows get the `padding`. Unless
    `how` is COPY, the result is then added to `other` or multiplied by it.
    """

    source: Tensor
    other: Tensor
    starts: Tensor
    targets: Tensor
    lengths: Tensor
    padding: Tensor  # one value, of the source's type
    size: int
    how: int
    repeats: bool


def move(call: Move) -> Tensor:
    out = call.padding.to(call.source.device).expand(call.size, *call.source.shape[1:]).contiguous()
    rows = call.source.index_select(0, positions_of(call.starts, call.lengths))
    places = positions_of(call.targets, call.lengths)
    out = out.index_add(0, places, rows) if call.repeats else out.index_put((places,), rows)
    if call.how == COPY:
        return out
    return out + call.other if call.how == ADD else out * call.other
