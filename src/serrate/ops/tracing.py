"""Torch code on one row, recorded as instructions for `kernels.cpu.dense.interpreter`.

A `Traced` tensor holds, in place of each value, the place where that value will lie. So torch
itself works out every view, slice and concatenation, and they cost nothing when the program runs.
What depends on no input is computed once, by torch. Any other operator raises `Untraceable`.
"""

from collections.abc import Callable, Sequence
from functools import partial, reduce
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from serrate.kernels.cpu.dense import interpreter as machine
from serrate.kernels.cpu.dense.interpreter import FRAME, PANEL
from serrate.kernels.memory import addresses, allocate
from serrate.torch_private import pytree

_MOST_CONSTANTS = 1 << 23  # Past this, a row is bound by memory, and a copy would be felt.
_MOST_LISTS = (1 << 24) // FRAME - 1  # Places are whole numbers in float32.


class Untraceable(Exception):
    """The code does what the interpreter cannot."""


class Traced(Tensor):
    owner: "Trace"

    @classmethod
    def __torch_function__(
        cls, func: Any, types: Any, args: Sequence[Any] = (), kwargs: Any = None
    ) -> Any:
        name, kwargs = func.__name__.strip("_"), kwargs or {}
        if name in _OPERATORS:
            return _OPERATORS[name](*args, **kwargs)
        if name not in _MOVES | _JOINS | _QUESTIONS:
            raise Untraceable(name)
        trace = _trace_of(*pytree.tree_leaves((args, kwargs)))

        def places(leaf: Tensor) -> Tensor:
            joined = name in _JOINS and _plain(leaf).is_floating_point()
            return _plain(trace.copy(leaf) if joined and not isinstance(leaf, Traced) else leaf)

        args, kwargs = pytree.tree_map_only(Tensor, places, (args, kwargs))
        result = func(*args, **kwargs)
        return result if name in _QUESTIONS else pytree.tree_map_only(Tensor, trace.wrap, result)


