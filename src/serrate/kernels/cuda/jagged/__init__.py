"""Triton kernels for sequences. Each module does what its namesake in `kernels.reference` does."""
