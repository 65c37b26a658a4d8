"""One table: its weight, and the ties to the optimizer that steps it."""

from __future__ import annotations

import copy
import warnings
import weakref
import zlib
from collections.abc import Callable, Iterator, Sequence
from typing import TYPE_CHECKING, Any, Protocol, Self, cast

import torch
from torch import Tensor, nn

from serrate.embedding.configs import FLOAT_TYPES, TableConfig
from serrate.embedding.plan import Plan, let_go_of_weights
from serrate.embedding.row_map import PLAIN, RowMap, row_tensors
from serrate.errors import SerrateError
from serrate.kernels.memory import allocate
from serrate.kernels.request import Average, RowSum
from serrate.torch_private import SelfConverting

if TYPE_CHECKING:  # These load Numba, which a plain table on an accelerator has no use for.
    from serrate.embedding.cache import Cache
    from serrate.embedding.dynamic.id_map import IdMap


class Owner(Protocol):
    def state_of(self, parameter: Tensor) -> dict[str, Any]: ...


class Table(SelfConverting):
    """A `[rows, width]` weight. Collections look up many tables at once, and call none of them.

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

    id_map: IdMap | None = None  # a submodule, if the table has dynamic ids
    cache: Cache | None = None  # With one, the weight and its state are still whole, on the host.
    maps: tuple[RowMap, ...] = ()  # those of the two that it has

    def __init__(self, config: TableConfig, weight: Tensor) -> None:
        super().__init__()
        self.config = config
        # Seeds stochastic rounding, without drawing from the generator.
        self.seed = zlib.crc32(f"{torch.initial_seed()} {config.name.casefold()}".encode())
        self._register_hooks()
        self._start_unowned()
        if weight.is_floating_point():
            self.weight = weight if isinstance(weight, nn.Parameter) else nn.Parameter(weight)
        else:
            self.register_buffer("weight", weight)
        if config.dynamic:
            from serrate.embedding.dynamic.id_map import IdMap

            self.id_map = IdMap(config, self.seed)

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
            from serrate.embedding.cache import cached_weight

            table = cls(config, cached_weight(config, dtype, device))
        else:
            table = cls(config, allocate(shape, dtype, device))
        table.reset_parameters()
        return table

    @property
    def row_map(self) -> RowMap:
        """The last of its maps, which knows where the values are."""
        return self.maps[-1] if self.maps else PLAIN

    @property
    def device(self) -> torch.device:
        """Where lookups and steps run."""
        return self.row_map.compute_device(self.weight)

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

    def forward(self) -> None:
        """Only runs the hooks in which torch's pruning and `weight_norm` derive `weight` anew."""

    def register_forward_hook(self, *args: Any, **kwargs: Any) -> Any:
        _warn_of_hook(self)
        return super().register_forward_hook(*args, **kwargs)

    def register_full_backward_hook(self, *args: Any, **kwargs: Any) -> Any:
        _warn_of_hook(self)
        return super().register_full_backward_hook(*args, **kwargs)

    def claim(self, owner: Owner) -> None:
        """Defer gradients for as long as `owner` lives."""
        this = weakref.ref(self)

        def release(ended: weakref.ref[Owner]) -> None:
            if (table := this()) is not None:
                table._owners = [other for other in table._owners if other is not ended]
                table.owned = bool(table._owners)
            let_go_of_weights()

        self._owners.append(weakref.ref(owner, release))
        self.owned = True

    def row_state(self) -> dict[str, Tensor]:
        """The newest owner's tensors for this table, each with one entry a row."""
        return row_tensors(self._state())

    def zero_state(self, shape: Sequence[int], dtype: torch.dtype) -> Tensor:
        """Zeros for an optimizer's state, kept where the weight is kept."""
        return self.row_map.zero_state(self.weight, shape, dtype)

    def readable(self) -> Tensor:
        """What the kernels read: the weight, or the rows of it that are cached."""
        return self.row_map.readable(self.weight)

    def read_rows(self, rows: Tensor) -> Tensor:
        """`weight[rows]` on the compute device, without the cost of writing a cache back."""
        return self.row_map.read_rows(self.weight, rows)

    @torch.no_grad()
    def restart_rows(self, rows: Tensor, values: Tensor) -> None:
        """Give distinct rows these weights, and their optimizer state its first value."""
        (weight, *state), rows = self.row_map.writable(self.weight, self._state(), rows)
        weight[rows] = values.to(weight)
        for tensor in state:
            tensor[rows] = 0

    def extra_repr(self) -> str:
        return f"{self.num_embeddings}, {self.embedding_dim}, {self.config.data_type.name}"

    def register_parameter(self, name: str, param: nn.Parameter | None) -> None:
        # No optimizer holds a weight that has just been assigned.
        if name == "weight" and param is not self._parameter():
            if self.owned:
                let_go_of_weights()
            self._owners, self.owned = [], False
            if self.config.cache and param is not None:
                from serrate.embedding.cache.conversion import behind_cache

                param = behind_cache(self, param)
        super().register_parameter(name, param)

    def convert(self, conversion: Callable[[Tensor], Tensor]) -> bool:
        if self.config.cache:
            from serrate.embedding.cache.conversion import convert

            convert(self, conversion)
        return bool(self.config.cache)

    def _parameter(self) -> Tensor | None:
        """The weight, unless it is quantized, or is derived from other parameters."""
        try:
            weight = self.__getattr__("weight")  # `self.weight` would derive it.
        except AttributeError:
            return None
        return weight if isinstance(weight, nn.Parameter) else None

    def _state(self) -> dict[str, Any]:
        owner, weight = self._owners[-1]() if self._owners else None, self._parameter()
        if owner is None or weight is None or not weight.requires_grad:
            return {}
        return owner.state_of(weight)

    def __setattr__(self, name: str, value: Any) -> None:
        super().__setattr__(name, value)
        if name in ("id_map", "cache"):
            vars(self)[name] = value  # torch keeps a submodule elsewhere, and finds it slowly.
            self.maps = tuple(row_map for row_map in (self.id_map, self.cache) if row_map)

    def __getstate__(self) -> dict[str, Any]:
        state: dict[str, Any] = super().__getstate__()  # type: ignore[no-untyped-call]
        unowned: dict[str, Any] = {"_owners": [], "listeners": [], "reset_listeners": []}
        return state | unowned | {"cache": None, "maps": (), "plans": None, "average": None}

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__(state)  # type: ignore[no-untyped-call]
        if "maps" not in state:  # It was saved by the first release.
            self._register_hooks()
        self._start_unowned()
        self.id_map = cast("IdMap | None", dict(self.named_children()).get("id_map"))
        if self.config.cache:  # A copy of the weight comes with a cache of its own.
            self.cache = getattr(self.weight, "cache", None)

    def __deepcopy__(self, memo: dict[int, Any]) -> Self:
        weight = self.weight
        if id(weight) not in memo and self.cache is None:
            # torch's own copy would leave the huge pages behind.
            data = allocate(weight.shape, weight.dtype, weight.device).copy_(weight.detach())
            trains = isinstance(weight, nn.Parameter)
            memo[id(weight)] = type(weight)(data, weight.requires_grad) if trains else data
        twin = memo[id(self)] = type(self).__new__(type(self))
        twin.__setstate__(copy.deepcopy(self.__getstate__(), memo))
        return twin

    def _register_hooks(self) -> None:
        self.register_load_state_dict_pre_hook(_check_saved_weight)
        self.register_load_state_dict_post_hook(_keep_cache)

    def _start_unowned(self) -> None:
        self._owners = []
        self.owned = False  # a plain attribute, so that torch.compile guards on it
        # Each is called with the distinct rows that a step is about to change.
        self.listeners: list[Callable[[Tensor], None]] = []
        # Each is called with the rows that have just passed to new ids, and hold fresh weights.
        self.reset_listeners: list[Callable[[Tensor], None]] = []
        self.average: Average | None = None  # which each step first brings up to date
        self.plans: dict[int, Plan] = {}  # of the lookups that start with it, by number of tables
        _LIVE.add(self)


