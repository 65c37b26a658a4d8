"""Differentiable operators: on our kernels wherever they apply, and otherwise in plain torch."""

from serrate.ops.attention import hstu_attention, softmax_attention
from serrate.ops.jagged import (
    dense_to_jagged,
    jagged_concat,
    jagged_dense_elementwise_add,
    jagged_dense_elementwise_add_jagged_output,
    jagged_dense_elementwise_mul,
    jagged_index_select,
    jagged_last,
    jagged_slice,
    jagged_split,
    jagged_to_padded_dense,
)
from serrate.ops.search import TopK, merge_top_k, top_k
from serrate.ops.segments import (
    batched_dense_vec_jagged_2d_mul,
    jagged_dense_bmm,
    jagged_jagged_bmm,
    jagged_softmax,
)
from serrate.ops.softmax import log_sum_exp, softmax_loss

__all__ = [
    "TopK",
    "batched_dense_vec_jagged_2d_mul",
    "dense_to_jagged",
    "hstu_attention",
    "jagged_concat",
    "jagged_dense_bmm",
    "jagged_dense_elementwise_add",
    "jagged_dense_elementwise_add_jagged_output",
    "jagged_dense_elementwise_mul",
    "jagged_index_select",
    "jagged_jagged_bmm",
    "jagged_last",
    "jagged_slice",
    "jagged_softmax",
    "jagged_split",
    "jagged_to_padded_dense",
    "log_sum_exp",
    "merge_top_k",
    "softmax_attention",
    "softmax_loss",
    "top_k",
]
