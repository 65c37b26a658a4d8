"""From a collection's tables and a batch's keys to the layout that the kernels take."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from functools import lru_cache

import torch

from serrate.embedding.configs import PoolingType, TableConfig
from serrate.errors import SerrateError
from serrate.kernels.request import Layout, Slot
from serrate.sparse.keyed import positions_in


@dataclass(frozen=True, eq=False)
class Wiring:
    """Which feature reads which table. Outputs come in table order, then feature order."""

    table_names: tuple[str, ...]
    widths: tuple[int, ...]
    means: tuple[bool, ...]
    # The rest have one entry an output.
    tables: tuple[int, ...]
    features: tuple[str, ...]
    names: tuple[str, ...]  # the feature's, or `feature@table` if several tables read it
    output_widths: tuple[int, ...]

    @staticmethod
    def of(configs: Sequence[TableConfig]) -> "Wiring":
        _check_names(configs)
        read = [(t, f) for t, c in enumerate(configs) for f in c.feature_names or [c.name]]
        readers = Counter(feature for _, feature in read)
        return Wiring(
            table_names=tuple(config.name for config in configs),
            widths=tuple(config.embedding_dim for config in configs),
            means=tuple(getattr(config, "pooling", None) is PoolingType.MEAN for config in configs),
            tables=tuple(table for table, _ in read),
            features=tuple(feature for _, feature in read),
            names=tuple(f if readers[f] == 1 else f"{f}@{configs[t].name}" for t, f in read),
            output_widths=tuple(configs[table].embedding_dim for table, _ in read),
        )


def side_by_side(wiring: Wiring, bits: tuple[int, ...], keys: Sequence[str], batch: int) -> Layout:
    """Every key has `batch` bags, and the output is `[batch, total width]`."""
    build = _side_by_side if torch.compiler.is_compiling() else _remembered
    return build(wiring, bits, tuple(keys), batch)


def end_to_end(
    wiring: Wiring, bits: tuple[int, ...], keys: Sequence[str], bounds: Sequence[int]
) -> Layout:
    """Key `k` has bags `bounds[k]` up to `bounds[k + 1]`. The output is flat, slot by slot."""
    slots, start = [], 0
    for table, key in zip(wiring.tables, positions_in(keys, wiring.features), strict=True):
        bags, width = bounds[key + 1] - bounds[key], wiring.widths[table]
        slots.append(Slot(table, bounds[key], bags, wiring.means[table], start, width))
        start = start + bags * width
    return Layout(tuple(slots), (start,), wiring.widths, bits, wiring.table_names, wiring.features)


def _side_by_side(
    wiring: Wiring, bits: tuple[int, ...], keys: tuple[str, ...], batch: int
) -> Layout:
    slots, column, total = [], 0, sum(wiring.output_widths)
    for table, key in zip(wiring.tables, positions_in(keys, wiring.features), strict=True):
        slots.append(Slot(table, key * batch, batch, wiring.means[table], column, total))
        column += wiring.widths[table]
    shape = batch, total
    return Layout(tuple(slots), shape, wiring.widths, bits, wiring.table_names, wiring.features)


_remembered = lru_cache(maxsize=256)(_side_by_side)


def _check_names(configs: Sequence[TableConfig]) -> None:
    for name, count in Counter(config.name for config in configs).items():
        if count > 1:
            raise SerrateError(
                f"{count} tables are named {name!r}. Give each its own name, or list several"
                " feature_names on one table to share it."
            )
        if not name or "." in name:
            raise SerrateError(
                f"a table's name is part of its state_dict key, so {name!r} will not do. Give one"
                " that is not empty and has no dot; feature_names may be any text."
            )
    for config in configs:
        if len(set(config.feature_names)) < len(config.feature_names):
            raise SerrateError(
                f"table {config.name!r} repeats a feature: {config.feature_names}. List it once."
            )
