"""FinalMLP (Mao et al. 2023)."""

from collections.abc import Sequence

import torch
from torch import Tensor, nn

from serrate.embedding import EmbeddingBagCollection
from serrate.errors import SerrateError
from serrate.models.layers import MLP, Fields, Linear, Stack, join, require_positive
from serrate.sparse import KeyedJaggedTensor


class FinalMLP(nn.Module):
    """Two MLPs, each with its own gate on the input, fused by a bilinear form in `heads` blocks.

    With `gate_size`, a hidden layer of that size computes the gates from the row itself. Without,
    each gate is one learned vector.
    """

    def __init__(
        self,
        tables: EmbeddingBagCollection,
        dense_in_features: int,
        out_features: int = 1,
        *,
        layer_sizes: Sequence[int] = (256, 128),
        second_layer_sizes: Sequence[int] = (128,),
        heads: int = 4,
        gate_size: int | None = None,
        dropout: float = 0.0,
        batch_norm: bool = False,
    ) -> None:
        super().__init__()
        require_positive(heads=[heads])
        self.fields = Fields(tables)
        size = self.fields.size + dense_in_features
        self.first, self.second = (
            Stream(size, sizes, out_features, gate_size, dropout, batch_norm)
            for sizes in (layer_sizes, second_layer_sizes)
        )
        ends = self.first.mlp.out_size, self.second.mlp.out_size
        if ends[0] % heads or ends[1] % heads:
            raise SerrateError(
                f"FinalMLP's streams end at sizes {ends[0]} and {ends[1]}, which {heads} heads"
                " cannot share evenly. Choose a number of heads that divides both."
            )
        blocks = torch.zeros(heads, ends[0] // heads, ends[1] // heads, out_features)
        self.bilinear = nn.Parameter(blocks)

    def forward(self, dense_features: Tensor, sparse_features: KeyedJaggedTensor) -> Tensor:
        x = join(self.fields(dense_features, sparse_features), dense_features)
        (left, left_logits), (right, right_logits) = self.first(x), self.second(x)
        heads, left_size, right_size, outputs = self.bilinear.shape
        left_HBL = left.unflatten(1, (heads, left_size)).transpose(0, 1)
        right_HBR = right.unflatten(1, (heads, right_size)).transpose(0, 1)
        mapped_HBRK = (left_HBL @ self.bilinear.flatten(2)).unflatten(2, (right_size, outputs))
        fused = (mapped_HBRK * right_HBR.unsqueeze(3)).sum((0, 2))
        logits: Tensor = left_logits + right_logits + fused
        return logits


class Stream(nn.Module):
    """A gated MLP. Returns its last hidden layer, and its own share of the logits."""

    def __init__(
        self,
        size: int,
        layer_sizes: Sequence[int],
        outputs: int,
        gate_size: int | None,
        dropout: float,
        batch_norm: bool,
    ) -> None:
        super().__init__()
        self.gate_bias = nn.Parameter(torch.zeros(size))
        self.gate = None
        if gate_size is not None:
            self.gate = Stack(MLP(size, [gate_size]), Linear(gate_size, size, bias=False))
        self.mlp = MLP(size, layer_sizes, dropout=dropout, batch_norm=batch_norm)
        self.head = Linear(self.mlp.out_size, outputs)

    def forward(self, x: Tensor) -> tuple[Tensor, Tensor]:
        gate = self.gate_bias if self.gate is None else self.gate_bias + self.gate(x)
        hidden = self.mlp(x * (2 * gate.sigmoid()))
        return hidden, self.head(hidden)
