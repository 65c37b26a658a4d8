"""The collections in standard operators: what a graph holds in place of Serrate's kernels."""

import copy
from collections.abc import Mapping, Sequence
from functools import cached_property
from itertools import groupby
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from serrate.embedding import EmbeddingBagCollection, EmbeddingCollection
from serrate.embedding.collections import Collection, Features
from serrate.embedding.table import Table
from serrate.errors import SerrateError
from serrate.export.loop_free import bag_of_each_value, sum_bags
from serrate.kernels.reference.rows import scales_and_biases
from serrate.kernels.request import code_bytes
from serrate.shapes import check_sizes
from serrate.sparse import JaggedTensor, KeyedJaggedTensor, KeyedTensor, maybe_td_to_kjt
from serrate.sparse.keyed import position_of

STACKED_BYTES = 128 << 20  # A larger table stands alone, and so is not copied.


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


def dynamic_ids(module: nn.Module) -> dict[str, Tensor]:
    """For each feature that a dynamic table reads, ids to check a graph on.

    Known ones, from the least to the greatest, alternate with their neighbours, which seldom are.
    """
    found = {}
    for collection in (part for part in module.modules() if isinstance(part, Collection)):
        tables, wiring = collection.tables(), collection.wiring
        for feature, number in zip(wiring.features, wiring.tables, strict=True):
            if id_map := tables[number].id_map:
                known = id_map.ids_and_rows()[0].sort().values
                known = torch.cat([known[-1:], known[:: len(known) // 16 + 1]])
                others = torch.stack([known, known ^ 1, known, known ^ (1 << 40)], 1).flatten()
                found[feature] = torch.cat([others, torch.tensor([0, 2**62 - 1])])
    return found


class Singles(JaggedTensor):
    """Bags that hold one id each, which are one row of a `[features, B]` matrix."""

    def __init__(self, matrix: Tensor, row: int, ones: Tensor) -> None:
        super().__init__(matrix[row], lengths=ones)
        self.matrix, self.row = matrix, row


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

    def reweighted(self, factors: Mapping[str, Tensor]) -> KeyedJaggedTensor:
        features = self.to_dict()
        for key, factor in factors.items():
            bags, old = features[key], features[key].weights_or_none()
            weights = factor if old is None else old * factor
            features[key] = JaggedTensor(bags.values(), weights, bags.lengths())
        return SplitFeatures(features)

    def __getattr__(self, name: str) -> Any:
        return getattr(self._joined, name)

    @cached_property
    def _joined(self) -> KeyedJaggedTensor:
        return KeyedJaggedTensor.from_jt_dict(self._split)


class Stack(nn.Module):
    """Tables of one width and type, end to end, so that one gather reads many features."""

    weight: Tensor
    scales: Tensor
    codes: Tensor

    def __init__(self, tables: Sequence[Table]) -> None:
        super().__init__()
        self.width, self.bits = width, bits = tables[0].embedding_dim, tables[0].bits
        weights = [table.weight.detach() for table in tables]
        weight = torch.cat(weights) if len(weights) > 1 else weights[0]
        if bits:
            # ONNX cannot read bytes as floats, so each row's scale and bias get a table apart.
            self.register_buffer("scales", scales_and_biases(weight, width, bits))
            weight = weight[:, : code_bytes(width, bits)].contiguous()
        if bits in (2, 4):
            every_byte = torch.arange(256, device=weight.device)[:, None]
            shifts = torch.arange(0, 8, bits, device=weight.device)
            self.register_buffer("codes", ((every_byte >> shifts) % 2**bits).float())
        self.register_buffer("weight", weight)

    def forward(self, ids: Tensor, first: Tensor | int, size: Tensor | int, skips: bool) -> Tensor:
        """The float32 row of each id, in a table of `size` rows that starts at row `first`."""
        inside = (ids >= 0) & (ids < size)
        # Every runtime refuses an index past the end.
        rows = self._decoded((ids + first).where(inside, 0 if skips else self.weight.shape[0]))
        return rows.where(inside[..., None], 0.0) if skips else rows

    def _decoded(self, ids: Tensor) -> Tensor:
        rows = nn.functional.embedding(ids, self.weight)
        if not self.bits:
            return rows.float()
        if self.bits < 8:
            rows = nn.functional.embedding(rows.long(), self.codes).flatten(-2)[..., : self.width]
        scales = nn.functional.embedding(ids, self.scales)
        return rows.float() * scales[..., :1] + scales[..., 1:]


class Place(NamedTuple):
    stack: int
    first: int
    size: int


class StandardCollection(nn.Module):
    def __init__(self, collection: Collection) -> None:
        super().__init__()
        self.__dict__["original"] = collection  # Not a submodule, or a graph would hold it too.
        self.wiring, self.skips = collection.wiring, collection.out_of_range == "skip"
        tables = collection.tables()
        self.id_maps = nn.ModuleDict(
            {
                str(number): table.id_map.frozen()
                for number, table in enumerate(tables)
                if table.id_map
            }
        )
        groups: dict[object, list[int]] = {}
        for number, table in enumerate(tables):
            form = table.embedding_dim, table.bits, table.weight.dtype
            alone = table.id_map or table.weight.nbytes > STACKED_BYTES
            groups.setdefault(number if alone else form, []).append(number)
        self.stacks = nn.ModuleList(Stack([tables[n] for n in group]) for group in groups.values())
        self.places: dict[int, Place] = {}
        for stack, group in enumerate(groups.values()):
            first = 0
            for number in group:
                self.places[number] = Place(stack, first, tables[number].num_embeddings)
                first += tables[number].num_embeddings

    def __getattr__(self, name: str) -> Any:
        """A forward may read the configs, or score against a table's whole weight."""
        try:
            return super().__getattr__(name)
        except AttributeError:
            return getattr(self.__dict__.get("original"), name)

    def read(self, features: Features) -> list[tuple[JaggedTensor, int]]:
        """For each output, its feature's bags and its table's number."""
        wiring, wanted = self.wiring, dict.fromkeys(self.wiring.features)
        if isinstance(features, KeyedJaggedTensor):
            bags = {key: features[key] for key in wanted}
        else:
            bags = {key: maybe_td_to_kjt(features, [key])[key] for key in wanted}
        return [(bags[key], t) for key, t in zip(wiring.features, wiring.tables, strict=True)]

    def rows(self, bags: JaggedTensor, tables: Sequence[int]) -> Tensor:
        """The row of each id, in the bags of one key for each of `tables`, which share a stack."""
        stack, first, size = self.places[tables[0]]
        ids, dynamic = bags.values().long(), str(tables[0]) in self.id_maps
        ids = self.id_maps[str(tables[0])](ids) if dynamic else ids
        bounds: Sequence[Tensor | int] = first, size
        if len(tables) > 1:
            keys = bag_of_each_value(bags.lengths().view(len(tables), -1).sum(1), ids.shape[0])
            bounds = [each.index_select(0, keys) for each in self.bounds(tables, ids.device)]
        rows: Tensor = self.stacks[stack](ids, *bounds, self.skips or dynamic)
        return rows

    def bounds(self, tables: Sequence[int], device: torch.device) -> list[Tensor]:
        """The first row of each table in its stack, and each one's size."""
        _, *bounds = zip(*(self.places[table] for table in tables), strict=True)
        return [torch.tensor(each, device=device) for each in bounds]


class StandardBags(StandardCollection):
    def __init__(self, collection: EmbeddingBagCollection) -> None:
        super().__init__(collection)
        self.weighted = collection.is_weighted()

    def forward(self, features: Features) -> KeyedTensor:
        if isinstance(features, KeyedJaggedTensor) and not isinstance(features, SplitFeatures):
            parts = self._from_joined(features)
        else:
            parts = self._from_split(self.read(features))
        values = torch.cat(parts, 1) if len(parts) > 1 else parts[0]
        return KeyedTensor(self.wiring.names, self.wiring.output_widths, values)

    def _from_joined(self, features: KeyedJaggedTensor) -> list[Tensor]:
        """Neighbouring keys of one stack are pooled together, as each cut depends on the data."""
        tables, parts = self.wiring.tables, dict[int, Tensor]()
        keys = [position_of(feature, features.keys()) for feature in self.wiring.features]
        order = sorted(range(len(keys)), key=keys.__getitem__)
        runs = {n: (keys[n] - at, self.places[tables[n]].stack) for at, n in enumerate(order)}
        for _, run in groupby(order, runs.get):
            outputs = list(run)
            bags = _bags_of_keys(features, keys[outputs[0]], len(outputs))
            parts.update(
                zip(outputs, self._pooled(bags, [tables[n] for n in outputs]), strict=True)
            )
        return [parts[output] for output in range(len(keys))]

    def _from_split(self, outputs: Sequence[tuple[Any, int]]) -> list[Tensor]:
        """Neighbouring features of one id each are gathered straight into their places."""

        def source(output: tuple[JaggedTensor, int]) -> tuple[int, int] | None:
            bags, table = output
            if isinstance(bags, Singles) and str(table) not in self.id_maps:
                return id(bags.matrix), self.places[table].stack
            return None

        parts: list[Tensor] = []
        for shared, run in groupby(outputs, source):
            if shared is None:
                parts += [self._pooled(bags, [table])[0] for bags, table in run]
                continue
            singles, tables = zip(*run, strict=True)
            ids = singles[0].matrix.index_select(0, torch.tensor([each.row for each in singles])).T
            rows = self.stacks[shared[1]](ids, *self.bounds(tables, ids.device), self.skips)
            parts.append(rows.flatten(1))
        return parts

    def _pooled(self, bags: JaggedTensor, tables: Sequence[int]) -> list[Tensor]:
        rows, count = self.rows(bags, tables), len(tables)
        if self.weighted and (weights := bags.weights_or_none()) is not None:
            check_sizes(weights.shape[0] == rows.shape[0])
            rows = rows * weights.float()[:, None]
        sums = sum_bags(rows, bags.lengths()).view(count, -1, rows.shape[1])
        lengths = bags.lengths().float().clamp(min=1).view(count, -1, 1)
        means = [self.wiring.means[table] for table in tables]
        return [sums[at] / lengths[at] if mean else sums[at] for at, mean in enumerate(means)]


class StandardSequences(StandardCollection):
    def __init__(self, collection: EmbeddingCollection) -> None:
        super().__init__(collection)
        self.gives_ids = collection.need_indices()

    def forward(self, features: Features) -> dict[str, JaggedTensor]:
        return {
            name: JaggedTensor(
                self.rows(bags, [table]), bags.values() if self.gives_ids else None, bags.lengths()
            )
            for name, (bags, table) in zip(self.wiring.names, self.read(features), strict=True)
        }


def _bags_of_keys(features: KeyedJaggedTensor, first: int, count: int) -> JaggedTensor:
    values, weights, lengths = features.values(), features.weights_or_none(), features.lengths()
    if count == len(features.keys()):
        return JaggedTensor(values, weights, lengths)
    lengths = lengths.view(len(features.keys()), -1)
    start: Any = lengths[:first].sum().item() if first else 0
    size: Any = lengths[first : first + count].sum().item()
    for holds in (start >= 0, size >= 0, start + size <= values.shape[0]):
        check_sizes(holds)
    weights = None if weights is None else weights.narrow(0, start, size)
    return JaggedTensor(values.narrow(0, start, size), weights, lengths[first : first + count])


_STANDARD_FORMS: dict[Any, Any] = {
    EmbeddingBagCollection.forward: StandardBags,
    EmbeddingCollection.forward: StandardSequences,
}
