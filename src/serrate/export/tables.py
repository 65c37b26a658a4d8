"""The collections in standard operators: what a graph holds in place of Serrate's kernels."""

import copy
from collections.abc import Mapping
from functools import cached_property
from typing import Any

import torch
from torch import Tensor, nn

from serrate.embedding import EmbeddingBagCollection, EmbeddingCollection
from serrate.embedding.collections import Collection, Features
from serrate.embedding.table import Table
from serrate.errors import SerrateError
from serrate.export.loop_free import sum_bags
from serrate.kernels.reference.rows import scales_and_biases
from serrate.kernels.request import code_bytes
from serrate.sparse import JaggedTensor, KeyedJaggedTensor, KeyedTensor, maybe_td_to_kjt
from serrate.sparse.keyed import position_of


def with_standard_tables(module: nn.Module) -> nn.Module:
    """A copy of `module` that shares its tensors, with every collection replaced."""
    collections = [part for part in module.modules() if isinstance(part, Collection)]
    if not collections:
        return module
    # deepcopy takes these for copies that it has already made.
    memo: dict[int, Any] = {id(part): part for part in (*module.parameters(), *module.buffers())}
    for collection in collections:
        if (form := _STANDARD_FORMS.get(type(collection).forward)) is None:
            raise SerrateError(
                f"a {type(collection).__name__} that is sharded, or has a forward of its own, has"
                " no standard form. Load its state_dict into plain collections, and export those."
            )
        memo[id(collection)] = form(collection)
    return copy.deepcopy(module, memo).eval()


class Singles(JaggedTensor):
    """Bags that hold one id each, which is not negative: a lookup is then a plain gather."""


class SplitFeatures(KeyedJaggedTensor):
    """Features that reach a graph one by one, so that no size in it depends on the data.

    They are joined only for a model that asks for more than `features[key]`.
    """

    def __init__(self, features: Mapping[str, JaggedTensor]) -> None:
        self._keys, self._split = list(features), dict(features)

    def __getitem__(self, key: str) -> JaggedTensor:
        return self._split[self._keys[position_of(key, self._keys)]]

    def to_dict(self, compute_offsets: bool = True) -> dict[str, JaggedTensor]:
        return dict(self._split)

    def __getattr__(self, name: str) -> Any:
        return getattr(self._joined, name)

    @cached_property
    def _joined(self) -> KeyedJaggedTensor:
        return KeyedJaggedTensor.from_jt_dict(self._split)


class StandardTable(nn.Module):
    """Gives the float32 row of each id."""

    weight: Tensor
    scales: Tensor
    codes: Tensor

    def __init__(self, table: Table, skips: bool) -> None:
        super().__init__()
        weight, bits = table.weight.detach(), table.bits
        self.width, self.bits = table.embedding_dim, bits
        id_map = getattr(table, "id_map", None)
        self.find = None if id_map is None else id_map.frozen()
        self.skips = skips or id_map is not None
        if bits:
            # ONNX cannot read bytes as floats, so each row's scale and bias get a table apart.
            self.register_buffer("scales", scales_and_biases(weight, self.width, bits))
            weight = weight[:, : code_bytes(self.width, bits)].contiguous()
        if bits in (2, 4):
            every_byte = torch.arange(256, device=weight.device)[:, None]
            shifts = torch.arange(0, 8, bits, device=weight.device)
            self.register_buffer("codes", ((every_byte >> shifts) % 2**bits).float())
        self.register_buffer("weight", weight)

    def forward(self, bags: JaggedTensor) -> Tensor:
        ids, size = bags.values().long(), self.weight.shape[0]
        if self.find is not None:
            ids = self.find(ids)
        if self.skips:
            inside = (ids >= 0) & (ids < size)
            return self._rows(ids.where(inside, 0)).where(inside[:, None], 0.0)
        # A graph counts a negative index from the end, but refuses one past the end.
        return self._rows(ids if isinstance(bags, Singles) else ids.where(ids >= 0, size))

    def _rows(self, ids: Tensor) -> Tensor:
        rows = nn.functional.embedding(ids, self.weight)
        if not self.bits:
            return rows.float()
        if self.bits < 8:
            rows = nn.functional.embedding(rows.long(), self.codes).flatten(1)[:, : self.width]
        scales = nn.functional.embedding(ids, self.scales)
        return rows.float() * scales[:, :1] + scales[:, 1:]


class StandardCollection(nn.Module):
    def __init__(self, collection: Collection) -> None:
        super().__init__()
        skips = collection.out_of_range == "skip"
        self.wiring = collection.wiring
        self.tables = nn.ModuleList(StandardTable(table, skips) for table in collection.tables())

    def read(self, features: Features) -> list[tuple[JaggedTensor, Tensor]]:
        """For each output, its feature's bags and the rows of their ids."""
        wanted = list(dict.fromkeys(self.wiring.features))
        if isinstance(features, KeyedJaggedTensor):
            bags = {key: features[key] for key in wanted}
        else:
            bags = {key: maybe_td_to_kjt(features, [key])[key] for key in wanted}
        pairs = zip(self.wiring.features, self.wiring.tables, strict=True)
        return [(bags[key], self.tables[table](bags[key])) for key, table in pairs]


class StandardBags(StandardCollection):
    def __init__(self, collection: EmbeddingBagCollection) -> None:
        super().__init__(collection)
        self.weighted = collection.is_weighted()

    def forward(self, features: Features) -> KeyedTensor:
        wiring, pooled = self.wiring, []
        for (bags, rows), table in zip(self.read(features), wiring.tables, strict=True):
            if self.weighted and (weights := bags.weights_or_none()) is not None:
                torch._check(weights.shape[0] == rows.shape[0])
                rows = rows * weights.float()[:, None]
            if not isinstance(bags, Singles):
                rows = sum_bags(rows, bags.lengths())
                if wiring.means[table]:
                    rows = rows / bags.lengths().float().clamp(min=1)[:, None]
            pooled.append(rows)
        return KeyedTensor(wiring.names, wiring.output_widths, torch.cat(pooled, 1))


class StandardSequences(StandardCollection):
    def __init__(self, collection: EmbeddingCollection) -> None:
        super().__init__(collection)
        self.gives_ids = collection.need_indices()

    def forward(self, features: Features) -> dict[str, JaggedTensor]:
        return {
            name: JaggedTensor(rows, bags.values() if self.gives_ids else None, bags.lengths())
            for name, (bags, rows) in zip(self.wiring.names, self.read(features), strict=True)
        }


_STANDARD_FORMS: dict[Any, Any] = {
    EmbeddingBagCollection.forward: StandardBags,
    EmbeddingCollection.forward: StandardSequences,
}
