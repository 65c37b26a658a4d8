"""A test that takes `device` runs on a card, or on the CPU when Triton is interpreting."""

import os
import sys
from contextlib import contextmanager

import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode

from serrate.kernels import backend_for

INTERPRETING = os.environ.get("TRITON_INTERPRET") == "1"
ON_A_CARD = [pytest.mark.gpu, pytest.mark.skipif(not torch.cuda.is_available(), reason="no card")]


@pytest.fixture(scope="session")
def cuda():
    """The back end."""
    pytest.importorskip("triton")
    import serrate.kernels.cuda

    return serrate.kernels.cuda


@pytest.fixture(
    scope="module",
    params=[
        pytest.param("cpu", marks=pytest.mark.triton)
        if INTERPRETING
        else pytest.param("cuda:0", marks=ON_A_CARD)
    ],
)
def device(request, cuda):
    with pytest.MonkeyPatch.context() as patch:
        if INTERPRETING:  # The public modules then reach Triton's kernels with CPU tensors.
            patch.setitem(sys.modules, "serrate.kernels.cpu", cuda)
        backend_for.cache_clear()
        yield torch.device(request.param)
    backend_for.cache_clear()


class RefuseReads(TorchDispatchMode):
    """Refuses the operations that would make the host wait for a card."""

    def __init__(self, allowed):
        super().__init__()
        self.allowed = allowed

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        waits = {torch.Tag.data_dependent_output, torch.Tag.dynamic_output_shape} & {*op.tags}
        if op is torch.ops.aten.index.Tensor:
            waits = any(index is not None and index.dtype == torch.bool for index in args[1])
        assert not waits or args[0] is self.allowed, f"{op} waits for the device"
        return op(*args, **kwargs or {})


@pytest.fixture
def no_waiting(device, cuda):
    @contextmanager
    def on_a_card():
        torch.cuda.set_sync_debug_mode("error")
        try:
            yield
        finally:
            torch.cuda.set_sync_debug_mode("default")

    @contextmanager
    def interpreted():
        with (
            pytest.MonkeyPatch.context() as patch,
            RefuseReads(cuda.faults.faults_on(device).alarm),
        ):
            patch.setattr(torch.Tensor, "tolist", lambda _: pytest.fail("tolist waits"))
            yield

    return interpreted if INTERPRETING else on_a_card
