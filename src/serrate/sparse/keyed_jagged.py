"""All the ragged features of a batch, in one set of tensors."""

from __future__ import annotations

from bisect import bisect_right
from collections.abc import Mapping, Sequence
from contextlib import suppress
from itertools import accumulate, pairwise
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor

from serrate.errors import SerrateError
from serrate.sparse.bags import Bags, Rows, counting_edits, row_numbers
from serrate.sparse.bundle import Device, describe
from serrate.sparse.jagged import JaggedTensor, join_bags
from serrate.sparse.keyed import by_key, position_of, positions_in

if TYPE_CHECKING:
    from tensordict import TensorDict

Strides = Sequence[Sequence[int]] | Tensor
Inverse = tuple[Sequence[str], Tensor]


class KeyedJaggedTensor(Bags):
    """Bags laid out key by key: key `f` in row `b` of `B` has `lengths[f * B + b]` values.

        row     0       1      2
        "a"     [1, 2]  []     [3]          values  [1, 2, 3, 4, 5, 6]
        "b"     [4]     [5]    [6]          lengths [2, 0, 1, 1, 1, 1]

    With `stride_per_key_per_rank`, each key has its own number of bags, the sum of its entry.
    `inverse_indices`, a pair of keys and a `[keys, B]` tensor, then says which bag each row uses.

    Building one checks only sizes. `length_per_key` or `offset_per_key`, if known, saves a wait
    for the device later; the other arguments after the strides are accepted and worked out anew.
    """

    _tensor_names = ("_values", "_weights", "_lengths", "_offsets", "_inverse")
    _static_names = ("_keys", "_strides", "_inverse_keys", "_keyless_stride")

    def __init__(
        self,
        keys: Sequence[str],
        values: Tensor,
        weights: Tensor | None = None,
        lengths: Tensor | None = None,
        offsets: Tensor | None = None,
        stride: int | None = None,
        stride_per_key_per_rank: Strides | None = None,
        stride_per_key: Sequence[int] | None = None,
        length_per_key: Sequence[int] | None = None,
        lengths_offset_per_key: Sequence[int] | None = None,
        offset_per_key: Sequence[int] | None = None,
        index_per_key: Mapping[str, int] | None = None,
        jt_dict: Mapping[str, JaggedTensor] | None = None,
        inverse_indices: Inverse | None = None,
    ) -> None:
        if isinstance(keys, str):
            raise SerrateError(f"keys must be a list of names. Pass [{keys!r}].")
        if not keys and lengths is None and offsets is None:
            lengths = values.new_zeros(0, dtype=torch.int32)
        super().__init__(values, weights, lengths, offsets)
        self._keys = list(keys)
        self._strides: list[list[int]] | None = None
        if stride_per_key_per_rank is None and stride_per_key and len(set(stride_per_key)) > 1:
            stride_per_key_per_rank = [[size] for size in stride_per_key]
        if stride_per_key_per_rank is not None:
            self._strides = [[int(size) for size in sizes] for sizes in stride_per_key_per_rank]
        # A stride that the layout does not imply. The name is part of what is stored.
        self._keyless_stride = 0 if keys and self._strides is None else stride or 0
        self._inverse_keys = None if inverse_indices is None else list(inverse_indices[0])
        self._inverse = None if inverse_indices is None else inverse_indices[1]
        if not torch.compiler.is_compiling():
            self._check_keys(stride)
            if length_per_key is not None:
                offset_per_key = [0, *accumulate(length_per_key)]
            if offset_per_key is not None:
                self._known()["offset_per_key"] = self._checked_bounds(list(offset_per_key))

    @staticmethod
    def from_lengths_sync(
        keys: Sequence[str],
        values: Tensor,
        lengths: Tensor,
        weights: Tensor | None = None,
        stride: int | None = None,
        stride_per_key_per_rank: Strides | None = None,
        inverse_indices: Inverse | None = None,
    ) -> KeyedJaggedTensor:
        return KeyedJaggedTensor(
            keys, values, weights, lengths, None, stride, stride_per_key_per_rank,
            inverse_indices=inverse_indices,
        ).sync()  # fmt: skip

    @staticmethod
    def from_offsets_sync(
        keys: Sequence[str],
        values: Tensor,
        offsets: Tensor,
        weights: Tensor | None = None,
        stride: int | None = None,
        stride_per_key_per_rank: Strides | None = None,
        inverse_indices: Inverse | None = None,
    ) -> KeyedJaggedTensor:
        return KeyedJaggedTensor(
            keys, values, weights, None, offsets, stride, stride_per_key_per_rank,
            inverse_indices=inverse_indices,
        ).sync()  # fmt: skip

    @staticmethod
    def from_jt_dict(jt_dict: Mapping[str, JaggedTensor]) -> KeyedJaggedTensor:
        """Join features. If only some have weights, the others' values weigh 1."""
        return from_features(list(jt_dict), [[feature] for feature in jt_dict.values()])

    @staticmethod
    def from_rows(rows: Sequence[Mapping[str, Any]]) -> KeyedJaggedTensor:
        """Collate one dictionary a row, each value an id or a list of ids. Absent means empty.

        >>> KeyedJaggedTensor.from_rows([{"a": 1}, {}, {"a": [7, 8]}])
        KeyedJaggedTensor({'a': [[1], [], [7, 8]]})
        """
        keys = list(dict.fromkeys(key for row in rows for key in row))
        bags = [() if row.get(key) is None else row[key] for key in keys for row in rows]
        try:
            joined = JaggedTensor.from_dense([torch.as_tensor(bag).reshape(-1) for bag in bags])
        except (TypeError, ValueError) as error:
            raise SerrateError(
                f"each value must be an id that fits int64, or a list of them: {error}."
            ) from error
        values = joined.values() if joined.values().numel() else joined.values().long()
        return KeyedJaggedTensor(keys, values, None, joined.lengths(), stride=len(rows))

    @staticmethod
    def concat(kjt_list: Sequence[KeyedJaggedTensor]) -> KeyedJaggedTensor:
        """Join keys: the features of one batch, one after another. To join rows, use `collate`."""
        if any(kjt._inverse is not None for kjt in kjt_list):
            kjt_list = [kjt.expanded() for kjt in kjt_list]
        strides = None
        if any(kjt.variable_stride_per_key() for kjt in kjt_list):
            strides = [
                sizes
                for kjt in kjt_list
                for sizes in kjt._strides or [[kjt.stride()]] * len(kjt._keys)
            ]
        elif len({kjt.stride() for kjt in kjt_list if kjt._keys}) > 1:
            raise SerrateError(
                f"concat joins the keys of one batch, but the batch sizes are"
                f" {[kjt.stride() for kjt in kjt_list]}. To join rows, use collate."
            )
        return KeyedJaggedTensor(
            [key for kjt in kjt_list for key in kjt._keys],
            *join_bags(kjt_list),
            stride_per_key_per_rank=strides,
        )

    @staticmethod
    def collate(kjt_list: Sequence[KeyedJaggedTensor]) -> KeyedJaggedTensor:
        """Join rows: batches with the same keys, in the first one's order of keys."""
        if not kjt_list:
            raise SerrateError("there is nothing to join. Pass at least one KeyedJaggedTensor.")
        keys = kjt_list[0].keys()
        for other in kjt_list:
            if sorted(other.keys()) != sorted(keys):
                raise SerrateError(f"batches must have the same keys: {keys} and {other.keys()}.")
        batches = [kjt.expanded().select_keys(keys) for kjt in kjt_list]
        return from_features(
            keys,
            list(zip(*[batch._features() for batch in batches], strict=True)),
            sum(batch.row_count() for batch in batches),
            any(batch.variable_stride_per_key() for batch in batches),
        )

    @staticmethod
    def empty(
        is_weighted: bool = False,
        device: Device | None = None,
        values_dtype: torch.dtype | None = None,
        weights_dtype: torch.dtype | None = None,
        lengths_dtype: torch.dtype = torch.int32,
    ) -> KeyedJaggedTensor:
        none = JaggedTensor.empty(is_weighted, device, values_dtype, weights_dtype, lengths_dtype)
        return KeyedJaggedTensor([], none.values(), none.weights_or_none(), none.lengths())

    @staticmethod
    def empty_like(kjt: KeyedJaggedTensor, device: Device | None = None) -> KeyedJaggedTensor:
        """No keys and the same stride; or, given a device, unwritten tensors to `copy_` into."""
        if device is None:
            return kjt.permute([])
        return kjt._map(lambda part: torch.empty_like(part, device=device))

    def keys(self) -> list[str]:
        return self._keys

    def index_per_key(self) -> dict[str, int]:
        return by_key(self._keys, range(len(self._keys)))

    def stride(self) -> int:
        """The batch size. With one a key it is, as in TorchRec, the `stride` that was given (which
        `split` and `permute` pass on), or else that of `inverse_indices`, or else the largest.
        """
        if self._keyless_stride or not self._keys:
            return self._keyless_stride
        return self._bag_count() // len(self._keys) if self._strides is None else self.row_count()

    def row_count(self) -> int:
        """The rows that a pooled lookup gives: those of `inverse_indices`, or one for each bag."""
        if self._inverse is not None:
            return self._inverse.shape[1]
        return max(self.stride_per_key()) if self._keys else self._keyless_stride

    def stride_per_key(self) -> list[int]:
        if self._strides is not None:
            return [sum(sizes) for sizes in self._strides]
        return [self._bag_count() // max(len(self._keys), 1)] * len(self._keys)

    def stride_per_key_per_rank(self) -> list[list[int]]:
        return self._strides or []

    def variable_stride_per_key(self) -> bool:
        return self._strides is not None

    def inverse_indices(self) -> tuple[list[str], Tensor]:
        inverse = self.inverse_indices_or_none()
        if inverse is None:
            raise SerrateError(
                "this KeyedJaggedTensor has no inverse_indices. Pass (keys, indices), where"
                " indices[f, b] is the bag of key f that row b uses."
            )
        return inverse

    def inverse_indices_or_none(self) -> tuple[list[str], Tensor] | None:
        if self._inverse is None or self._inverse_keys is None:
            return None
        return self._inverse_keys, self._inverse

    def lengths_offset_per_key(self) -> list[int]:
        """Where each key's bags start in `lengths()`, and then their number."""
        return [0, *accumulate(self.stride_per_key())]

    def offset_per_key(self) -> list[int]:
        """Where each key's values start, and then their number. The first call reads the device."""
        return self._remember("offset_per_key", self._read_offset_per_key)

    def offset_per_key_or_none(self) -> list[int] | None:
        return self._known().get("offset_per_key")

    def length_per_key(self) -> list[int]:
        return [end - start for start, end in pairwise(self.offset_per_key())]

    def length_per_key_or_none(self) -> list[int] | None:
        return None if self.offset_per_key_or_none() is None else self.length_per_key()

    def sync(self) -> KeyedJaggedTensor:
        """Read the keys' sizes now, so that nothing waits for the device later."""
        if not torch.compiler.is_compiling():
            self.offset_per_key()
        return self

    def unsync(self) -> KeyedJaggedTensor:
        self._known().pop("offset_per_key", None)
        return self

    def flatten_lengths(self) -> KeyedJaggedTensor:
        """Lengths are flattened on the way in, so there is nothing left to do."""
        return self

    def __getitem__(self, key: str) -> JaggedTensor:
        return self._features([position_of(key, self._keys)])[0]

    def to_dict(self, compute_offsets: bool = True) -> dict[str, JaggedTensor]:
        """Views of each key's bags. Without `compute_offsets`, offsets wait until asked for."""
        features = self._features()
        for feature in features if compute_offsets else ():
            feature._offsets = feature.offsets()
        return by_key(self._keys, features)

    def to_tensordict(self) -> TensorDict:
        """One nested tensor a key; with weights, a pair of them named `ids` and `weights`."""
        from serrate.sparse.tensor_dict import kjt_to_td

        return kjt_to_td(self)

    def permute(
        self, indices: Sequence[int], indices_tensor: Tensor | None = None
    ) -> KeyedJaggedTensor:
        """Reorder the keys; an index may be repeated or left out.

        >>> kjt = KeyedJaggedTensor(["a", "b"], tensor([1, 2, 3]), lengths=tensor([2, 1]))
        >>> kjt.permute([1, 0]).values()
        tensor([3, 1, 2])
        """
        count = len(self._keys)
        if not all(0 <= index < count for index in indices):
            raise SerrateError(f"cannot permute {count} keys by {list(indices)}: out of range.")

        def picked(tensor: Tensor, sizes: list[int]) -> Tensor:
            parts = tensor.split(sizes) if indices else ()
            return torch.cat([tensor[:0], *[parts[index] for index in indices]])

        sizes = self.length_per_key()
        return self._with_keys(
            indices,
            picked(self._values, sizes),
            None if self._weights is None else picked(self._weights, sizes),
            picked(self.checked_lengths(), self.stride_per_key()),
        )

    def select_keys(self, keys: Sequence[str]) -> KeyedJaggedTensor:
        """`permute` by name. It costs nothing if the keys are already those."""
        if list(keys) == self._keys:
            return self
        return self.permute(positions_in(self._keys, keys))

    def split(self, segments: Sequence[int]) -> list[KeyedJaggedTensor]:
        """Views of runs of keys: `[2, 1]` gives the first two, then the third."""
        if any(size < 0 for size in segments) or sum(segments) > len(self._keys):
            raise SerrateError(f"cannot split {len(self._keys)} keys into runs of {segments}.")
        runs = list(pairwise([0, *accumulate(segments)]))
        return [
            self._with_keys(range(*run), *part)
            for run, part in zip(runs, self._runs(runs), strict=True)
        ]

    def select_rows(self, rows: Rows) -> KeyedJaggedTensor:
        """The rows picked by indices (which may repeat), a mask or a slice, for every key."""
        picked = row_numbers(rows, self.row_count(), self.device())
        if self._inverse is not None:
            names, inverse = self.inverse_indices()
            bags = inverse[positions_in(names, self._keys)][:, picked]
        elif self._strides is None or len(set(self.stride_per_key())) <= 1:
            bags = picked
        else:
            raise SerrateError(
                f"the keys have different batch sizes, {self.stride_per_key()}, and so no rows in"
                " common. Pass inverse_indices."
            )
        starts = torch.tensor(self.lengths_offset_per_key()[:-1], device=picked.device).long()
        parts = self._take((starts.unsqueeze(1) + bags).reshape(-1))
        return KeyedJaggedTensor(self._keys, *parts, stride=picked.shape[0])

    def expanded(self) -> KeyedJaggedTensor:
        """With `inverse_indices` applied, so that every key has a bag for each row."""
        return self if self._inverse is None else self.select_rows(slice(None))

    def with_values(self, values: Tensor) -> KeyedJaggedTensor:
        """The same bags holding as many other values, such as the rows that raw ids map to."""
        other = self._map(lambda part: part)
        other._values, other._memo = values, self._memo
        return other

    def reweighted(self, factors: Mapping[str, Tensor]) -> KeyedJaggedTensor:
        """With these keys' weights multiplied by a factor for each value. No weight counts as 1."""
        parts = [torch.ones(size, device=self.device()) for size in self.length_per_key()]
        for key, factor in factors.items():
            parts[position_of(key, self._keys)] = factor
        other, joined = self.with_values(self._values), torch.cat(parts)
        other._weights = joined if self._weights is None else self._weights * joined
        return other

    def to(
        self, device: Device, non_blocking: bool = False, dtype: torch.dtype | None = None
    ) -> KeyedJaggedTensor:
        """Move to a device. `dtype` applies to the weights alone."""
        with counting_edits():
            moved = super().to(device, non_blocking)
        if moved is self and dtype is not None:
            moved = self.with_values(self._values)
        if self._values.is_cpu and not moved._values.is_cpu:
            with suppress(SerrateError):  # Here this costs no wait. A fault is raised at lookup.
                self.sync().require_valid()
        moved = self._synced_like(moved)
        if dtype is not None and moved._weights is not None:
            moved._weights = moved._weights.to(dtype)
        return moved

    def clone(self) -> KeyedJaggedTensor:
        return self._synced_like(super().clone())

    def pin_memory(self) -> KeyedJaggedTensor:
        return self._synced_like(super().pin_memory())

    def copy_(self, kjt: KeyedJaggedTensor, non_blocking: bool = False) -> KeyedJaggedTensor:
        if kjt.keys() != self._keys or kjt.stride_per_key() != self.stride_per_key():
            raise SerrateError("copy_ needs the same keys and batch sizes on both sides.")
        if self._inverse is not None:
            self._inverse.copy_(kjt.inverse_indices()[1], non_blocking)
        return kjt._synced_like(self._overwrite(kjt, non_blocking))

    def validate(self) -> KeyedJaggedTensor:
        if super().validate()._layout().is_meta:
            return self
        if (bounds := self.offset_per_key_or_none()) is not None:
            found = self.offsets()[self.lengths_offset_per_key()].tolist()
            if found != bounds:
                raise SerrateError(
                    f"each key's lengths must add up to its values, but they start the keys at"
                    f" {found} and the values start at {bounds}. Check length_per_key."
                )
        if self._inverse is not None:
            names, inverse = self.inverse_indices()
            for key, stride in zip(self._keys, self.stride_per_key(), strict=True):
                bags = inverse[position_of(key, names)]
                if (outside := bags[(bags < 0) | (bags >= stride)]).numel():
                    raise SerrateError(
                        f"inverse_indices names bag {int(outside[0])} of key {key!r}, which has"
                        f" bags 0 to {stride - 1}."
                    )
        return self

    def __repr__(self) -> str:
        try:
            features = zip(self._keys, self._features(), strict=True)
        except (SerrateError, RuntimeError):  # A broken layout, or no data to read.
            return f"KeyedJaggedTensor({self._keys}, values={self._values}, ...)"
        contents = ", ".join(f"{key!r}: {bags._contents()}" for key, bags in features)
        return f"KeyedJaggedTensor({{{contents}}})"

    def _check_keys(self, stride: int | None) -> None:
        keys, bags = len(self._keys), self._bag_count()
        if self._strides is not None:
            sizes = self.stride_per_key()
            if len(sizes) != keys or sum(sizes) != bags or min(sizes, default=0) < 0:
                raise SerrateError(
                    "stride_per_key_per_rank must give each key its number of bags, but it gives"
                    f" {sizes} for {keys} keys and {bags} bags."
                )
        elif bags % keys if keys else bags:
            raise SerrateError(
                f"every key needs one length a row, but {bags} lengths ({bags + 1} offsets) do not"
                f" divide among {keys} keys. For a batch size a key, pass stride_per_key_per_rank."
            )
        elif stride is not None and self._inverse is None and stride * keys != bags:
            raise SerrateError(
                f"{keys} keys with stride {stride} need {stride * keys} lengths, not {bags}."
            )
        if self._inverse is not None:
            names, inverse = self.inverse_indices()
            if inverse.dim() != 2 or len(inverse) != len(names) or inverse.is_floating_point():
                raise SerrateError(
                    f"inverse_indices must be integers of shape [{len(names)}, batch size], a row"
                    f" for each of its keys, but is {describe(inverse)}."
                )

    def _checked_bounds(self, bounds: list[int]) -> list[int]:
        """An unpooled lookup reads the ids between these with no further check."""
        keys, count = len(self._keys), self._values.shape[0]
        if len(bounds) != keys + 1 or bounds != sorted(bounds) or bounds[0] or bounds[-1] != count:
            raise SerrateError(
                f"length_per_key or offset_per_key must share {count} values among {keys} keys, but"
                f" gives the offsets {bounds}. Leave it out, and it is worked out."
            )
        return bounds

    def _name_bag(self, bag: int) -> str:
        starts = self.lengths_offset_per_key()
        index = bisect_right(starts, bag) - 1
        return f"row {bag - starts[index]} of key {self._keys[index]!r}"

    def _read_offset_per_key(self) -> list[int]:
        offsets, stride = self.offsets(), self._bag_count() // max(len(self._keys), 1)
        if torch.compiler.is_compiling():
            return torch.stack([offsets[bag] for bag in self.lengths_offset_per_key()]).tolist()
        if offsets.is_meta:  # The values are shared evenly, as in TorchRec.
            share, rest = divmod(len(self._values), max(len(self._keys), 1))
            return [0, *(rest + share * (key + 1) for key in range(len(self._keys)))]
        even = self._strides is None and stride > 0
        bounds = (offsets[::stride] if even else offsets[self.lengths_offset_per_key()]).tolist()
        if bounds[0] != 0 or bounds[-1] != len(self._values) or bounds != sorted(bounds):
            self.validate()
        return bounds

    def _synced_like(self, other: KeyedJaggedTensor) -> KeyedJaggedTensor:
        known = self._known()
        other._known().update({n: known[n] for n in ("offset_per_key", "valid") if n in known})
        return other

    def _runs(self, runs: Sequence[tuple[int, int]]) -> list[tuple[Tensor, Tensor | None, Tensor]]:
        """Views of the values, weights and lengths of the keys from each first up to its last."""
        bounds, bags = self.offset_per_key(), self.lengths_offset_per_key()
        spans = [(slice(bounds[a], bounds[b]), slice(bags[a], bags[b])) for a, b in runs]
        values, weights, lengths = self._values, self._weights, self.checked_lengths()
        return [(values[v], None if weights is None else weights[v], lengths[b]) for v, b in spans]

    def _features(self, indices: Sequence[int] | None = None) -> list[JaggedTensor]:
        indices = range(len(self._keys)) if indices is None else indices
        return [JaggedTensor(*run) for run in self._runs([(i, i + 1) for i in indices])]

    def _with_keys(
        self, indices: Sequence[int], values: Tensor, weights: Tensor | None, lengths: Tensor
    ) -> KeyedJaggedTensor:
        sizes = self.length_per_key()
        return KeyedJaggedTensor(
            [self._keys[index] for index in indices],
            values,
            weights,
            lengths,
            stride=None if indices and self._strides is None else self.stride(),
            stride_per_key_per_rank=self._strides and [self._strides[index] for index in indices],
            length_per_key=[sizes[index] for index in indices],
            inverse_indices=self.inverse_indices_or_none(),
        )


def from_features(
    keys: Sequence[str],
    features: Sequence[Sequence[JaggedTensor]],
    stride: int = 0,
    variable: bool = False,
) -> KeyedJaggedTensor:
    """Join each key's runs of bags. `stride` is kept only if there are no keys to tell it."""
    strides = [sum(run._bag_count() for run in feature) for feature in features]
    variable = variable or any(size != strides[0] for size in strides)
    return KeyedJaggedTensor(
        keys,
        *join_bags([run for feature in features for run in feature]),
        stride=None if keys else stride,
        stride_per_key_per_rank=[[size] for size in strides] if variable else None,
        length_per_key=[sum(run._values.shape[0] for run in feature) for feature in features],
    )
