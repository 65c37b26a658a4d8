import multiprocessing
import os
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch

from serrate import EmbeddingBagCollection
from serrate.kernels.dispatch import processor_features
from serrate.testing import Workload

TRAIN = """
import torch, serrate
from serrate.testing import *
torch.set_num_threads(2)
load = Workload(1, 1000, 20, 512, 5)
tables, plain = serrate.EmbeddingBagCollection(load.configs()), PlainBags(load.configs())
plain.load_state_dict(tables.state_dict())
(request,) = load.requests(1)
for model, optimizer in [
    (tables, serrate.optim.RowWiseAdagrad(tables.parameters(), lr=0.1, eps=1e-3)),
    (plain, PlainOptimizer(plain.parameters(), "RowWiseAdagrad", lr=0.1, eps=1e-3)),
]:
    model(request).values().square().sum().backward()
    optimizer.step()
assert_same_weights(tables, plain)
half = serrate.quantize(tables, 16)
with torch.no_grad():
    half.embedding_bags["t0"].weight[:, :3] = torch.tensor([6e-8, -3e-5, torch.inf])
plain.load_state_dict(half.state_dict())
assert_same_output(half(request), plain(request), atol=1e-6)
"""


def test_a_processor_without_vector_units_compiles_once_and_gets_the_same_results(tmp_path):
    variables = {"NUMBA_CPU_NAME": "generic", "NUMBA_CACHE_DIR": str(tmp_path)}
    environment = os.environ | variables | {"NUMBA_DEBUG_CACHE": "1"}
    first, second = (
        subprocess.run(
            [sys.executable, "-c", TRAIN], env=environment, capture_output=True, text=True
        )
        for _ in range(2)
    )
    assert (first.returncode, second.returncode) == (0, 0), first.stderr + second.stderr
    assert "data saved" in first.stdout
    assert "data loaded" in second.stdout
    assert "saved" not in second.stdout


@pytest.mark.slow
@pytest.mark.skipif("avx2" not in processor_features(), reason="needs AVX2")
def test_a_processor_with_avx2_alone_gets_the_same_results(tmp_path):
    """Its outputs are streamed, and its table is shared between threads."""
    features = "+avx,+avx2,+fma,+f16c,+bmi,+bmi2,+sse4.2,+popcnt"
    variables = {"NUMBA_CPU_NAME": "haswell", "NUMBA_CPU_FEATURES": features}
    environment = os.environ | variables | {"NUMBA_CACHE_DIR": str(tmp_path)}
    quantized = """
from serrate.kernels.reference.rows import decode_rows
load = Workload(1, 1000, 48, 40_000, 2)
(request,), plain = load.requests(1), PlainBags(load.configs())
for bits in 8, 4:
    small = serrate.quantize(serrate.EmbeddingBagCollection(load.configs()), bits)
    rows = decode_rows(small.embedding_bags["t0"].weight, 48, bits)
    plain.load_state_dict({"embedding_bags.t0.weight": rows})
    assert_same_output(small(request), plain(request), atol=1e-6)
"""
    subprocess.run([sys.executable, "-c", TRAIN + quantized], env=environment, check=True)


def test_threads_may_look_up_at_once():
    load = Workload(2, 1000, 16, 512, 5)
    tables, requests = EmbeddingBagCollection(load.configs()), load.requests(8) * 10
    expected = [tables(request).values() for request in requests]
    with ThreadPoolExecutor(4) as pool:
        actual = list(pool.map(lambda request: tables(request).values(), requests))
    assert all(map(torch.equal, actual, expected))


@pytest.mark.skipif(sys.platform != "linux", reason="forks")
@pytest.mark.filterwarnings("ignore:.*fork:DeprecationWarning")
def test_a_forked_child_may_look_up():
    load, threads = Workload(1, 1000, 16, 512, 5), torch.get_num_threads()
    tables, (request,) = EmbeddingBagCollection(load.configs()), load.requests(1)
    torch.set_num_threads(2)
    try:
        tables(request)
        child = multiprocessing.get_context("fork").Process(target=tables, args=[request])
        child.daemon = True
        child.start()
        child.join(600)
    finally:
        torch.set_num_threads(threads)
    assert child.exitcode == 0
