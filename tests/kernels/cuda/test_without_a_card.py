"""What can be shown with no card: the kernels compute the right values, and they compile."""

import os
import re
import subprocess
import sys
from functools import partial
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch

from serrate.kernels.reference.rows import encode_rows
from serrate.kernels.request import Layout, Piece, Request, Slot, Target
from serrate.kernels.rules import Settings

triton = pytest.importorskip("triton")
pytestmark = [
    pytest.mark.triton,
    pytest.mark.skipif(os.environ.get("TRITON_INTERPRET") == "1", reason="already interpreting"),
]


def test_the_tests_of_the_kernels_pass_under_the_interpreter():
    """Triton reads the setting as it is imported, so this takes a process of its own."""
    line = [sys.executable, "-m", "pytest", "-q", "-m", "not gpu", Path(__file__).parent]
    environment = os.environ | {"TRITON_INTERPRET": "1"}
    run = subprocess.run(line, env=environment, capture_output=True, text=True, timeout=3000)
    assert run.returncode == 0, run.stdout + run.stderr
    assert int(re.findall(r"(\d+) passed", run.stdout)[-1]) > 30


@pytest.fixture(params=[80, 90, "gfx942"])
def compiled(request, monkeypatch, cuda):
    """Makes each launch stop after `triton.compile`, for this target and its real arguments."""
    from triton.backends.compiler import GPUTarget

    amd, kernels, run = request.param == "gfx942", [], triton.JITFunction.run
    target = GPUTarget("hip", request.param, 64) if amd else GPUTarget("cuda", request.param, 32)
    monkeypatch.setattr(torch.version, "hip", "7.0" if amd else None)
    cuda.pooling._plan.cache_clear()
    driver = SimpleNamespace(
        get_current_device=lambda: request.param,
        get_current_stream=lambda _: 0,
        get_current_target=lambda: target,
    )

    def compile_only(kernel, *arguments, warmup, **options):
        kernels.append(run(kernel, *arguments, warmup=True, **options))

    monkeypatch.setattr(triton.runtime.driver, "_active", driver)
    monkeypatch.setattr(triton.JITFunction, "run", compile_only)
    yield kernels
    assert kernels
    assert all(re.search(f"target .*{request.param}", assembly(kernel)) for kernel in kernels)
    assert all(kernel.asm["hsaco" if amd else "cubin"] for kernel in kernels)


def assembly(kernel):
    return kernel.asm.get("ptx") or kernel.asm["amdgcn"]


def piece(width, bits=0, pooled=True):
    slot = Slot(0, 0, 40, True, 0, width)
    layout = Layout((slot,), (40, width), (width,), (bits,), ("t",), ("f",))
    extras = (torch.arange(41), torch.ones(40)) if pooled else (None, None)
    return Piece(Request(layout, torch.arange(40), *extras), torch.ones(40, width), 0)


def test_every_kernel_compiles_and_moves_aligned_rows_16_bytes_at_a_time(cuda, compiled):
    table, owed = torch.zeros(40, 128), piece(128)
    target = Target(table, [owed], None, torch.zeros(40))
    cuda.lookup([table], owed.request, None)
    cuda.id_weight_gradient([table], owed.request, owed.gradient)
    cuda.sum_rows([target])
    cuda.update([target], "row_wise_adagrad", Settings(0.1))
    cuda.faults.within(torch.arange(40), "targets", 40)
    from serrate.kernels.cuda.averaging import Averaged, catch_up

    catch_up([Averaged(table, [owed], table.clone(), torch.zeros(40).double())], -0.5)

    kernels = {kernel.name: assembly(kernel) for kernel in compiled}
    modules = [module for name, module in sys.modules.items() if name.startswith(cuda.__name__)]
    source = "".join(Path(module.__file__).read_text() for module in modules)
    assert {*kernels} == {*re.findall(r"(\w+)\[(?:\(.*\)|group\.grid)\]\(", source)}
    for name in ("_pool", "_multiply", "_sum_chunks", "_write_sums", "_step", "_catch_up"):
        assert re.search("ld.global.v4|_load_dwordx4", kernels[name]), name
        assert re.search("st.global.v4|_store_dwordx4", kernels[name]) or name == "_multiply", name


def test_the_kernels_for_small_types_odd_widths_and_the_longest_rule_compile(cuda, compiled):
    zeros = partial(torch.zeros, 40)
    for width, bits in ((64, 4), (7, 8)):
        request = piece(width, bits, pooled=bits == 4).request
        cuda.lookup([encode_rows(zeros(width), bits)], request, torch.tensor(0))
    target = Target(zeros(3).bfloat16(), [piece(3, pooled=False)], zeros(3), zeros(3))
    cuda.update([target], "lamb", Settings(0.1, max_norm=1.0))
    assert compiled[-1].name == "_step"


@pytest.mark.slow
def test_the_kernels_for_sequences_compile(compiled):
    from serrate.kernels.cuda.jagged import attention, runs, segments, softmax, top_k

    x, ids, times = torch.ones(9, 64), torch.arange(9), torch.ones(9).double()
    for buckets, divisor in ((0, 0.0), (129, 200.0)):
        biases, heads = (x[0], torch.ones(2, buckets)), x[:, None]
        call = attention.Attention(*[heads] * 3, *biases, ids, times, times, 0.5, divisor)
        attention.backward(call, *attention.forward(call), heads)
    call = softmax.Softmax(x, x, x[:, 0], ids, ids, ids.new_zeros(0, 3))
    softmax.backward(call, softmax.forward(call)[0], x[:, 0])
    top_k.search(top_k.Search(x, x, ids > 0, ids, ids, 10))
    runs.move(runs.Move(x, x, ids, ids, ids, x[0, 0], 9, runs.MULTIPLY, True))
    runs.move(runs.Move(ids, ids, ids, ids, ids, ids[0], 9, 0, False))
    segments.softmax_gradient(segments.softmax(x, ids), x, ids)
    segments.dense_bmm(x, segments.jagged_bmm(x, x, ids), ids)
    assert len(compiled) == 15 and max(each.metadata.shared for each in compiled) < 99 * 1024
