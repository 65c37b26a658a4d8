"""Values cut into bags by lengths or offsets: the layout under both jagged types."""

from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager, nullcontext
from typing import Any, Self, TypeVar, cast

import torch
from torch import Tensor

from serrate.errors import SerrateError
from serrate.kernels import host_kernels
from serrate.kernels.dispatch import is_eager
from serrate.kernels.memory import Unaddressable
from serrate.kernels.positions import positions_of as positions_of
from serrate.kernels.positions import row_of_each as row_of_each
from serrate.sparse.bundle import Bundle, describe
from serrate.torch_private import version_of

T = TypeVar("T")
Rows = Tensor | Sequence[int] | slice


class Bags(Bundle):
    """Bag `i` is `values[offsets[i]:offsets[i + 1]]`, and holds `lengths[i]` values.

    Either of lengths and offsets may be left out, and is then worked out on first use.
    """

    _memo: tuple[object, dict[str, Any]] | None = None

    def __init__(
        self,
        values: Tensor,
        weights: Tensor | None = None,
        lengths: Tensor | None = None,
        offsets: Tensor | None = None,
    ) -> None:
        self._values = values
        self._weights = weights
        self._lengths = None if lengths is None else _integers(lengths, "lengths")
        self._offsets = None if offsets is None else _integers(offsets, "offsets")
        if self._offsets is not None and not self._offsets.shape[0] and not values.numel():
            self._offsets = self._offsets.new_zeros(1)  # TorchRec spells "no bags" both ways.
        if lengths is None and offsets is None:
            raise SerrateError(f"a {type(self).__name__} needs lengths or offsets. Pass either.")
        if not torch.compiler.is_compiling():  # There, comparing sizes would fix them.
            self._check_sizes()

    def values(self) -> Tensor:
        return self._values

    def weights(self) -> Tensor:
        if self._weights is None:
            raise SerrateError(
                f"this {type(self).__name__} has no weights. Build it with weights=, one a value."
            )
        return self._weights

    def weights_or_none(self) -> Tensor | None:
        return self._weights

    def lengths(self) -> Tensor:
        if self._lengths is not None:
            return self._lengths
        return self._derive(Tensor.diff)

    def lengths_or_none(self) -> Tensor | None:
        """The lengths, if they were given."""
        return self._lengths

    def offsets(self) -> Tensor:
        if self._offsets is not None:
            return self._offsets
        return self._derive(offsets_of)

    def offsets_or_none(self) -> Tensor | None:
        """The offsets, if they were given."""
        return self._offsets

    def checked_offsets(self) -> Tensor:
        """The offsets for a kernel, which checks all but that the lengths say the same."""
        lengths, given = self._lengths, self._offsets
        if type(lengths) is Tensor and is_eager() and (kernels := host_kernels(lengths)):
            known = self._known()
            try:
                if given is None and "derived" not in known:
                    return self._derive(kernels.offsets_of)
                if given is not None and (known.get("agree") or kernels.agree(lengths, given)):
                    known["agree"] = True
                    return given
            except Unaddressable:
                pass
        offsets = self.offsets()
        if self._may_disagree():
            if torch.compiler.is_compiling():  # A graph cannot raise, but its kernel can.
                return offsets.where((offsets.diff() == self.lengths()).all(), -1)
            self.require_valid()
        return offsets

    def checked_lengths(self) -> Tensor:
        """The lengths for new bags, which will have no offsets to contradict them."""
        if self._may_disagree():
            self.require_valid()
        return self.lengths()

    def device(self) -> torch.device:
        return self._values.device

    def validate(self) -> Self:
        """Check the rules that take a pass over the data, and raise at the first that is broken."""
        self._check_sizes()
        if self._layout().is_meta:
            return self
        lengths, offsets, count = self.lengths(), self.offsets(), len(self._values)
        shortest, longest = map(int, lengths.aminmax()) if len(lengths) else (0, 0)
        if shortest < 0:
            bag = int((lengths < 0).nonzero()[0])
            rule = "lengths must not be negative"
            if self._lengths is None:
                rule = "offsets must never decrease"
            raise SerrateError(f"{rule}, but {self._name_bag(bag)} has length {int(lengths[bag])}.")
        if self._offsets is not None and offsets[0] != 0:
            raise SerrateError(f"offsets must start at 0, but start at {int(offsets[0])}.")
        if self._may_disagree() and not offsets.diff().long().equal(lengths.long()):
            edited = self._derived_was_edited()
            fix = "Edit only the one that was passed" if edited else "Pass only one of them"
            raise SerrateError(f"lengths must be the differences of offsets. {fix}.")
        if int(offsets[-1]) != count or longest > count:
            rule = "offsets must end at" if self._lengths is None else "lengths must add up to"
            raise SerrateError(
                f"{rule} the number of values, {count}, but reach {sum(lengths.tolist())}."
            )
        return self

    def require_valid(self) -> None:
        """`validate()`, unless that has passed since the layout was last edited."""
        if self._derived_was_edited():
            self.validate()
        elif not torch.compiler.is_compiling():
            self._remember("valid", lambda: self.validate() is self)

    def _overwrite(self, source: Self, non_blocking: bool) -> Self:
        self._values.copy_(source.values(), non_blocking)
        if self._weights is not None:
            self._weights.copy_(source.weights(), non_blocking)
        if self._lengths is not None:
            self._lengths.copy_(source.lengths(), non_blocking)
        if self._offsets is not None:
            self._offsets.copy_(source.offsets(), non_blocking)
        self._memo = None
        return self

    def __getstate__(self) -> dict[str, Any]:
        return {**self.__dict__, "_memo": None}  # A copied tensor counts its versions afresh.

    def _layout(self) -> Tensor:
        return cast(Tensor, self._offsets if self._lengths is None else self._lengths)

    def _bag_count(self) -> int:
        return self._layout().shape[0] - (self._lengths is None)

    def _name_bag(self, bag: int) -> str:
        return f"bag {bag}"

    def _check_sizes(self) -> None:
        values, weights, offsets = self._values, self._weights, self._offsets
        if not isinstance(values, Tensor) or values.dim() == 0:
            raise SerrateError(f"values must be a tensor with one entry a value, not {values!r}.")
        if weights is not None and weights.shape[:1] != values.shape[:1]:
            raise SerrateError(
                f"there must be one weight a value, but there are {len(values)} values and the"
                f" weights are {describe(weights)}."
            )
        if offsets is not None and offsets.shape[0] != max(self._bag_count(), 0) + 1:
            raise SerrateError(
                "there must be one offset more than there are bags, but there are"
                f" {len(offsets)} offsets and {max(self._bag_count(), 0)} bags."
            )

    def _known(self) -> dict[str, Any]:
        """What has been worked out from the layout since it was last edited in place."""
        if torch.compiler.is_compiling():
            return {}
        stamps = _stamp(self._lengths), _stamp(self._offsets)
        if self._memo is None or self._memo[0] != stamps:
            self._memo = (stamps, {})
        return self._memo[1]

    def _remember(self, name: str, work_out: Callable[[], T]) -> T:
        known = self._known()
        if name not in known:
            known[name] = work_out()
        result: T = known[name]
        return result

    def _derive(self, work_out: Callable[[Tensor], Tensor]) -> Tensor:
        """Whichever of lengths and offsets was not given."""
        if torch.compiler.is_compiling():
            return work_out(self._layout())
        known = self._known()
        if "derived" not in known:
            with counting_edits():
                derived = work_out(self._layout())
            known["derived"] = derived, _stamp(derived)
        return cast(Tensor, known["derived"][0])

    def _derived_was_edited(self) -> bool:
        derived, stamp = self._known().get("derived", (None, None))
        return derived is not None and _stamp(derived) != stamp

    def _may_disagree(self) -> bool:
        both = self._lengths is not None and self._offsets is not None
        return both or self._derived_was_edited()

    def _require_data(self, work: str) -> None:
        if self._layout().is_meta:
            raise SerrateError(
                f"{work} depends on the lengths, which the meta device does not hold. Do it on"
                " another device, and move the result."
            )

    def _take(self, bags: Tensor) -> tuple[Tensor, Tensor | None, Tensor]:
        """The values, weights and lengths of the given bags, in that order."""
        self._require_data("the size of a selection of rows")
        self.require_valid()
        lengths = self.lengths().index_select(0, bags)
        positions = positions_of(self.offsets().index_select(0, bags), lengths)
        weights = None if self._weights is None else self._weights.index_select(0, positions)
        return self._values.index_select(0, positions), weights, lengths


