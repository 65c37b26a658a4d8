"""Work on bags as whole-tensor operators, where torch's ONNX exporter would loop or race."""

from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor

from serrate.shapes import check_sizes
from serrate.sparse.bags import offsets_of, row_of_each

if TYPE_CHECKING:
    from torch.export import ExportedProgram


def bag_of_each_value(lengths: Tensor, count: int) -> Tensor:
    """Lengths `[2, 0, 1]`, which add up to `count`, give `[0, 0, 2]`."""
    return row_of_each(offsets_of(lengths.long()), count)


def sum_bags(rows: Tensor, lengths: Tensor) -> Tensor:
    """Add up `[N, D]` rows in runs of `lengths`, giving `[len(lengths), D]`."""
    zeros = rows.new_zeros(lengths.shape[0], rows.shape[1])
    return _index_add(zeros, 0, bag_of_each_value(lengths, rows.shape[0]), rows)


def without_loops(program: "ExportedProgram") -> "ExportedProgram":
    aten = torch.ops.aten
    rewrites: dict[Any, Any] = {
        aten.embedding_bag.default: _embedding_bag,
        aten.embedding_bag.padding_idx: _embedding_bag,
        aten.index_add.default: _index_add,
        aten.repeat_interleave.Tensor: _repeat_indices,
        aten.repeat_interleave.self_Tensor: _repeat_interleave,
    }
    used = {node.target for node in program.graph.nodes}
    if used.isdisjoint([*rewrites, aten.index_add_.default]):
        return program
    rewritten: ExportedProgram = program.run_decompositions(rewrites)
    return rewritten


def _index_add(base: Tensor, dim: int, index: Tensor, source: Tensor, alpha: float = 1) -> Tensor:
    # As ScatterElements. The exporter's choice, ScatterND, loses repeated indices to a data race.
    shape = [-1 if axis == dim % source.dim() else 1 for axis in range(source.dim())]
    spread = index.long().view(shape).expand_as(source)
    return base.scatter_add(dim, spread, source if alpha == 1 else source * alpha)


def _repeat_indices(repeats: Tensor, output_size: int | None = None) -> Tensor:
    count: Any = repeats.sum().item() if output_size is None else output_size
    check_sizes(count >= 0)
    return bag_of_each_value(repeats, count).to(repeats.dtype)


def _repeat_interleave(
    values: Tensor, repeats: Tensor, dim: int | None = None, output_size: int | None = None
) -> Tensor:
    values, dim = (values.flatten(), 0) if dim is None else (values, dim)
    return values.index_select(dim, _repeat_indices(repeats.expand(values.shape[dim]), output_size))


def _embedding_bag(
    weight: Tensor,
    ids: Tensor,
    offsets: Tensor,
    scale_grad_by_freq: bool = False,
    mode: int = 0,  # sum, mean or max
    sparse: bool = False,
    per_sample_weights: Tensor | None = None,
    include_last_offset: bool = False,
    padding_idx: int | None = None,
) -> tuple[Tensor, ...]:
    starts = offsets[:-1] if include_last_offset else offsets
    lengths = torch.cat([starts, starts.new_full((1,), ids.shape[0])])[1:] - starts
    rows = weight.index_select(0, ids)
    if per_sample_weights is not None:
        rows = rows * per_sample_weights[:, None]
    counted = torch.ones_like(ids, dtype=torch.bool) if padding_idx is None else ids != padding_idx
    counts = sum_bags(counted[:, None].to(rows.dtype), lengths)
    if mode == 2:
        bags = bag_of_each_value(lengths, ids.shape[0])[:, None].expand_as(rows)
        lowest = rows.new_full((starts.shape[0], rows.shape[1]), -torch.inf)
        highest = lowest.scatter_reduce(0, bags, rows.where(counted[:, None], -torch.inf), "amax")
        pooled = highest.where(counts > 0, 0)
    else:
        pooled = sum_bags(rows if padding_idx is None else rows.where(counted[:, None], 0), lengths)
        pooled = pooled / counts.clamp(min=1) if mode == 1 else pooled
    return pooled, *(ids.new_zeros(0) for _ in range(3))  # The rest serve only backward.
