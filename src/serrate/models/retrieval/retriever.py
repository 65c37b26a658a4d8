"""What the retrieval models share: the items' tower, and a query from an encoder's last state."""

from collections.abc import Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from serrate.embedding import EmbeddingBagCollection
from serrate.errors import SerrateError
from serrate.models.layers import MLP, Fields, Linear, Stack, join, require_positive
from serrate.ops.layout import place_in_row, unpack
from serrate.ops.pointwise import normalize
from serrate.sparse import JaggedTensor, KeyedJaggedTensor
from serrate.sparse.bags import row_of_each


class Tower(nn.Module):
    """An item's (or a user's) id and features, as their sum: `[B, self.width]`.

    An empty bag adds nothing, so an item with no id yet has the vector of its features. With
    `layer_sizes`, an MLP over all of them is added too.
    """

    def __init__(
        self,
        tables: EmbeddingBagCollection,
        dense_in_features: int = 0,
        layer_sizes: Sequence[int] = (),
    ) -> None:
        super().__init__()
        self.fields = Fields(tables)
        if not self.fields.widths:
            raise SerrateError("a tower needs a table, for the id at least. Add one.")
        self.width = max(self.fields.widths)
        narrow = sum(width for width in self.fields.widths if width < self.width)
        self.project = self.deep = None
        if narrow + dense_in_features:
            self.project = Linear(narrow + dense_in_features, self.width, bias=False)
            nn.init.normal_(self.project.weight, std=0.02 / self.project.in_features**0.5)
        if layer_sizes:
            hidden = MLP(self.fields.size + dense_in_features, layer_sizes)
            self.deep = Stack(hidden, Linear(hidden.out_size, self.width, bias=False))

    def forward(self, dense_features: Tensor, sparse_features: KeyedJaggedTensor) -> Tensor:
        pooled = self.fields(dense_features, sparse_features)
        parts = pooled.split(self.fields.widths, 1)
        terms: list[Tensor] = [part for part in parts if part.shape[1] == self.width]
        if self.project is not None:
            narrow = [part for part in parts if part.shape[1] < self.width]
            terms.append(self.project(join(*narrow, dense_features)))
        if self.deep is not None:
            terms.append(self.deep(join(pooled, dense_features)))
        return sum(terms[1:], terms[0])


class Encoder(nn.Module):
    """Reads rows of event vectors, oldest first, and gives each event a state that sees no later.

    Times are in seconds, int64 or float64, and NaN or None if unknown.
    """

    def states(
        self, events: JaggedTensor, times: Tensor | None, next_times: Tensor | None
    ) -> Tensor:
        """`[T, D]`. `next_times` [T] are the moments for which the predictions are made."""
        raise NotImplementedError

    def forward(
        self, events: JaggedTensor, times: Tensor | None = None, request_times: Tensor | None = None
    ) -> Tensor:
        """Each row's last state `[B, D]`, at its `request_times` [B]; zeros for an empty row."""
        (vectors,), offsets = unpack(events)
        count = vectors.shape[0]
        last = (offsets[1:] - 1).where(offsets.diff() > 0, count)
        next_times = None
        if times is not None:
            unknown = times.new_full(last.shape, torch.nan, dtype=torch.float64)
            asked = unknown if request_times is None else request_times
            if asked.shape != last.shape or asked.dtype not in (torch.int64, torch.float64):
                raise SerrateError("request_times must be int64 or float64, with one for each row.")
            next_times = F.pad(times.double(), (0, 2))[1:].scatter(0, last, asked.double())[:count]
        states = self.states(JaggedTensor(vectors, offsets=offsets), times, next_times)
        return F.pad(states, (0, 0, 0, 1)).index_select(0, last)


class Positions(nn.Module):
    """The input of a sequence model: `sqrt(D) * event + a vector for its place in the row`.

    Places past `max_length` share the last vector.
    """

    def __init__(self, width: int, max_length: int) -> None:
        super().__init__()
        require_positive(max_length=[max_length])
        self.weight = nn.Parameter(torch.randn(max_length, width) * 0.02)

    def forward(self, events: JaggedTensor) -> Tensor:
        (vectors,), offsets = unpack(events)
        places = place_in_row(offsets, row_of_each(offsets, vectors.shape[0]))
        rows = self.weight.index_select(0, places.clamp(max=self.weight.shape[0] - 1))
        return rows.add(vectors, alpha=vectors.shape[1] ** 0.5).to(rows.dtype)


class Retriever(nn.Module):
    """An item's score for a user is `model(events) . model.keys(model.items(...))`.

    With a `temperature` that is their cosine divided by it, and with None a plain dot product.
    A `users` tower adds what is known of the user to the query.
    """

    def __init__(
        self, items: Tower, encoder: Encoder, temperature: float | None, users: Tower | None
    ) -> None:
        super().__init__()
        if temperature is not None and not temperature > 0:
            raise SerrateError(f"temperature is {temperature}. Give a number above 0, or None.")
        if users is not None and users.width != items.width:
            raise SerrateError(
                f"the users' tower is {users.width} wide and the items' {items.width}. Give their"
                " widest tables one embedding_dim."
            )
        self.items, self.encoder, self.users, self.temperature = items, encoder, users, temperature

    def forward(
        self,
        events: JaggedTensor,
        times: Tensor | None = None,
        request_times: Tensor | None = None,
        user_dense: Tensor | None = None,
        user_sparse: KeyedJaggedTensor | None = None,
    ) -> Tensor:
        """Queries `[B, D]`, from the vectors that `items` gave each user's events."""
        states = self.encoder(events, times, request_times)
        users = self.user_vectors(user_dense, user_sparse)
        return self.queries(states if users is None else states + users)

    def user_vectors(self, dense: Tensor | None, sparse: Any) -> Tensor | None:
        if (self.users is None) != (sparse is None):
            raise SerrateError("give user_sparse if, and only if, the model has a users tower.")
        if self.users is None:
            return None
        dense = (
            torch.zeros(sparse.row_count(), 0, device=sparse.device()) if dense is None else dense
        )
        vectors: Tensor = self.users(dense, sparse)
        return vectors

    def queries(self, states: Tensor) -> Tensor:
        return states if self.temperature is None else normalize(states, 1 / self.temperature)

    def keys(self, vectors: Tensor) -> Tensor:
        """What queries are multiplied with, for the vectors that `items` gave."""
        return vectors if self.temperature is None else normalize(vectors)


def check_blocks(width: int, blocks: int, heads: int, *shares: float) -> None:
    require_positive(blocks=[blocks], heads=[heads])
    if width % heads:
        raise SerrateError(f"{heads} heads do not divide the width, {width}. Change either.")
    if not all(0 <= share < 1 for share in shares):
        raise SerrateError(f"a share to drop is among {shares}. Give each from 0 to under 1.")
