"""The kernels in plain torch: the oracle for the other back ends, and the one for other devices."""

from serrate.kernels.reference.pooling import id_weight_gradient, lookup, sum_rows, touched_rows
from serrate.kernels.reference.stepping import update, update_dense

__all__ = ["id_weight_gradient", "lookup", "sum_rows", "touched_rows", "update", "update_dense"]
