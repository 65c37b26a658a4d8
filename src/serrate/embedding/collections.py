"""Modules that look up many tables at once. Constructors and state_dict keys are TorchRec's."""

from collections.abc import Mapping, Sequence
from typing import Any, Literal, Protocol, cast
from weakref import WeakSet

import torch
from torch import Tensor, nn
from torch.nn.modules.module import register_module_module_registration_hook
from torch.nn.parallel import DistributedDataParallel

from serrate.embedding.configs import EmbeddingBagConfig, EmbeddingConfig, TableConfig
from serrate.embedding.layouts import Wiring, end_to_end, side_by_side
from serrate.embedding.lookup import look_up
from serrate.embedding.table import Table
from serrate.errors import SerrateError
from serrate.kernels.request import Layout, Request
from serrate.sparse import JaggedTensor, KeyedJaggedTensor, KeyedTensor, maybe_td_to_kjt
from serrate.sparse.keyed import positions_in

Features = KeyedJaggedTensor | Mapping[str, Any]  # a TensorDict is a Mapping
OutOfRange = Literal["raise", "skip"]


class NamedTables(nn.ModuleDict):
    """A ModuleDict that also takes the names of its own attributes, as "items" and "training"."""

    def add_module(self, name: str, module: Any) -> None:
        attributes = dict(vars(self))
        super().__setattr__(name, module)  # It takes any name, and drops an attribute that has it.
        vars(self).update(attributes)

    def __setattr__(self, name: str, value: Any) -> None:
        if name in vars(self) and not isinstance(value, nn.Module):
            vars(self)[name] = value
        else:
            super().__setattr__(name, value)


class Delegate(Protocol):
    """What `shard` gives a collection, to look its features up on the ranks that hold the rows."""

    def forward(self, collection: Any, features: Features) -> Any: ...

    def configs(self) -> list[TableConfig]: ...


class Collection(nn.Module):
    """Named tables, with features matched to them by name on every batch."""

    _holder: str  # the attribute that holds the tables, and so the start of their keys
    _skipped: Tensor | None
    sharded_lookup: Delegate | None = None

    def __init__(
        self,
        configs: Sequence[TableConfig],
        device: torch.device | str | None,
        out_of_range: OutOfRange,
    ) -> None:
        super().__init__()
        if out_of_range not in ("raise", "skip"):
            raise SerrateError(f"out_of_range is {out_of_range!r}. Choose 'raise' or 'skip'.")
        configs = list(configs)  # A generator can be read only once.
        self.wiring = Wiring.of(configs)
        self.out_of_range, self._skipped = out_of_range, None
        self._keys = list(dict.fromkeys(self.wiring.features))
        device = torch.get_default_device() if device is None else torch.device(device)
        holder = NamedTables({config.name: Table.build(config, device) for config in configs})
        self.add_module(self._holder, holder)

    def tables(self) -> list[Table]:
        return list(getattr(self, self._holder).values())

    @property
    def device(self) -> torch.device:
        return next((table.device for table in self.tables()), torch.device("cpu"))

    @property
    def skipped_ids(self) -> int:
        """With `out_of_range="skip"`, how many ids have been read as rows of zeros."""
        return 0 if self._skipped is None else int(self._skipped)

    def reset_parameters(self) -> None:
        for table in self.tables():
            table.reset_parameters()

    def prefetch(self, features: Features) -> None:
        """Start bringing a coming batch's rows into the row caches. No result depends on it."""
        tables = self.tables()
        if self.sharded_lookup is None and any(table.cache for table in tables):
            from serrate.embedding.remapping import prefetch

            features = maybe_td_to_kjt(features, self._keys)
            bounds = features.lengths_offset_per_key()
            layout = end_to_end(self.wiring, (0,) * len(tables), features.keys(), bounds)
            prefetch(tables, Request(layout, features.values(), features.offsets(), None))

    def count_skipped(self, count: Tensor) -> None:
        self._skipped = count if self._skipped is None else count + self._skipped.to(count.device)

    def _configs(self) -> list[Any]:
        """Those of the whole tables, even if this rank holds shards."""
        sharded = self.sharded_lookup
        return [table.config for table in self.tables()] if sharded is None else sharded.configs()

    def _look_up(
        self,
        tables: Sequence[Table],
        layout: Layout,
        ids: Tensor,
        offsets: Tensor | None,
        weights: Tensor | None,
    ) -> Tensor:
        if ids.is_meta and all(table.weight.is_meta for table in tables):
            # Shapes alone, of the output and of the gradients.
            read = [table.weight for table in tables] + ([] if weights is None else [weights])
            total = sum((part.sum().float() for part in read), ids.new_zeros(()).float())
            return total.expand(layout.shape).contiguous()
        if self.out_of_range == "raise":
            return look_up(tables, layout, ids, offsets, weights)
        skipped = ids.new_zeros((), dtype=torch.int64)
        output = look_up(tables, layout, ids, offsets, weights, skipped)
        self.count_skipped(skipped)
        return output


