"""Differentiable operators: on our kernels wherever they apply, and otherwise in plain torch."""
