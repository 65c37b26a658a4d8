"""SASRec (Kang and McAuley 2018): a causal transformer over a user's events."""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from serrate.embedding import EmbeddingBagCollection
from serrate.models.retrieval.retriever import Encoder, Positions, Retriever, Tower, check_blocks
from serrate.ops import softmax_attention
from serrate.ops.pointwise import drop
from serrate.sparse import JaggedTensor


class Block(nn.Module):
    def __init__(self, width: int, heads: int, max_length: int, hidden: int, dropout: float):
        super().__init__()
        self.heads, self.dropout = heads, dropout
        self.attention_norm, self.feed_norm = nn.LayerNorm(width), nn.LayerNorm(width)
        self.project, self.out = nn.Linear(width, 3 * width), nn.Linear(width, width)
        self.up, self.down = nn.Linear(width, hidden), nn.Linear(hidden, width)
        self.position_bias = nn.Parameter(torch.zeros(max_length))

    def forward(self, x_TD: Tensor, offsets: Tensor) -> Tensor:
        parts = self.project(self.attention_norm(x_TD)).unflatten(1, (3, self.heads, -1))
        q, k, v = (JaggedTensor(part, offsets=offsets) for part in parts.unbind(1))
        read_TD = softmax_attention(q, k, v, position_bias=self.position_bias).values().flatten(1)
        x_TD = x_TD + drop(self.out(read_TD), self.dropout * self.training)
        fed_TD = self.down(F.gelu(self.up(self.feed_norm(x_TD))))
        return x_TD + drop(fed_TD, self.dropout * self.training)


class SASRecEncoder(Encoder):
    """It reads the events' order, and not their times. Each block learns a bias by distance."""

    def __init__(
        self,
        width: int,
        *,
        blocks: int = 2,
        heads: int = 1,
        max_length: int = 200,
        hidden_size: int | None = None,
        dropout: float = 0.2,
    ) -> None:
        super().__init__()
        check_blocks(width, blocks, heads, dropout)
        self.positions, self.dropout = Positions(width, max_length), dropout
        sizes = width, heads, max_length, hidden_size or width
        self.blocks = nn.ModuleList(Block(*sizes, dropout) for _ in range(blocks))
        self.norm = nn.LayerNorm(width)

    def states(
        self, events: JaggedTensor, times: Tensor | None, next_times: Tensor | None
    ) -> Tensor:
        x_TD = drop(self.positions(events), self.dropout * self.training)
        for block in self.blocks:
            x_TD = block(x_TD, events.offsets())
        normed: Tensor = self.norm(x_TD)
        return normed


class SASRec(Retriever):
    """`tables` and the dense features describe an item. `options` are `SASRecEncoder`'s."""

    def __init__(
        self,
        tables: EmbeddingBagCollection,
        dense_in_features: int = 0,
        *,
        temperature: float | None = None,
        users: Tower | None = None,
        **options: Any,
    ) -> None:
        items = Tower(tables, dense_in_features)
        super().__init__(items, SASRecEncoder(items.width, **options), temperature, users)
