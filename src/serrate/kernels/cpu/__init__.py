"""Numba kernels, compiled for this processor at first use and cached on disk."""

from serrate.kernels.cpu.offsets import agree, offsets_of
from serrate.kernels.cpu.pooling import Reader, id_weight_gradient, lookup
from serrate.kernels.cpu.stepping import Update, sum_rows, touched_rows, update, update_dense

__all__ = [
    "Reader", "Update", "agree", "id_weight_gradient", "lookup", "offsets_of", "sum_rows",
    "touched_rows", "update", "update_dense",
]  # fmt: skip