def offsets_of(lengths: Tensor) -> Tensor:
    """Lengths `[2, 0, 1]` give offsets `[0, 2, 2, 3]`."""
    return torch.cat([lengths.new_zeros(1), lengths.cumsum(0, dtype=lengths.dtype)])


def row_numbers(rows: Rows, count: int, device: torch.device) -> Tensor:
    """Turn a slice, a mask or indices (negative ones count from the end) into int64 numbers."""
    try:
        return torch.arange(count, device=device)[list(rows) if isinstance(rows, tuple) else rows]
    except IndexError as error:
        raise SerrateError(f"cannot select these rows from a batch of {count}: {error}") from error


def counting_edits() -> AbstractContextManager[object]:
    """Tensors made in this block count their edits, even under `inference_mode`."""
    inferring = not torch.compiler.is_compiling() and torch.is_inference_mode_enabled()
    return torch.inference_mode(False) if inferring else nullcontext()


def _stamp(tensor: Tensor | None) -> object:
    """Something that changes when the tensor is edited in place."""
    if tensor is None or tensor.is_meta:
        return None
    if not tensor.is_inference():
        return version_of(tensor)
    # To read a card's values is to wait for it, so there nothing is remembered.
    return tensor.numpy().tobytes() if type(tensor) is Tensor and tensor.is_cpu else object()


def _integers(tensor: Tensor, name: str) -> Tensor:
    if not isinstance(tensor, Tensor):
        raise SerrateError(f"{name} must be a tensor, not a {type(tensor).__name__}.")
    if tensor.dtype not in (torch.int64, torch.int32):
        # torch.tensor([]) is float, and means no harm.
        if (tensor.is_floating_point() or tensor.dtype == torch.bool) and tensor.numel():
            raise SerrateError(f"{name} must be integers, but are {describe(tensor)}.")
        tensor = tensor.long()
    return tensor if tensor.dim() == 1 else tensor.reshape(-1)
