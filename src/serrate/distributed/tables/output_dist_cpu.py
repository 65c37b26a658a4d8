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

from serrate.distributed.comm.collectives import RowAllToAll
from serrate.distributed.tables.output_dist import Answers, Block
from serrate.kernels.memory import addressable, addresses
from serrate.kernels.untraced import untraced


def copy_into_columns(
    coming: tuple[RowAllToAll, Sequence[Block]],
    copied: Sequence[Answers],
    widths: Sequence[int],
    batch: int,
) -> Tensor:
    """`[batch, total width]`, from float32 answers that have `batch` rows each."""
    all_to_all, travelling = coming
    blocks = [*travelling, *(block for _, blocks in copied for block in blocks)]
    columns = list(accumulate(widths, initial=0))
    layout = all_to_all.gradients, blocks, len(travelling), columns, batch
    flats = [flat for flat, _ in copied]
    pooled: Tensor = _IntoColumns.apply(layout, all_to_all.parts(), all_to_all.sent, *flats)
    return pooled


class _IntoColumns(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, layout: Any, parts: list[Tensor], sent: Tensor, *copied: Tensor
    ) -> Tensor:
        from serrate.kernels.cpu.blocks import copy_blocks

        ctx.layout, ctx.sizes = layout, [len(flat) for flat in copied]
        _, blocks, _, columns, batch = layout
        pooled = sent.new_empty(batch, columns[-1])
        places = _places([*parts, *copied], pooled, blocks, columns)
        copy_blocks([(*narrow, *wide, narrow[1]) for narrow, wide in places], batch)
        return pooled

    @staticmethod
    @untraced
    @once_differentiable
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
        from serrate.kernels.cpu.blocks import copy_blocks

        gradients, blocks, travelling, columns, batch = ctx.layout
        pooled = addressable(gradient)
        copied = list(map(pooled.new_empty, ctx.sizes))

        def write(parts: Sequence[Tensor]) -> None:
            places = _places([*parts, *copied], pooled, blocks, columns)
            copies = [(*wide, *narrow, narrow[1]) for narrow, wide in places]
            copy_blocks(copies, batch, travelling, gradients.scale)

        if ctx.needs_input_grad[2]:
            return None, None, gradients.send_written(write), *copied
        write(list(map(pooled.new_empty, gradients.sending)))
        return None, None, None, *copied


def _places(
    flats: Sequence[Tensor], pooled: Tensor, blocks: Sequence[Block], columns: Sequence[int]
) -> Iterator[tuple[tuple[int, int], tuple[int, int]]]:
    """Each block's address and stride in `flats`, where they lie end to end, and in `pooled`."""
    base, *starts = addresses(pooled, *flats)
    runs = ((at, at + flat.nbytes) for at, flat in zip(starts, flats, strict=True) if flat.nbytes)
    start = end = 0
    stride = 4 * columns[-1]
    for output, column, rows, width in blocks:
        if rows:
            start, end = next(runs) if start == end else (start, end)
            yield (start, 4 * width), (base + 4 * (columns[output] + column), stride)
            start += 4 * rows * width
