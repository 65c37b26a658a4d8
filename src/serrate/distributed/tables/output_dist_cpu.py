"""On a CPU, answers to bags that were sent as they are go straight into the output's columns.

Copies are what an exchange costs within a host. This way each row is moved once between the
exchange and the output, and so is its gradient.
"""

from collections.abc import Iterator, Sequence
from itertools import accumulate
from typing import Any

import torch
from torch import Tensor
from torch.autograd.function import once_differentiable

from serrate.distributed.comm.collectives import RowTransfer
from serrate.distributed.tables.output_dist import Answers, Block
from serrate.kernels.memory import addressable
from serrate.torch_private import untraced


def join(
    coming: tuple[RowTransfer, Sequence[Block]],
    copied: Sequence[Answers],
    widths: Sequence[int],
    batch: int,
) -> Tensor:
    """`[batch, total width]`, from float32 answers that have `batch` rows each."""
    transfer, travelling = coming
    blocks = [*travelling, *(block for _, blocks in copied for block in blocks)]
    layout = transfer.way_home, blocks, len(travelling), list(accumulate(widths, initial=0)), batch
    flats = [flat for flat, _ in copied]
    joined: Tensor = _Joined.apply(layout, transfer.parts(), transfer.sent, *flats)
    return joined


class _Joined(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, layout: Any, parts: list[Tensor], sent: Tensor, *copied: Tensor
    ) -> Tensor:
        from serrate.kernels.cpu.blocks import copy_blocks

        ctx.layout, ctx.sizes = layout, [len(flat) for flat in copied]
        _, blocks, _, columns, batch = layout
        joined = sent.new_empty(batch, columns[-1])
        places = _places([*parts, *copied], joined, blocks, columns)
        copy_blocks([(*narrow, *wide, narrow[1]) for narrow, wide in places], batch)
        return joined

    @staticmethod
    @untraced
    @once_differentiable
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
        from serrate.kernels.cpu.blocks import copy_blocks

        way_home, blocks, travelling, columns, batch = ctx.layout
        joined = addressable(gradient)
        copied = list(map(joined.new_empty, ctx.sizes))

        def write(parts: Sequence[Tensor]) -> None:
            places = _places([*parts, *copied], joined, blocks, columns)
            copies = [(*wide, *narrow, narrow[1]) for narrow, wide in places]
            copy_blocks(copies, batch, travelling, way_home.scale)

        if ctx.needs_input_grad[2]:
            return None, None, way_home.send_written(write), *copied
        write(list(map(joined.new_empty, way_home.sending)))
        return None, None, None, *copied


def _places(
    flats: Sequence[Tensor], joined: Tensor, blocks: Sequence[Block], columns: Sequence[int]
) -> Iterator[tuple[tuple[int, int], tuple[int, int]]]:
    """Each block's address and stride in `flats`, where they lie end to end, and in `joined`."""
    runs = ((flat.data_ptr(), flat.data_ptr() + flat.nbytes) for flat in flats if flat.nbytes)
    start = end = 0
    base, stride = joined.data_ptr(), 4 * columns[-1]
    for output, column, rows, width in blocks:
        if rows:
            start, end = next(runs) if start == end else (start, end)
            yield (start, 4 * width), (base + 4 * (columns[output] + column), stride)
            start += 4 * rows * width