class EmbeddingBagCollection(Collection):
    """Pools each feature's bag of ids into one vector a row.

    >>> tables = EmbeddingBagCollection([EmbeddingBagConfig(1000, 16, "item")])
    >>> features = KeyedJaggedTensor(["item"], tensor([1, 2, 3]), lengths=tensor([2, 0, 1]))
    >>> tables(features)["item"].shape
    torch.Size([3, 16])

    With `is_weighted`, each row is first multiplied by its id's weight. An empty bag gives zeros.
    An id outside its table is an error; with `out_of_range="skip"` it reads as zeros instead.
    """

    _holder = "embedding_bags"
    embedding_bags: nn.ModuleDict

    def __init__(
        self,
        tables: Sequence[EmbeddingBagConfig],
        is_weighted: bool = False,
        device: torch.device | str | None = None,
        *,
        out_of_range: OutOfRange = "raise",
    ) -> None:
        super().__init__(tables, device, out_of_range)
        self._is_weighted = is_weighted

    def forward(self, features: Features) -> KeyedTensor:
        if self.sharded_lookup is not None:
            return cast(KeyedTensor, self.sharded_lookup.forward(self, features))
        features = maybe_td_to_kjt(features, self._keys)
        tables, wiring, keys = self.tables(), self.wiring, features.keys()
        bits = tuple([table.bits for table in tables])
        weights = features.weights() if self._is_weighted else None
        uneven = features.variable_stride_per_key() or features.inverse_indices_or_none()
        if uneven:
            layout = end_to_end(wiring, bits, keys, features.lengths_offset_per_key())
        else:
            layout = side_by_side(wiring, bits, keys, features.stride())
        offsets = features.checked_offsets()
        pooled = self._look_up(tables, layout, features.values(), offsets, weights)
        if uneven:
            pooled = expand_rows(_by_slot(pooled, layout), wiring.features, features)
        return KeyedTensor(wiring.names, wiring.output_widths, pooled)

    def embedding_bag_configs(self) -> list[EmbeddingBagConfig]:
        return self._configs()

    def is_weighted(self) -> bool:
        return self._is_weighted


class EmbeddingCollection(Collection):
    """Gives each feature's rows unpooled, as a JaggedTensor with one row for each id.

    With `need_indices`, the ids come back as that JaggedTensor's weights.
    """

    _holder = "embeddings"
    embeddings: nn.ModuleDict

    def __init__(
        self,
        tables: Sequence[EmbeddingConfig],
        device: torch.device | str | None = None,
        need_indices: bool = False,
        *,
        out_of_range: OutOfRange = "raise",
    ) -> None:
        super().__init__(tables, device, out_of_range)
        self._need_indices = need_indices

    def forward(self, features: Features) -> dict[str, JaggedTensor]:
        if self.sharded_lookup is not None:
            return cast(dict[str, JaggedTensor], self.sharded_lookup.forward(self, features))
        features = maybe_td_to_kjt(features, self._keys).expanded()
        features.require_valid()  # The kernel sees ids alone, but the lengths are handed on.
        tables, wiring = self.tables(), self.wiring
        bits = tuple([table.bits for table in tables])
        layout = end_to_end(wiring, bits, features.keys(), features.offset_per_key())
        rows = _by_slot(self._look_up(tables, layout, features.values(), None, None), layout)
        inputs = features.to_dict(compute_offsets=False)
        return {
            name: JaggedTensor(
                values,
                weights=inputs[feature].values() if self._need_indices else None,
                lengths=inputs[feature].lengths(),
            )
            for name, feature, values in zip(wiring.names, wiring.features, rows, strict=True)
        }

    def embedding_configs(self) -> list[EmbeddingConfig]:
        return self._configs()

    def embedding_dim(self) -> int:
        widths = set(self.wiring.widths)
        if len(widths) != 1:
            raise SerrateError(f"the tables' widths are {sorted(widths)}. Read each one's config.")
        return widths.pop()

    def embedding_names_by_table(self) -> list[list[str]]:
        outputs = list(zip(self.wiring.tables, self.wiring.names, strict=True))
        return [
            [name for t, name in outputs if t == table] for table in range(len(self.embeddings))
        ]

    def need_indices(self) -> bool:
        return self._need_indices


def expand_rows(
    blocks: Sequence[Tensor], read: Sequence[str], features: KeyedJaggedTensor
) -> Tensor:
    """Join the pooled bags of the features `read`, giving each row of the batch its own bag."""
    if features.inverse_indices_or_none() is None and all(len(b) == len(blocks[0]) for b in blocks):
        return torch.cat(list(blocks), 1)
    keys, inverse = features.inverse_indices()
    features.require_valid()
    picked = [inverse[key] for key in positions_in(keys, read)]
    return torch.cat([b.index_select(0, rows) for b, rows in zip(blocks, picked, strict=True)], 1)


WRAPPERS: WeakSet[DistributedDataParallel] = WeakSet()  # for `shard` to look through


@register_module_module_registration_hook
def _notice_wrapper(parent: nn.Module, _: str, module: nn.Module | None) -> None:
    """DistributedDataParallel, around any parent of a shard, would overwrite it with rank 0's."""
    if isinstance(parent, DistributedDataParallel) and module is not None:
        WRAPPERS.add(parent)
        for prefix, part in module.named_modules(remove_duplicate=False):
            if isinstance(part, Collection) and part.sharded_lookup is not None:
                named = *part.named_parameters(prefix), *part.named_buffers(prefix)
                own = f"{prefix}.{part._holder}.".lstrip(".")  # A subclass may have other layers.
                parent.parameters_to_ignore |= {key for key, _ in named if key.startswith(own)}


def _by_slot(flat: Tensor, layout: Layout) -> list[Tensor]:
    parts = flat.split([slot.bags * slot.stride for slot in layout.slots])
    return [part.view(s.bags, s.stride) for part, s in zip(parts, layout.slots, strict=True)]
