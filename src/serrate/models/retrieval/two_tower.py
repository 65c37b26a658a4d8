"""Two towers (Yi et al. 2019): the user is the mean of their items, in no order."""

from collections.abc import Sequence

import torch
import torch.nn.functional as F
from torch import Tensor

from serrate.embedding import EmbeddingBagCollection
from serrate.models.layers import MLP, Linear, Stack
from serrate.models.retrieval.retriever import Encoder, Retriever, Tower, check_blocks
from serrate.ops.layout import place_in_row, unpack
from serrate.ops.pointwise import drop
from serrate.sparse import JaggedTensor
from serrate.sparse.bags import row_of_each


class MeanEncoder(Encoder):
    """The mean of the events so far, plus an MLP of it if there are `layer_sizes`."""

    def __init__(self, width: int, layer_sizes: Sequence[int] = (), dropout: float = 0.0) -> None:
        super().__init__()
        check_blocks(width, 1, 1, dropout)
        self.dropout, self.deep = dropout, None
        if layer_sizes:
            hidden = MLP(width, layer_sizes, dropout=dropout)
            self.deep = Stack(hidden, Linear(hidden.out_size, width, bias=False))

    def states(
        self, events: JaggedTensor, times: Tensor | None, next_times: Tensor | None
    ) -> Tensor:
        (vectors,), offsets = unpack(events)
        rows = row_of_each(offsets, vectors.shape[0])
        # In float64, as the sum of all earlier rows is taken off again.
        sums = F.pad(vectors, (0, 0, 1, 0)).cumsum(0, dtype=torch.float64)
        sums = (sums[1:] - sums.index_select(0, offsets[rows])).to(vectors.dtype)
        return self._deepen(sums / (place_in_row(offsets, rows) + 1)[:, None])

    def forward(
        self, events: JaggedTensor, times: Tensor | None = None, request_times: Tensor | None = None
    ) -> Tensor:
        (vectors,), offsets = unpack(events)
        lengths, rows = offsets.diff()[:, None], row_of_each(offsets, vectors.shape[0])
        sums = vectors.new_zeros(lengths.shape[0], vectors.shape[1]).index_add(0, rows, vectors)
        return self._deepen(sums / lengths.clamp(min=1)) * (lengths > 0)

    def _deepen(self, means: Tensor) -> Tensor:
        means = drop(means, self.dropout * self.training)
        return means if self.deep is None else means + self.deep(means)


class TwoTower(Retriever):
    """`tables` and the dense features describe an item. `layer_sizes` gives each tower an MLP."""

    def __init__(
        self,
        tables: EmbeddingBagCollection,
        dense_in_features: int = 0,
        *,
        layer_sizes: Sequence[int] = (),
        dropout: float = 0.0,
        temperature: float | None = 0.1,
        users: Tower | None = None,
    ) -> None:
        items = Tower(tables, dense_in_features, layer_sizes)
        super().__init__(items, MeanEncoder(items.width, layer_sizes, dropout), temperature, users)
