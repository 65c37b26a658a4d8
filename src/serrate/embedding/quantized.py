"""Smaller tables, for inference."""

import copy
from dataclasses import replace
from typing import Any, TypeVar

import torch
from torch import Tensor, nn

from serrate.embedding.configs import FLOAT_TYPES, INTEGER_BITS, DataType, TableConfig
from serrate.embedding.table import Table
from serrate.errors import SerrateError
from serrate.kernels.memory import allocate
from serrate.kernels.reference.rows import decode_rows, encode_rows, scales_and_biases
from serrate.kernels.request import row_bytes

Model = TypeVar("Model", bound=nn.Module)
TYPES_BY_BITS = {16: DataType.FP16} | {bits: kind for kind, bits in INTEGER_BITS.items()}
CHUNK = 1 << 19  # values converted at a time, so that no second float table is ever held


class QuantizedTable(Table):
    """A table that does not train. Its weight is fp16, or uint8 rows of codes, scale and bias."""

    def __init__(self, config: TableConfig, weight: Tensor) -> None:
        super().__init__(config, weight)
        self.bits = INTEGER_BITS.get(config.data_type, 0)
        self.requires_grad_(False)

    @staticmethod
    def of(table: Table, bits: int) -> "QuantizedTable":
        config = replace(table.config, data_type=TYPES_BY_BITS[bits], init_fn=None, cache=None)
        source, width = table.weight.detach(), config.embedding_dim
        columns = width if bits == 16 else row_bytes(width, bits)
        dtype = FLOAT_TYPES.get(config.data_type, torch.uint8)
        weight = allocate((len(source), columns), dtype, table.device)
        step = max(CHUNK // width, 1)
        for start in range(0, 0 if source.is_meta else len(source), step):
            rows = decode_rows(source[start : start + step], width, table.bits)
            small = rows.half() if bits == 16 else encode_rows(rows, bits)
            floats = small if bits == 16 else scales_and_biases(small, width, bits)
            if not floats.isfinite().all():
                row = start + int((~floats.isfinite()).nonzero()[0, 0])
                raise SerrateError(
                    f"row {row} of table {config.name!r} is not finite, or too large for {bits}-bit"
                    " rows (only 8-bit ones hold values past 65504). Check how it was trained."
                )
            weight[start : start + step] = small
        quantized = QuantizedTable(config, weight)
        if quantized.id_map and table.id_map:
            quantized.id_map.load_state_dict(table.id_map.state_dict())
        return quantized

    def reset_parameters(self) -> None:
        raise SerrateError("a quantized table cannot be reset. Quantize a fresh model instead.")


def quantize(model: Model, bits: int = 8) -> Model:
    """A copy of `model` for inference, with every table in 16, 8, 4 or 2 bits a value."""
    if bits not in TYPES_BY_BITS:
        raise SerrateError(f"tables cannot be quantized to {bits!r} bits. Choose 16, 8, 4 or 2.")
    # deepcopy takes these for copies that it has already made, so no float table is duplicated.
    memo: dict[int, Any] = {
        id(table): QuantizedTable.of(table, bits)
        for table in model.modules()
        if isinstance(table, Table)
    }
    return copy.deepcopy(model, memo).eval().requires_grad_(False)
