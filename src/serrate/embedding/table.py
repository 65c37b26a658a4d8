"""One table: its weight, and the ties to the optimizer that steps it."""

from __future__ import annotations

import copy
import weakref
import zlib
from collections.abc import Callable, Iterator, Sequence
from typing import TYPE_CHECKING, Any, Protocol, Self

import torch
from torch import Tensor, nn

from serrate.embedding.configs import FLOAT_TYPES, TableConfig
from serrate.errors import SerrateError
from serrate.kernels.memory import allocate
from serrate.kernels.request import RowSum

if TYPE_CHECKING:  # These load Numba, which a plain table on an accelerator has no use for.
    from serrate.embedding.cache import Cache
    from serrate.embedding.dynamic.id_map import IdMap


class Owner(Protocol):
    def state_of(self, parameter: Tensor) -> dict[str, Any]: ...


class Table(nn.Module):
    """A `[rows, width]` weight. Collections look up many tables at once, so it has no forward.

    While a `serrate.optim` optimizer holds the weight, the table is `owned`, and backward leaves a
    `RowGradient` in `weight.grad`. Otherwise it leaves an ordinary tensor.
    """

    weight: Tensor
    _owners: list[weakref.ref[Owner]]
    bits = 0  # of a quantized row's codes

    # A shard sets these. `row_sum` and `row_width` let row-wise rules see the whole row, and
    # `shard_sum` lets the gradient's norm see the whole table.
    row_sum: RowSum | None = None
    row_width: int = 0
    shard_sum: Callable[[Tensor], Tensor] | None = None
    origin = (0, 0)  # its first row and column in the table that `id_map` describes

    # With a cache, the weight and its optimizer state are still whole, and stay on the host.
    cache: Cache | None = None

    def __init__(self, config: TableConfig, weight: Tensor) -> None:
        super().__init__()
        self.config = config
        # Seeds stochastic rounding, without drawing from the generator.
        self.seed = zlib.crc32(f"{torch.initial_seed()} {config.name.casefold()}".encode())
        self._start_unowned()
        if weight.is_floating_point():
            self.weight = weight if isinstance(weight, nn.Parameter) else nn.Parameter(weight)
        else:
            self.register_buffer("weight", weight)
        if config.dynamic:
            from serrate.embedding.dynamic.id_map import IdMap

            self._modules["id_map"] = IdMap(config, self.seed)

    @classmethod
    def build(cls, config: TableConfig, device: torch.device) -> Self:
        if config.data_type not in FLOAT_TYPES:
            raise SerrateError(
                f"table {config.name!r} cannot be built as {config.data_type.name}. Build it as"
                " FP32, FP16 or BF16, and call serrate.quantize on the trained model."
            )
        shape = config.num_embeddings, config.embedding_dim
        dtype = FLOAT_TYPES[config.data_type]
        if config.cache and device.type != "meta":
            table = cls(config, _cached_weight(config, dtype, device))
        else:
            table = cls(config, allocate(shape, dtype, device))
        table.reset_parameters()
        return table

    @property
    def id_map(self) -> IdMap | None:
        """A submodule, if the table has dynamic ids."""
        return self._modules.get("id_map")  # type: ignore[return-value]

    @property
    def device(self) -> torch.device:
        """Where lookups and steps run."""
        return self.weight.device if self.cache is None else self.cache.device

    @property
    def num_embeddings(self) -> int:
        return self.config.num_embeddings

    @property
    def embedding_dim(self) -> int:
        return self.config.embedding_dim

    @torch.no_grad()
    def reset_parameters(self) -> None:
        config = self.config
        if self.weight.is_meta:
            return
        if self.id_map:
            self.id_map.clear()
        if config.init_fn is None:
            self.weight.uniform_(config.get_weight_init_min(), config.get_weight_init_max())
        else:
            config.init_fn(self.weight)

    def claim(self, owner: Owner) -> None:
        """Defer gradients for as long as `owner` lives."""
        this = weakref.ref(self)

        def release(ended: weakref.ref[Owner]) -> None:
            if (table := this()) is not None:
                table._owners = [other for other in table._owners if other is not ended]
                table.owned = bool(table._owners)

        self._owners.append(weakref.ref(owner, release))
        self.owned = True

    def row_state(self) -> dict[str, Tensor]:
        """The newest owner's tensors for this table, each with one entry a row."""
        state = self._state().items()
        return {name: value for name, value in state if isinstance(value, Tensor) and value.ndim}

    def zero_state(self, shape: Sequence[int], dtype: torch.dtype) -> Tensor:
        """Zeros for an optimizer's state, kept where the weight is kept."""
        if self.cache is None:
            return allocate(shape, dtype, self.weight.device).zero_()
        return self.cache.make_state(shape, dtype)

    def readable(self) -> Tensor:
        """What the kernels read: the weight, or the rows of it that are cached."""
        return self.weight if self.cache is None else self.cache.copies[0]

    def read_rows(self, rows: Tensor) -> Tensor:
        """`weight[rows]` on the compute device, without the cost of writing a cache back."""
        return self.weight.detach()[rows] if self.cache is None else self.cache.read(rows)

    @torch.no_grad()
    def restart_rows(self, rows: Tensor, values: Tensor) -> None:
        """Give distinct rows these weights, and their optimizer state its first value."""
        weight, *state = self.weight, *self.row_state().values()
        if self.cache is not None:
            self.cache.follow(self._state())
            rows = self.cache.places_to_write(rows)
            weight, *state = self.cache.copies
        weight[rows] = values.to(weight)
        for tensor in state:
            tensor[rows] = 0

    def extra_repr(self) -> str:
        return f"{self.num_embeddings}, {self.embedding_dim}, {self.config.data_type.name}"

    def register_parameter(self, name: str, param: nn.Parameter | None) -> None:
        # No optimizer holds a weight that has just been assigned.
        if name == "weight" and param is not self._parameters.get(name):
            self._owners, self.owned = [], False
            if self.config.cache and param is not None:
                param = self._behind_cache(param)
        super().register_parameter(name, param)

    def _behind_cache(self, weight: Any) -> Any:
        if not weight.is_meta and getattr(weight, "home", None) is None:
            device = weight.device if self.cache is None else self.cache.device
            weight = _cached_weight(self.config, weight.dtype, device, weight)
        self.cache = getattr(weight, "cache", None)
        return weight

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> Self:
        if not self.config.cache:
            super()._apply(fn, recurse)  # type: ignore[no-untyped-call]
            return self
        # The whole weight may fit nowhere else, so an empty tensor shows where `fn` leads.
        old = self.weight
        probe = fn(torch.empty(0, dtype=old.dtype, device=self.device))
        if probe.is_meta:
            self.weight = nn.Parameter(probe.new_empty(old.shape), old.requires_grad)
        elif self.cache is not None and probe.dtype == old.dtype:
            self.cache.move(probe.device)
        elif self.cache is None:
            self.weight = _cached_weight(self.config, probe.dtype, probe.device, old)
        else:  # The parameter stays the same object, as an optimizer may hold it.
            new, gradient = _cached_weight(self.config, probe.dtype, probe.device, old), old.grad
            with torch._C.DisableTorchFunctionSubclass():
                old.data = new.data
                old.grad = None if gradient is None else gradient.to(probe.dtype)
            vars(old).update(vars(new))
            self.cache = vars(new)["cache"]
        return self

    def _load_from_state_dict(self, state: dict[str, Any], prefix: str, *args: Any) -> None:
        # Their shapes may agree: a row of 8 values takes 8 bytes at 4 bits.
        saved = state.get(f"{prefix}weight")
        if isinstance(saved, Tensor) and (saved.dtype == torch.uint8) != bool(self.bits):
            raise SerrateError(
                f"table {self.config.name!r} holds {self.weight.dtype}, but its saved weight is"
                f" {saved.dtype}. Load floats before quantize, and quantized rows after it."
            )
        super()._load_from_state_dict(state, prefix, *args)
        if self.config.cache and torch.__future__.get_swap_module_params_on_conversion():
            self._recover_from_swap()

    def _recover_from_swap(self) -> None:
        """The weight is the same object, but holds a view of its home, or the saved tensor."""
        weight = self.weight
        if self.cache and (home := self.cache.store.homes[0]).tensor.is_set_to(weight):
            vars(weight)["home"] = home
        elif (cached := self._behind_cache(weight)) is not weight:
            torch.utils.swap_tensors(weight, cached)

    def _state(self) -> dict[str, Any]:
        owner = self._owners[-1]() if self._owners else None
        weight = self._parameters.get("weight")
        if owner is None or weight is None or not weight.requires_grad:
            return {}
        return owner.state_of(weight)

    def __getstate__(self) -> dict[str, Any]:
        state: dict[str, Any] = super().__getstate__()  # type: ignore[no-untyped-call]
        return state | {"_owners": [], "listeners": [], "reset_listeners": [], "cache": None}

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__(state)  # type: ignore[no-untyped-call]
        self._start_unowned()
        if self.config.cache:  # A copy of the weight comes with a cache of its own.
            self.cache = getattr(self.weight, "cache", None)

    def __deepcopy__(self, memo: dict[int, Any]) -> Self:
        weight = self.weight
        if id(weight) not in memo and self.cache is None:
            # torch's own copy would leave the huge pages behind.
            data = allocate(weight.shape, weight.dtype, weight.device).copy_(weight.detach())
            trains = isinstance(weight, nn.Parameter)
            memo[id(weight)] = nn.Parameter(data, weight.requires_grad) if trains else data
        twin = memo[id(self)] = type(self).__new__(type(self))
        twin.__setstate__(copy.deepcopy(self.__getstate__(), memo))
        return twin

    def _start_unowned(self) -> None:
        self._owners = []
        self.owned = False  # a plain attribute, so that torch.compile guards on it
        # Each is called with the distinct rows that a step is about to change.
        self.listeners: list[Callable[[Tensor], None]] = []
        # Each is called with the rows that have just passed to new ids, and hold fresh weights.
        self.reset_listeners: list[Callable[[Tensor], None]] = []
        _LIVE.add(self)


def _cached_weight(
    config: TableConfig, dtype: torch.dtype, device: torch.device, source: Tensor | None = None
) -> Tensor:
    from serrate.embedding.cache import cached_weight

    return cached_weight(config, dtype, device, source)


# An optimizer is handed bare parameters, and marks set on those would not survive `deepcopy`.
_LIVE: weakref.WeakSet[Table] = weakref.WeakSet()


def live_tables() -> Iterator[Table]:
    """Every table in this process that can train."""
    return (table for table in list(_LIVE) if "weight" in table._parameters)
