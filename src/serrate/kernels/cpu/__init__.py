"""Numba kernels, compiled for this processor at first use and cached on disk."""

from serrate.kernels.cpu.pooling import id_weight_gradient, lookup
from serrate.kernels.cpu.stepping import sum_rows, touched_rows, update, update_dense

__all__ = ["id_weight_gradient", "lookup", "sum_rows", "touched_rows", "update", "update_dense"]
