"""HSTU (Zhai et al. 2024): gated pointwise attention, by distance and by time."""

from typing import Any

import torch
from torch import Tensor, nn

from serrate.embedding import EmbeddingBagCollection
from serrate.models.retrieval.retriever import Encoder, Positions, Retriever, Tower, check_blocks
from serrate.ops import hstu_attention
from serrate.ops.pointwise import drop, gated_norm_linear, norm_linear_silu
from serrate.sparse import JaggedTensor
from serrate.sparse.bags import row_of_each

TIME_BUCKETS = 129


class Block(nn.Module):
    def __init__(self, width: int, heads: int, max_length: int, dropout: float, timed: bool):
        super().__init__()
        self.heads, self.max_length, self.dropout = heads, max_length, dropout
        self.project = nn.Parameter(torch.randn(4 * width, width) * 0.02)
        out = nn.Linear(width, width)
        self.out_weight, self.out_bias = out.weight, out.bias
        self.position_bias = nn.Parameter(torch.randn(max_length) * 0.02)
        # The second row serves requests whose time is unknown.
        self.time_bias = nn.Parameter(torch.randn(2, TIME_BUCKETS) * 0.02) if timed else None

    def forward(self, x_TD: Tensor, offsets: Tensor, **times: Any) -> Tensor:
        u_TD, *rest = norm_linear_silu(x_TD, self.project, 4)
        v, q, k = (JaggedTensor(x.unflatten(1, (self.heads, -1)), offsets=offsets) for x in rest)
        biases: Any = {"position_bias": self.position_bias, "time_bias": self.time_bias}
        read_TD = hstu_attention(q, k, v, self.max_length, **biases, **times).values().flatten(1)
        dropout = self.dropout * self.training
        return gated_norm_linear(read_TD, u_TD, dropout, self.out_weight, self.out_bias, x_TD)


class HSTUEncoder(Encoder):
    """With `timed`, attention depends on the time from each event to the one being predicted.

    Requests may have no time, and histories none either. So training hides the former from the
    share `unknown_time` of the events, and all times from a quarter of that share of the rows.
    """

    def __init__(
        self,
        width: int,
        *,
        blocks: int = 2,
        heads: int = 1,
        max_length: int = 200,
        dropout: float = 0.2,
        timed: bool = True,
        unknown_time: float = 0.1,
    ) -> None:
        super().__init__()
        check_blocks(width, blocks, heads, dropout, unknown_time)
        self.positions, self.dropout = Positions(width, max_length), dropout
        self.timed, self.unknown_time = timed, unknown_time
        sizes = width, heads, max_length
        self.blocks = nn.ModuleList(Block(*sizes, dropout, timed) for _ in range(blocks))

    def states(
        self, events: JaggedTensor, times: Tensor | None, next_times: Tensor | None
    ) -> Tensor:
        x_TD = drop(self.positions(events), self.dropout * self.training)
        offsets = events.offsets()
        if self.timed:
            unknown = x_TD.new_full(x_TD.shape[:1], torch.nan, dtype=torch.float64)
            times, next_times = (unknown if each is None else each for each in (times, next_times))
            if self.training and self.unknown_time:
                rows = torch.rand(offsets.shape[0], device=x_TD.device) < self.unknown_time / 4
                timeless = rows[row_of_each(offsets, x_TD.shape[0])]
                hidden = timeless | (torch.rand_like(unknown) < self.unknown_time)
                times, next_times = (
                    unknown.where(timeless, times),
                    unknown.where(hidden, next_times),
                )
        for block in self.blocks:
            x_TD = block(x_TD, offsets, times=times, query_times=next_times)
        return x_TD


class HSTU(Retriever):
    """`tables` and the dense features describe an item. `options` are `HSTUEncoder`'s."""

    def __init__(
        self,
        tables: EmbeddingBagCollection,
        dense_in_features: int = 0,
        *,
        temperature: float | None = 0.05,
        users: Tower | None = None,
        **options: Any,
    ) -> None:
        items = Tower(tables, dense_in_features)
        super().__init__(items, HSTUEncoder(items.width, **options), temperature, users)
