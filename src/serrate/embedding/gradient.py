"""A table's gradient, kept as the ids and output gradients that it is the sum of.

Autograd carries it as it would any tensor. What the engine does with one, which is to add it to
another and to detach it into `.grad`, arrives in `__torch_dispatch__`.
"""

import math
import weakref
from collections import defaultdict
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from functools import cached_property
from itertools import compress, repeat
from operator import attrgetter
from typing import Any, Self, cast

import torch
from torch import Tensor

from serrate.errors import SerrateError
from serrate.kernels import backend_for, reference
from serrate.kernels.memory import addressable, has_memory, refuse_freed
from serrate.kernels.request import Piece, Request, Target
from serrate.kernels.untraced import untraced
from serrate.torch_private import (
    UNSCALE,
    before_data_is_set,
    pytree,
    version_of,
    wrapper_subclass,
)

aten = torch.ops.aten
_DETACH = aten.detach.default
_GRADIENT = attrgetter("gradient")
MOST_PIECES = 64  # past this, accumulation sums what it holds, which bounds its memory


@dataclass(slots=True)
class Contents:
    """What a gradient and its aliases (`.data`, `.detach()`) share."""

    pieces: list[Piece]  # Gradients may share these two lists, so neither is edited in place.
    versions: list[int]  # of each piece's output gradient, when it was handed over
    shard_sum: Callable[[Tensor], Tensor] | None
    in_flight: bool = False  # whether it is on its way from a backward function to `.grad`
    summed: bool = False  # whether the one piece holds distinct rows and their sums
    dense: Tensor | None = None  # if set, the gradient; `pieces` then only say what was touched


class Record:
    """What some lookups owe a collection, which its tables' gradients share until one is used."""

    def __init__(self) -> None:
        # Each has its output's gradient, and that one's version. The list is not edited in place.
        self.lookups: list[tuple[Request, Tensor, int]] = []
        self.gradients: list[RowGradient] = []  # for the next step, while none has left
        self.shares: list[tuple[Record, int]] = []  # each one's `share`

    def close(self) -> None:
        """Leave it to the gradients that are in use, with no cycle to keep it alive after them."""
        self.gradients, self.shares = [], []

    def checked(self) -> list[tuple[Request, Tensor]]:
        _check_versions([(gradient, version) for _, gradient, version in self.lookups])
        return [lookup[:2] for lookup in self.lookups]


def shares_of(gradients: Sequence[Tensor | None]) -> list[tuple[Record, int] | None]:
    return list(map(getattr, gradients, repeat("share"), repeat(None)))


def _check_versions(gradients: Iterable[tuple[Tensor, int]]) -> None:
    for gradient, version in gradients:
        if version_of(gradient) != version:
            raise SerrateError(
                "a gradient passed to backward() was overwritten before step() had used it."
                " Pass a clone, or step first."
            )


def _in_full(name: str) -> Any:
    """A method that builds the full tensor, keeps it as the gradient, and runs on that."""

    def method(self: "RowGradient", *args: Any, **kwargs: Any) -> Any:
        dense = self._stay_dense()._dense_view()
        args = pytree.tree_map_only(RowGradient, RowGradient._dense_view, args)
        result = getattr(dense, name)(*args, **kwargs)
        return self if result is dense else result

    return method


