"""Differentiable operators: on our kernels wherever they apply, and otherwise in plain torch."""

from serrate.ops.attention import hstu_attention, softmax_attention
from serrate.ops.search import TopK, merge_top_k, top_k
from serrate.ops.softmax import log_sum_exp, softmax_loss

__all__ = [
    "TopK",
    "hstu_attention",
    "log_sum_exp",
    "merge_top_k",
    "softmax_attention",
    "softmax_loss",
    "top_k",
]