class Trace:
    """The instructions so far, and the constants that they point at."""

    def __init__(self) -> None:
        self.instructions: list[dict[str, int]] = []
        self.kept: list[object] = []
        self.frames = [0, 0]  # values in a row's, and in an id's
        self.work = [0, 0]  # multiply-adds, likewise
        self._lists: list[int] = []  # the keys of those whose ids have frames

    def wrap(self, places: Tensor) -> Traced:
        if places.dtype != torch.float32:
            raise Untraceable(f"a tensor of {places.dtype}")
        traced = places.as_subclass(Traced)
        traced.owner = self
        return traced

    def reserve(self, shape: Sequence[int], each: int = -1) -> Traced:
        """Places for new values: once for a row, or for each id of the key `each`."""
        size, first = torch.Size(shape).numel(), self.frames[each >= 0]
        self.frames[each >= 0] += size
        if each >= 0:
            self._lists += [each] * (each not in self._lists)
            first += FRAME * (1 + self._lists.index(each))
        if max(self.frames) + PANEL > FRAME or len(self._lists) > _MOST_LISTS:
            raise Untraceable("too many values")
        return self.wrap(torch.arange(first, first + size, dtype=torch.float32).view(tuple(shape)))

    def emit(self, operator: int, shape: Sequence[int], each: int = -1, **fields: int) -> Traced:
        out = self.reserve(shape, each)
        if size := out.numel():
            fields = {"key": each, "each": each >= 0, "out": _first(out), "size": size, **fields}
            self.instructions.append({"operator": operator, **fields})
            self.work[each >= 0] += size * max(fields.get("depth", 0), 1)
        return out

    def each(self, *tensors: Tensor) -> int:
        """The key for each of whose ids these tensors have a value, or -1."""
        traced = (_plain(tensor) for tensor in tensors if isinstance(tensor, Traced))
        lists = {int(at) for places in traced for at in (places // FRAME).unique()} - {0}
        if len(lists) > 1:
            raise Untraceable("the ids of two lists meet")
        return self._lists[lists.pop() - 1] if lists else -1

    def constant(self, tensor: Tensor) -> int:
        """As an operand. A contiguous one is read where it lies."""
        self.kept.append(tensor := tensor.detach().contiguous())
        return -addresses(tensor, of=[tensor.dtype])[0]

    def operand(self, tensor: Tensor) -> int:
        """Its values side by side, gathered if they are not."""
        if not isinstance(tensor, Traced):
            return self.constant(tensor.float())
        scattered = bool((_plain(tensor).flatten().diff() != 1).any())
        return _first(self.copy(tensor) if scattered else tensor)

    def copy(self, tensor: Tensor) -> Traced:
        if isinstance(tensor, Traced):
            places = self.constant(_plain(tensor).int())
            return self.emit(machine.GATHER, tensor.shape, self.each(tensor), a=places)
        values = self.operand(tensor)
        return self.emit(machine.MAXIMUM, tensor.shape, a=values, b=values)

    def panels(self, matrix: Tensor) -> int:
        """A constant `[K, N]` as `[panels, K, PANEL]`, which a product reads from end to end."""
        if self.work[0] + matrix.numel() > _MOST_CONSTANTS or not matrix.isfinite().all():
            raise Untraceable("the weights are too many, or not finite")
        packed = F.pad(matrix, (0, -matrix.shape[1] % PANEL)).unflatten(1, (-1, PANEL))
        packed = packed.transpose(0, 1)
        return self.constant(allocate(packed.shape, torch.float32, packed.device).copy_(packed))


def _plain(tensor: Tensor) -> Tensor:
    return tensor.as_subclass(Tensor)


def _first(traced: Tensor) -> int:
    return int(_plain(traced).flatten()[:1].sum())


def _trace_of(*values: object) -> Trace:
    return next(value.owner for value in values if isinstance(value, Traced))


def _pointwise(operator: int, *operands: Tensor | float) -> Tensor:
    trace = _trace_of(*operands)
    tensors = [x if isinstance(x, Tensor) else torch.tensor(float(x)) for x in operands]
    shape = torch.broadcast_tensors(*map(_plain, tensors))[0].shape
    places = [trace.operand(tensor.expand(shape)) for tensor in tensors]
    return trace.emit(operator, shape, trace.each(*tensors), a=places[0], b=places[-1])


def _matmul(left: Tensor, right: Tensor) -> Tensor:
    """An instruction for each row of the result."""
    trace, (rows, depth), columns = _trace_of(left, right), left.shape[-2:], right.shape[-1]
    batch = torch.broadcast_tensors(*(_plain(x)[..., :1, :1] for x in (left, right)))[0].shape[:-2]
    each, count, results = trace.each(left, right), batch.numel(), []
    x, right = trace.operand(left.expand(*batch, rows, depth)), right.expand(*batch, depth, columns)
    if isinstance(right, Traced):
        first, layout = trace.operand(right), {"stride": columns, "step": PANEL}
        matrices = [first + number * depth * columns for number in range(count)]
    else:
        layout = {"stride": PANEL, "step": depth * PANEL}
        matrices = list(map(trace.panels, right.reshape(count, depth, columns)))
    for row in range(count * rows):
        a = x + row * depth * (1 if x >= 0 else -4)
        fields = {"a": a, "b": matrices[row // rows], "depth": depth, **layout}
        results.append(_plain(trace.emit(machine.PRODUCT, [columns], each, **fields)))
    return trace.wrap(torch.cat(results).view(*batch, rows, columns))


def _linear(x: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    return x @ weight.T if bias is None else x @ weight.T + bias


def _sum(x: Tensor, dim: int | Sequence[int], keepdim: bool = False) -> Tensor:
    dims = (dim,) if isinstance(dim, int) else tuple(dim)
    shape = _plain(x).sum(dims, keepdim).shape
    terms = x.movedim(dims, tuple(range(len(dims)))).reshape(-1, shape.numel())
    return (torch.ones(1, len(terms)) @ terms).view(shape)


def _softmax(x: Tensor, dim: int) -> Tensor:
    powers: Tensor = (x - reduce(torch.maximum, x.split(1, dim))).exp()
    return powers / powers.sum(dim, keepdim=True)


def _clamp(x: Tensor, min: float | None = None, max: float | None = None) -> Tensor:
    x = x if min is None else _pointwise(machine.MAXIMUM, x, min)
    return x if max is None else _pointwise(machine.MINIMUM, x, max)


def _batch_norm(
    x: Tensor, mean: Tensor, variance: Tensor, weight: Tensor, bias: Tensor, **settings: Any
) -> Tensor:
    return (x - mean) * (weight * (variance + float(settings["eps"])).rsqrt()) + bias


def _index_add(start: Tensor, dim: int, index: Tensor, source: Tensor) -> Tensor:
    """With one row, every id of a list belongs to it."""
    trace = _trace_of(source)
    if (key := trace.each(source)) < 0 or start.shape != source.shape:
        raise Untraceable("index_add, other than of a list's ids")
    return start + trace.emit(machine.TOTAL, source.shape, key=key, a=trace.operand(source))


_OPERATORS: dict[str, Callable[..., Tensor]] = {
    "add": partial(_pointwise, machine.ADD),
    "sub": partial(_pointwise, machine.SUBTRACT),
    "rsub": lambda x, other: _pointwise(machine.SUBTRACT, other, x),
    "mul": partial(_pointwise, machine.MULTIPLY),
    "div": partial(_pointwise, machine.DIVIDE),
    "minimum": partial(_pointwise, machine.MINIMUM),
    "maximum": partial(_pointwise, machine.MAXIMUM),
    "exp": partial(_pointwise, machine.EXP),
    "sigmoid": lambda x: _pointwise(machine.DIVIDE, 1, 1 + (x * -1).exp()),
    "relu": partial(_clamp, min=0),
    "addcmul": lambda x, first, second: x + first * second,
    "clamp": _clamp,
    "matmul": _matmul,
    "bmm": _matmul,
    "linear": _linear,
    "sum": _sum,
    "softmax": _softmax,
    "batch_norm": _batch_norm,
    "index_add": _index_add,
}
_MOVES = {
    "get", "getitem", "chunk", "contiguous", "expand", "flatten", "float", "index_select",
    "movedim", "permute", "reshape", "split", "squeeze", "to", "transpose", "unbind", "unflatten",
    "unsqueeze", "view",
}  # fmt: skip
_JOINS = {"cat", "stack", "where"}
_QUESTIONS = {"dim", "is_contiguous", "len", "new_ones", "new_zeros", "numel", "size"}
