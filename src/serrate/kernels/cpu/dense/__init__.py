"""The dense half of a model: GEMM, MLPs and interactions. `serrate.ops` differentiates them."""
