"""The end of output distribution: from the shards' answers to a collection's output.

The answers of each width are taken as a table. One lookup in those undoes the bucketizing, whatever
it was, and its backward pass gives each answer the sum of its gradients.
"""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from itertools import accumulate
from operator import mul
from typing import NamedTuple, cast

import torch
from torch import Tensor

from serrate.distributed.tables.bucketize import Route
from serrate.distributed.tables.lookup import Bags, Read, answer, request_for
from serrate.embedding.configs import EmbeddingConfig
from serrate.embedding.table import Table


class Block(NamedTuple):
    """One shard's answer to one bucket: `rows` vectors, for the output's columns from `column`."""

    output: int
    column: int
    rows: int
    width: int


Answers = tuple[Tensor, Sequence[Block]]  # The blocks lie end to end in the flat tensor.


class _AnswerTable(NamedTuple):
    """What a lookup reads of a Table. A real one's weight is a Parameter, which has no history."""

    config: EmbeddingConfig
    weight: Tensor
    maps: tuple[()] = ()
    owned: bool = False


def side_by_side(
    answers: Sequence[Answers], routes: Sequence[Route], widths: Sequence[int], batch: int
) -> Tensor:
    """`[batch, total width]`, where every feature has `batch` bags."""
    *columns, total = accumulate(widths, initial=0)
    pooled = _gather(answers, routes, [(column, total) for column in columns], (batch, total))
    if all(route.divisor is None for route in routes):
        return pooled
    one = pooled.new_ones(batch, 1)
    divisors = [one if route.divisor is None else route.divisor for route in routes]
    return pooled / torch.cat([d.expand(-1, n) for d, n in zip(divisors, widths, strict=True)], 1)


def one_by_one(
    answers: Sequence[Answers], routes: Sequence[Route], widths: Sequence[int]
) -> list[Tensor]:
    """`[bags, width]` for each output."""
    bags = [(route.gather or route.buckets[0]).num_bags for route in routes]
    sizes = list(map(mul, bags, widths))
    *starts, total = accumulate(sizes, initial=0)
    flat = _gather(answers, routes, list(zip(starts, widths, strict=True)), (total,))
    blocks = map(Tensor.view, flat.split_with_sizes(sizes), zip(bags, widths, strict=True))
    return [
        block if route.divisor is None else block / route.divisor
        for block, route in zip(blocks, routes, strict=True)
    ]


def _gather(
    answers: Sequence[Answers],
    routes: Sequence[Route],
    places: Sequence[tuple[int, int]],
    shape: tuple[int, ...],
) -> Tensor:
    tables, reads, device = list[Table](), [], answers[0][0].device
    for rows, blocks in (group for each in answers for group in _by_width(*each)):
        spans, first = defaultdict(list), 0  # The row shards of one output share its columns.
        for output, column, count, _ in blocks:
            spans[output, column].append((first, first + count))
            first += count
        for (output, column), runs in spans.items():
            route, (start, stride) = routes[output], places[output]
            bucket = _moved(route.gather, runs, device)
            reads.append(Read(len(tables), route.mean, bucket, start + column, stride))
        config = EmbeddingConfig(first, blocks[0].width, "answers")
        tables.append(cast(Table, _AnswerTable(config, rows.view(first, blocks[0].width))))
    return answer(tables, request_for(tables, reads, shape, device))


def _by_width(flat: Tensor, blocks: Sequence[Block]) -> Iterator[Answers]:
    widths = dict.fromkeys(block.width for block in blocks)
    if len(widths) == 1:
        yield flat, blocks
        return
    pieces = flat.split_with_sizes([block.rows * block.width for block in blocks])
    for width in widths:
        alike = [number for number, block in enumerate(blocks) if block.width == width]
        yield torch.cat([pieces[number] for number in alike]), [blocks[number] for number in alike]


def _moved(gather: Bags | None, runs: Sequence[tuple[int, int]], device: torch.device) -> Bags:
    """`gather` numbers its own answers from 0, and they lie in these runs of the table."""
    if gather is None:
        return Bags(torch.arange(*runs[0], device=device))
    if len(runs) == 1:
        return Bags(gather.ids + runs[0][0], *gather[1:])
    rows = torch.cat([torch.arange(*run, device=device) for run in runs])
    return Bags(rows.index_select(0, gather.ids), *gather[1:])