def _warn_of_hook(table: Table) -> None:
    warnings.warn(
        f"a hook on table {table.config.name!r} sees none of its lookups, which its collection"
        " makes. Hook the collection, or the table's weight.",
        stacklevel=3,
    )


def _check_saved_weight(table: Table, state: dict[str, Any], prefix: str, *_: Any) -> None:
    # Their shapes may agree: a row of 8 values takes 8 bytes at 4 bits.
    saved = state.get(f"{prefix}weight")
    if isinstance(saved, Tensor) and (saved.dtype == torch.uint8) != bool(table.bits):
        raise SerrateError(
            f"table {table.config.name!r} holds {table.weight.dtype}, but its saved weight is"
            f" {saved.dtype}. Load floats before quantize, and quantized rows after it."
        )


def _keep_cache(table: Table, _: Any) -> None:
    if table.config.cache and torch.__future__.get_swap_module_params_on_conversion():
        from serrate.embedding.cache.conversion import recover_from_swap

        recover_from_swap(table)


# An optimizer is handed bare parameters, and marks set on those would not survive `deepcopy`.
_LIVE: weakref.WeakSet[Table] = weakref.WeakSet()


def live_tables() -> Iterator[Table]:
    """Every table in this process that can train."""
    return (table for table in list(_LIVE) if table._parameter() is not None)
