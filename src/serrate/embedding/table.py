"""One table: its weight, and the ties to the optimizer that steps it."""

import copy
import weakref
import zlib
from collections.abc import Callable, Iterator
from typing import Any, Protocol, Self

import torch
from torch import Tensor, nn

from serrate.embedding.configs import FLOAT_TYPES, TableConfig
from serrate.errors import SerrateError
from serrate.kernels.memory import allocate
from serrate.kernels.request import RowSum


class Owner(Protocol):
    def state_of(self, parameter: Tensor) -> dict[str, Any]: ...


class Table(nn.Module):
    """A `[rows, width]` weight. Collections look up many tables at once, so it has no forward.

    While a `serrate.optim` optimizer holds the weight, the table is `owned`, and backward leaves a
    `RowGradient` in `weight.grad`. Otherwise it leaves an ordinary tensor.
    """

    weight: Tensor
    bits = 0  # of a quantized row's codes

    # A shard sets these. `row_sum` and `row_width` let row-wise rules see the whole row, and
    # `shard_sum` lets the gradient's norm see the whole table.
    row_sum: RowSum | None = None
    row_width: int = 0
    shard_sum: Callable[[Tensor], Tensor] | None = None
    row_ids: Tensor | None = None  # for a weight that caches rows: which one each place holds

    def __init__(self, config: TableConfig, weight: Tensor) -> None:
        super().__init__()
        self.config = config
        # Seeds stochastic rounding, without drawing from the generator.
        self.seed = zlib.crc32(f"{torch.initial_seed()} {config.name}".encode())
        self._start_unowned()
        if weight.is_floating_point():
            self.weight = weight if isinstance(weight, nn.Parameter) else nn.Parameter(weight)
        else:
            self.register_buffer("weight", weight)

    @classmethod
    def build(cls, config: TableConfig, device: torch.device) -> Self:
        if config.data_type not in FLOAT_TYPES:
            raise SerrateError(
                f"table {config.name!r} cannot be built as {config.data_type.name}. Build it as"
                " FP32, FP16 or BF16, and call serrate.quantize on the trained model."
            )
        shape = config.num_embeddings, config.embedding_dim
        table = cls(config, allocate(shape, FLOAT_TYPES[config.data_type], device))
        table.reset_parameters()
        return table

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
        owner = self._owners[-1]() if self._owners else None
        if owner is None or not self.weight.requires_grad:
            return {}
        state = owner.state_of(self.weight)
        return {name: value for name, value in state.items() if isinstance(value, Tensor)}

    def extra_repr(self) -> str:
        return f"{self.num_embeddings}, {self.embedding_dim}, {self.config.data_type.name}"

    def register_parameter(self, name: str, param: nn.Parameter | None) -> None:
        # No optimizer holds a weight that has just been assigned.
        if name == "weight" and param is not self._parameters.get(name):
            self._owners, self.owned = [], False
        super().register_parameter(name, param)

    def __getstate__(self) -> dict[str, Any]:
        state: dict[str, Any] = super().__getstate__()
        return state | {"_owners": [], "listeners": []}

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__(state)
        self._start_unowned()

    def __deepcopy__(self, memo: dict[int, Any]) -> Self:
        weight = self.weight
        if id(weight) not in memo:  # torch's own copy would leave the huge pages behind
            data = allocate(weight.shape, weight.dtype, weight.device).copy_(weight.detach())
            trains = isinstance(weight, nn.Parameter)
            memo[id(weight)] = nn.Parameter(data, weight.requires_grad) if trains else data
        twin = memo[id(self)] = type(self).__new__(type(self))
        twin.__setstate__(copy.deepcopy(self.__getstate__(), memo))
        return twin

    def _start_unowned(self) -> None:
        self._owners: list[weakref.ref[Owner]] = []
        self.owned = False  # a plain attribute, so that torch.compile guards on it
        # Each is called with the distinct rows that a step is about to change.
        self.listeners: list[Callable[[Tensor], None]] = []
        _LIVE.add(self)


# An optimizer is handed bare parameters, and marks set on those would not survive `deepcopy`.
_LIVE: weakref.WeakSet[Table] = weakref.WeakSet()


def live_tables() -> Iterator[Table]:
    """Every table in this process that can train."""
    return (table for table in list(_LIVE) if "weight" in table._parameters)