class RowGradient(Tensor):
    """What backward leaves in the `weight.grad` of a table that `serrate.optim` steps.

    It acts as a tensor of the weight's shape. Scaling, clamping, zeroing and norms cost only the
    touched rows, as do `rows_and_values()` and `to_sparse()`. Anything else builds the full tensor.
    """

    share: tuple[Record, int] | None = None  # with its table's place in the record's lookups

    @cached_property
    def contents(self) -> Contents:
        """Whatever is done with a gradient comes here, and takes it out of the shared record."""
        record, place = cast(tuple[Record, int], self.share)
        self.share = None
        record.close()
        pieces = [Piece(request, gradient, place) for request, gradient, _ in record.lookups]
        return Contents(pieces, [version for *_, version in record.lookups], None)

    @staticmethod
    def around(weight: Tensor, contents: Contents) -> "RowGradient":
        # The address is refused to code that goes round the methods below.
        gradient = wrapper_subclass(RowGradient, weight.shape, weight, True)
        gradient.contents = contents
        return gradient

    @staticmethod
    def sharing(weights: Sequence[Tensor], places: Sequence[int]) -> Record:
        """An empty record, with a gradient for each of these weights."""
        record = Record()
        for weight, place in zip(weights, places, strict=True):
            record.gradients.append(wrapper_subclass(RowGradient, weight.shape, weight, True))
            record.shares.append((record, place))
            record.gradients[-1].share = record.shares[-1]
        return record

    @staticmethod
    def of_pieces(weight: Tensor, pieces: list[Piece]) -> "RowGradient":
        """What a backward function returns for `weight`."""
        versions = [version_of(piece.gradient) for piece in pieces]
        return RowGradient.around(weight, Contents(pieces, versions, None, in_flight=True))

    @staticmethod
    def from_rows(weight: Tensor, rows: Tensor, values: Tensor) -> "RowGradient":
        """A gradient of `values[i]` for row `rows[i]`; rows may repeat, and -1 is passed over.

        A backward function may return it, and it adds to a lookup's at the cost of its rows.
        """
        if rows.ndim != 1 or values.shape != (len(rows), *weight.shape[1:]) or weight.ndim != 2:
            raise SerrateError(
                f"rows of shape {tuple(rows.shape)} and values of shape {tuple(values.shape)} are"
                f" no gradient of a table of shape {tuple(weight.shape)}. Give [n] and [n, width]."
            )
        if values.requires_grad and torch.is_grad_enabled():
            raise SerrateError("rows cannot be differentiated again. Return a dense gradient.")
        piece = Piece.from_rows(addressable(rows).clone(), addressable(values).detach())
        return RowGradient.of_pieces(weight, [piece])

    def rows_and_values(self) -> tuple[Tensor, Tensor]:
        """The touched rows in rising order, and each one's gradient as float32."""
        rows, values = self.summed()
        real = rows >= 0
        return rows[real], values[real]

    def pieces(self) -> list[Piece]:
        """The gradient as the kernels take it."""
        if self.share:
            return [Piece(*lookup, self.share[1]) for lookup in self.share[0].checked()]
        contents = self.contents
        _check_versions(zip(map(_GRADIENT, contents.pieces), contents.versions, strict=True))
        if contents.dense is None:
            return contents.pieces
        touched = contents.dense.any(1)
        target = _shape_only(self, contents.pieces)
        (rows,) = backend_for(target.weight.device).touched_rows([target])
        touched[rows[rows >= 0].to(self.device)] = True
        return [Piece.from_rows(touched.nonzero()[:, 0], contents.dense[touched])]

    @untraced
    def summed(self) -> tuple[Tensor, Tensor]:
        """Like `rows_and_values`, but perhaps padded with row -1, so that no device is awaited."""
        contents = self.contents
        if contents.dense is not None:
            (piece,) = self.pieces()
            return piece.request.ids, piece.gradient
        if not contents.summed:
            sum_together([self])
        return contents.pieces[0].request.ids, contents.pieces[0].gradient

    def accumulate(self, other: "RowGradient") -> None:
        mine, theirs = self.contents, other.contents
        if mine.dense is not None or theirs.dense is not None:
            self._stay_dense()._dense_view().add_(other._dense_view())
        elif len(mine.pieces) >= MOST_PIECES:
            self.summed()
        pieces, versions = theirs.pieces, theirs.versions
        if theirs.summed:  # Clipping either would scale those sums in place.
            pieces = [piece._replace(gradient=piece.gradient.clone()) for piece in pieces]
            versions = [version_of(piece.gradient) for piece in pieces]
        mine.pieces, mine.versions = mine.pieces + pieces, mine.versions + versions
        mine.shard_sum, mine.summed = mine.shard_sum or theirs.shard_sum, False

    @untraced
    def to_dense(self, *args: Any, **kwargs: Any) -> Tensor:
        dense = self.contents.dense
        return dense_gradient(self, self.pieces()) if dense is None else dense.clone()

    def to_sparse(self, *args: Any, **kwargs: Any) -> Tensor:
        rows, values = (part.to(self.device) for part in self.rows_and_values())
        return torch.sparse_coo_tensor(
            rows[None], values.to(self.dtype), self.shape, is_coalesced=True, check_invariants=False
        )

    # The next few reach for a tensor's memory without an operator, and this one has none.
    @property
    def data(self) -> Tensor:
        return self.detach()

    @data.setter
    def data(self, value: Tensor) -> None:
        value = as_row_gradient(value, self.contents.shard_sum)
        cast(Any, Tensor.data).__set__(self, value)  # takes over the dtype and device
        self.contents = value.contents

    def share_memory_(self) -> Self:
        return self

    apply_, map_, map2_ = map(_in_full, ("apply_", "map_", "map2_"))
    numpy, __dlpack__ = map(_in_full, ("numpy", "__dlpack__"))
    data_ptr, const_data_ptr = map(_in_full, ("data_ptr", "const_data_ptr"))
    _full_storage = _in_full("untyped_storage")

    def untyped_storage(self) -> Any:
        if torch.compiler.is_compiling():  # It asks only to see which tensors alias.
            return torch.empty(self.shape, dtype=self.dtype, device="meta").untyped_storage()
        return self._full_storage()

    def tolist(self) -> Any:
        return self.to_dense().tolist()

    def __repr__(self) -> str:  # type: ignore[override]
        rows, values = self.rows_and_values()
        return f"RowGradient(size={tuple(self.shape)}, rows={rows}, values={values})"

    def __reduce_ex__(self, protocol: Any) -> Any:
        return self.to_dense().__reduce_ex__(protocol)

    def __deepcopy__(self, memo: Any) -> Tensor:
        return self.to_dense()

    @classmethod
    def __torch_dispatch__(  # type: ignore[override]
        cls, op: Any, types: Any, args: Sequence[Any] = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        if op is _DETACH and args[0].contents.in_flight and not args[0].requires_grad:
            args[0].contents.in_flight = False
            return args[0]  # This is every table's way into `.grad`, so it makes no second tensor.
        return _dispatch(op, args, kwargs or {})

    def _stay_dense(self) -> Self:
        self.contents.dense = self._dense_view()
        return self

    def _dense_view(self) -> Tensor:
        return self.to_dense() if self.contents.dense is None else self.contents.dense


def as_row_gradient(
    gradient: Tensor, shard_sum: Callable[[Tensor], Tensor] | None = None
) -> RowGradient:
    """Wrap another kind of gradient. A dense one, as a penalty gives, touches its non-zero rows."""
    if isinstance(gradient, RowGradient):
        wrapped = gradient
    elif gradient.is_sparse and gradient.sparse_dim() == gradient.dense_dim() == 1:
        sparse = gradient.detach().coalesce()
        wrapped = RowGradient.from_rows(gradient, sparse.indices()[0], sparse.values().clone())
    else:
        dense = addressable(gradient).detach()
        wrapped = RowGradient.around(gradient, Contents([], [], None, dense=dense))
    wrapped.contents.shard_sum = shard_sum or wrapped.contents.shard_sum
    return wrapped


@untraced
def sum_together(gradients: Iterable[Tensor]) -> None:
    """Do what `summed()` will need of each `RowGradient`, in one launch for each device."""
    by_device = defaultdict(list)
    for gradient in gradients:
        if isinstance(gradient, RowGradient):
            contents = gradient.contents
            if contents.dense is None and not contents.summed:
                target = _shape_only(gradient, gradient.pieces())
                by_device[target.weight.device].append((contents, target))
    for device, pairs in by_device.items():
        found = backend_for(device).sum_rows([target for _, target in pairs])
        for (contents, _), sums in zip(pairs, found, strict=True):
            contents.pieces, contents.summed = [Piece.from_rows(*sums)], True
            contents.versions = [version_of(contents.pieces[0].gradient)]


def dense_gradient(weight: Tensor, pieces: Sequence[Piece]) -> Tensor:
    rows, values = _sum_rows(weight, pieces)
    if rows.is_cpu and len(rows) == len(weight):  # Every row is there, as only cards pad.
        return values.to(weight.dtype)
    rows, values = rows.to(weight.device), values.to(weight.device)
    dense = torch.zeros(weight.shape, dtype=weight.dtype, device=weight.device)
    # Padding rows hold zeros, so adding them to row 0 changes nothing.
    return dense.index_add_(0, rows.clamp(min=0), values.to(weight.dtype)) if len(dense) else dense


def differentiate_plainly(
    weights: Sequence[Tensor], request: Request, gradient: Tensor, wanted: Sequence[bool]
) -> list[Tensor | None]:
    """The `wanted` gradients of the id weights and of each table, by torch's own formulas.

    They are dense, and can be batched and differentiated again.
    """
    again = torch.is_grad_enabled()
    refuse_freed(*weights)
    with torch.enable_grad():  # Through views, so that the weights' own hooks do not run here.
        inputs: list[Any] = [t if t is None else t.view_as(t) for t in (request.weights, *weights)]
        skipped = request.ids.new_zeros(())
        output = reference.lookup(inputs[1:], request._replace(weights=inputs[0]), skipped)
    if not output.requires_grad:
        return [None] * len(wanted)
    asked = list(compress(inputs, wanted))
    found = iter(torch.autograd.grad(output, asked, gradient, None, again, allow_unused=True))
    return [next(found) if want else None for want in wanted]


def _sum_rows(weight: Tensor, pieces: Sequence[Piece]) -> tuple[Tensor, Tensor]:
    target = _shape_only(weight, pieces)
    return backend_for(target.weight.device).sum_rows([target])[0]


def _shape_only(weight: Tensor, pieces: Sequence[Piece]) -> Target:
    # A cached table's weight stays on the host, while its pieces are on the compute device.
    device = pieces[0].gradient.device if pieces else weight.device
    return Target(torch.empty((), device=device).expand(weight.shape), pieces)


def _lend_memory(target: Tensor, source: Tensor) -> None:
    if isinstance(source, RowGradient) and not isinstance(target, RowGradient):
        cast(Any, Tensor.data).__set__(source, source._stay_dense()._dense_view())


before_data_is_set(_lend_memory)


@untraced
def _dispatch(op: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
    if op in _SHORTCUTS and (result := _SHORTCUTS[op](op, *args, **kwargs)) is not None:
        return result
    if op is UNSCALE:
        return _edit_values(op, args[0], *args[1:])
    if torch.Tag.inplace_view in op.tags and op is not aten.detach_.default:
        raise SerrateError(f"a table's gradient has no memory for {op}. Use its to_dense().")

    # What an op writes to or views must last; what it only reads need not. Outside aten, as in
    # all_reduce, any argument may be written to.
    first = op.is_view or op.overloadpacket.__name__.endswith("_")
    lasting = args[: int(first)] if op.namespace == "aten" else args
    pytree.tree_map_only(RowGradient, RowGradient._stay_dense, (lasting, kwargs))
    args, kwargs = pytree.tree_map_only(RowGradient, RowGradient._dense_view, (args, kwargs))
    return op(*args, **kwargs)


def _edit_values(op: Any, gradients: Sequence[Tensor], *args: Any, **kwargs: Any) -> None:
    """Run an in-place op on a list, which leaves zeros as they are, over touched rows alone."""
    lazy = [g for g in gradients if isinstance(g, RowGradient)]
    op([_values(g) if isinstance(g, RowGradient) else g for g in gradients], *args, **kwargs)
    for gradient in lazy:
        gradient.contents.versions = [version_of(p.gradient) for p in gradient.contents.pieces]


def _values(gradient: RowGradient) -> Tensor:
    return gradient.summed()[1] if gradient.contents.dense is None else gradient.contents.dense


def _alias(op: Any, gradient: RowGradient) -> Tensor:
    return RowGradient.around(gradient, gradient.contents)


def _add(op: Any, one: Any, other: Any, alpha: float = 1) -> Tensor | None:
    """The engine's sum of two gradients of one table. Anyone else's is an ordinary tensor."""
    flying = any(isinstance(g, RowGradient) and g.contents.in_flight for g in (one, other))
    if not (flying and alpha == 1 and _alike(one, other)):
        return None
    total = RowGradient.of_pieces(one, [])
    for gradient in (one, other):
        total.accumulate(as_row_gradient(gradient))
    return total


def _add_in_place(op: Any, gradient: Tensor, other: Any, alpha: float = 1) -> Tensor | None:
    if not (isinstance(gradient, RowGradient) and alpha == 1 and _alike(gradient, other)):
        return None
    gradient.accumulate(as_row_gradient(other))
    return gradient


def _alike(*gradients: Any) -> bool:
    if not all(isinstance(gradient, Tensor) for gradient in gradients):
        return False
    known = all(isinstance(g, RowGradient) or g.is_sparse or has_memory(g) for g in gradients)
    return known and len({(g.shape, g.dtype, g.device, g.requires_grad) for g in gradients}) == 1


def _zero(op: Any, gradient: RowGradient) -> Tensor:
    contents = gradient.contents
    contents.pieces, contents.versions, contents.summed = [], [], False
    if contents.dense is not None:  # It is let go, unless someone still has a view of it.
        kept, start = weakref.ref(contents.dense.untyped_storage()), contents.dense.storage_offset()
        contents.dense = None
        if (storage := kept()) is not None:
            empty = torch.empty(0, dtype=gradient.dtype, device=gradient.device)
            contents.dense = empty.set_(storage, start, gradient.shape, gradient.stride()).zero_()
    return gradient


def _scale(op: Any, gradient: Tensor, *args: Any, **kwargs: Any) -> Tensor | None:
    if not isinstance(gradient, RowGradient) or any(getattr(a, "ndim", 0) for a in args):
        return None
    device = _values(gradient).device
    args = tuple(a.to(device) if isinstance(a, Tensor) else a for a in args)
    _edit_values(lambda values: op(values[0], *args, **kwargs), [gradient])
    return gradient


def _clamp(op: Any, gradient: RowGradient, low: Any = None, high: Any = None) -> Tensor | None:
    return _scale(op, gradient, low, high) if (low or 0) <= 0 <= (high or 0) else None


def _norm(
    op: Any, gradient: RowGradient, order: float = 2, dim: Any = None, *args: Any, **kwargs: Any
) -> Tensor | None:
    if dim is not None or order <= 0:
        return None
    values, shard_sum = _values(gradient), gradient.contents.shard_sum
    norm: Tensor = op(
        values if len(values) else values.new_zeros(1, 1), order, dim, *args, **kwargs
    )
    if shard_sum is None:
        return norm
    if math.isinf(order):
        raise SerrateError("a sharded table's gradient has no infinity norm. Clip by the 2-norm.")
    return shard_sum(norm**order) ** (1 / order)


# Each gives None where its shortcut does not hold.
_SHORTCUTS: dict[Any, Callable[..., Tensor | None]] = {
    aten.detach.default: _alias,
    aten.alias.default: _alias,
    aten.add.Tensor: _add,
    aten.add_.Tensor: _add_in_place,
    aten.zero_.default: _zero,
    aten.mul_.Tensor: _scale,
    aten.mul_.Scalar: _scale,
    aten.div_.Tensor: _scale,
    aten.div_.Scalar: _scale,
    aten.neg_.default: _scale,
    aten.nan_to_num_.default: _scale,
    aten.clamp_.default: _clamp,
    aten.linalg_vector_norm.default: _norm,
}
