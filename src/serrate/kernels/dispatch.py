"""Which dense work runs on our own kernels. The choice never rests on a timing, so runs repeat."""

from functools import cache

import torch
from torch import Tensor, nn
from torch.autograd import forward_ad

from serrate.kernels.memory import has_memory
from serrate.torch_private import operators_are_intercepted

# Multiply-adds below which torch is as quick. Scoring a few rows thus never loads these kernels.
_LEAST_WORK = 1 << 18
_LEAST_ROWS = 64
_LEAST_LAYERS = 1 << 23


def runs_on_kernels(uses: float, *tensors: Tensor) -> bool:
    """Whether to run work that makes `uses` multiply-adds of each value of the first tensor."""
    first = tensors[0]
    return (
        is_eager()
        and _is_plain(first)
        and first.shape[0] >= _LEAST_ROWS
        and first.numel() * uses >= _LEAST_WORK
        and all(map(_is_plain, tensors[1:]))
        and not in_forward_mode(first)
        and {"avx2", "fma"} <= processor_features()
    )


def differentiates_on_kernels(*tensors: Tensor) -> bool:
    """Not if this backward pass is itself to be differentiated, mapped or traced."""
    return (
        not torch.is_grad_enabled()
        and is_eager()
        and all(_is_plain(tensor) and tensor.dtype == torch.float32 for tensor in tensors)
        and not in_forward_mode(tensors[0])
    )


def torch_multiplies(*tensors: Tensor) -> bool:
    """Whether a product is torch's to do in 16 bits: with such weights, or on Intel's matrix units.

    Otherwise autocast means our bf16 kernels, or float32 on a processor with no bf16 instructions:
    torch's emulation is ten times slower, as well as less exact.
    """
    if not torch.is_autocast_enabled("cpu"):
        return any(tensor.dtype != torch.float32 for tensor in tensors)
    # An earlier operation may have narrowed the input, which is cheap to widen.
    exact = all(tensor.dtype == torch.float32 for tensor in tensors[1:])
    return not exact or "amx-bf16" in processor_features()


@cache
def torch_multiplies_as_fast() -> bool:
    """MKL reaches the peak of Intel's processors, but not half that of AMD's, which have SSE4a."""
    return bool(torch.backends.mkl.is_available()) and "sse4a" not in processor_features()


def repays_a_launch(layers_work: float) -> bool:
    """Whether layers of so many multiply-adds gain more than our Python costs over torch's."""
    return layers_work >= _LEAST_LAYERS * (4 if torch_multiplies_as_fast() else 1)


def autocasts_to_bfloat16() -> bool:
    return torch.is_autocast_enabled("cpu") and torch.get_autocast_dtype("cpu") == torch.bfloat16


def has_bfloat16_units() -> bool:
    return bool({"avx512bf16", "amx-bf16", "bf16"} & processor_features())


@cache
def processor_features() -> frozenset[str]:
    """What Numba compiles for: this processor, unless NUMBA_CPU_NAME or _FEATURES say otherwise."""
    from numba.core import codegen, config

    listed = config.CPU_FEATURES
    listed = codegen.get_host_cpu_features() if listed is None else listed
    return frozenset(name[1:] for name in listed.split(",") if name.startswith("+"))


def is_eager() -> bool:
    """Whether nothing is recording or transforming torch's operations. Exporting is compiling."""
    if torch.compiler.is_compiling() or operators_are_intercepted():
        return False
    return not torch.jit.is_tracing()  # type: ignore[attr-defined, no-untyped-call]


def in_forward_mode(tensor: Tensor) -> bool:
    """Within a dual level the primal is a view, even of a tensor that has no tangent."""
    return forward_ad.unpack_dual(tensor).primal is not tensor


def _is_plain(tensor: Tensor) -> bool:
    return (
        type(tensor) in (Tensor, nn.Parameter)
        and tensor.is_cpu
        and tensor.dtype in (torch.float32, torch.bfloat16)
        and has_memory(tensor)
    )
