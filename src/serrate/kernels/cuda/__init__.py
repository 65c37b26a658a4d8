"""The kernels in Triton. Only `touched_rows` and `raise_faults` make the host wait for the card.

With `TRITON_INTERPRET=1` the same code runs on CPU tensors, which is how it is tested.
"""

from serrate.kernels.cuda.faults import raise_faults
from serrate.kernels.cuda.id_weights import id_weight_gradient
from serrate.kernels.cuda.pooling import lookup
from serrate.kernels.cuda.stepping import sum_rows, touched_rows, update
from serrate.kernels.reference import update_dense

__all__ = [
    "id_weight_gradient",
    "lookup",
    "raise_faults",
    "sum_rows",
    "touched_rows",
    "update",
    "update_dense",
]
