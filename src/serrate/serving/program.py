"""A model as a program for one kernel, which scores a few rows in one call."""

import copy
from collections.abc import Sequence
from functools import cache
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor, nn

from serrate.data.arrays import Arrays
from serrate.embedding import EmbeddingBagCollection, EmbeddingCollection
from serrate.embedding.collections import Collection
from serrate.embedding.table import Table
from serrate.kernels.cpu.dense import interpreter as machine
from serrate.models.base import Spec
from serrate.models.ranking.positions import PositionWeights
from serrate.ops.tracing import Trace, Untraceable
from serrate.sparse import KeyedTensor

# Multiply-adds in a call, past which the kernels that take many rows at a time are quicker.
_MOST_WORK = 1 << 22
_NO_WEIGHTS = np.empty(0, np.float32)


class Program:
    """It reads the tables where they lie, and holds a copy of the dense weights."""

    def __init__(self, module: nn.Module, spec: Spec, keys: Sequence[str]) -> None:
        trace = Trace()
        dense, features = trace.reserve([1, spec.dense_width]), _Features(trace, keys)
        with torch.no_grad():
            outputs = spec.infer(_with_stand_ins(module), dense, features)  # type: ignore[arg-type]
            trace.copy(torch.cat(outputs, 1))
        fields = machine.INSTRUCTION.names or ()
        self._code = np.zeros((1 + len(trace.instructions), len(fields)), np.int64)
        self._code[1:] = [[each.get(name, 0) for name in fields] for each in trace.instructions]
        depth = max(each.get("depth", 0) for each in trace.instructions)
        frames = (size + machine.PANEL for size in trace.frames)
        self._code[0, :5] = len(keys), *frames, depth, 2 * _MOST_WORK // max(trace.work[1], 1)
        self._kept, self._shape = trace.kept, (spec.dense_width,)
        self._width = sum(spec.outputs.values())
        self.most_rows = max(_MOST_WORK // trace.work[0], 1)

    def run(self, arrays: Arrays) -> NDArray[np.float32] | None:
        """The outputs side by side. None leaves the rows to the model, to score or to refuse."""
        dense, ids, lengths, weights = arrays
        weights = _NO_WEIGHTS if weights is None else weights
        if dense.shape[1:] != self._shape or not dense.dtype == weights.dtype == np.float32:
            return None
        results = np.empty((len(dense), self._width), np.float32)
        inputs = map(np.ascontiguousarray, (dense, ids, lengths, weights))
        return results if machine.interpret(self._code, *inputs, results) else None


def load_interpreter() -> None:
    """Compile it, or read it from the cache."""
    empty, none = np.empty((0, 0), np.float32), np.empty(0, np.int64)
    machine.interpret(np.zeros((1, 5), np.int64), empty, none, none, _NO_WEIGHTS, empty)


class _Features:
    """Stands for one row's KeyedJaggedTensor. A list looks as if it had one id."""

    def __init__(self, trace: Trace, keys: Sequence[str]) -> None:
        self.trace, self.places = trace, {key: place for place, key in enumerate(keys)}
        self.by_place: dict[str, Tensor] = {}

    def expanded(self) -> "_Features":
        return self

    def __getitem__(self, key: str) -> "_Bag":
        return _Bag(self, key)

    def weighing(self, key: str) -> dict[str, int]:
        if (factors := self.by_place.get(key)) is None:
            return {"weighted": True}
        return {"weighted": True, "b": self.trace.constant(factors), "depth": len(factors)}


class _Bag:
    """Stands for a JaggedTensor."""

    def __init__(self, features: _Features, key: str, rows: Tensor | None = None) -> None:
        self._emit, self._key, self._rows = features.trace.emit, features.places[key], rows
        self._weighing = features.weighing(key)

    def values(self) -> Tensor:
        if self._rows is None:
            raise Untraceable("ids")
        return self._rows

    def weights(self) -> Tensor:
        return self._emit(machine.WEIGHT, [1], self._key, **self._weighing)

    def lengths(self) -> Tensor:
        return self._emit(machine.COUNT, [1], key=self._key)

    def offsets(self) -> Tensor:
        return torch.tensor([0, 1])


class _Lookup(nn.Module):
    def __init__(self, collection: Collection) -> None:
        super().__init__()
        self.collection = collection

    def forward(self, features: _Features) -> KeyedTensor | dict[str, _Bag]:
        collection, trace, found = self.collection, features.trace, []
        wiring, tables = collection.wiring, collection.tables()
        for name, number in zip(wiring.features, wiring.tables, strict=True):
            key, fields = features.places[name], _describe(tables[number], trace)
            shape = 1, wiring.widths[number]
            if isinstance(collection, EmbeddingBagCollection):
                fields |= features.weighing(name) if collection.is_weighted() else {}
                mean = wiring.means[number]
                found.append(trace.emit(machine.POOL, shape, key=key, mean=mean, **fields))
            else:
                found.append(trace.emit(machine.ROW, shape, key, **fields))
        if isinstance(collection, EmbeddingBagCollection):
            return KeyedTensor(wiring.names, wiring.output_widths, torch.cat([*found], 1))
        named = zip(wiring.names, wiring.features, found, strict=True)
        return {name: _Bag(features, key, rows) for name, key, rows in named}


class _ByPlace(nn.Module):
    def __init__(self, positions: PositionWeights) -> None:
        super().__init__()
        self.positions = positions

    def forward(self, features: _Features) -> _Features:
        features.by_place = dict(zip(self.positions.features, self.positions.table(), strict=True))
        return features


_STAND_INS: dict[type, Any] = {
    EmbeddingBagCollection: _Lookup,
    EmbeddingCollection: _Lookup,
    PositionWeights: _ByPlace,
}


def _with_stand_ins(module: nn.Module) -> nn.Module:
    """A copy that shares its tensors. Other threads may be calling the module itself."""
    # deepcopy takes these for copies that it has already made.
    memo: dict[int, Any] = {id(part): part for part in (*module.parameters(), *module.buffers())}
    for part in module.modules():
        if type(part) in _STAND_INS:
            memo[id(part)] = _STAND_INS[type(part)](part)
    return copy.deepcopy(module, memo)


def _describe(table: Table, trace: Trace) -> dict[str, int]:
    weight, index = table.weight, table.id_map.index() if table.id_map else None
    trace.kept.append(index)
    bits = table.bits or 8 * weight.itemsize
    fields = {"a": trace.constant(weight), "rows": len(weight), "bits": bits}
    if bits in (16, 4, 2):
        fields["halves"] = trace.constant(_halves(torch.float16 if table.bits else weight.dtype))
    stride = weight.shape[1] * weight.itemsize
    return {**fields, "stride": stride, "id_map": index.address if index else 0}


@cache
def _halves(dtype: torch.dtype) -> Tensor:
    return torch.arange(1 << 16).to(torch.int16).view(dtype).float()
