import subprocess
import sys
from functools import partial

import pytest
import torch

from serrate import SerrateError
from serrate.bench.process import run_alone, usage_of
from serrate.bench.timing import check_agreement, race


def test_contenders_take_turns_at_going_first_and_see_the_same_calls():
    calls = []
    steps = {name: lambda call, name=name: calls.append(f"{name}{call}") for name in "ab"}
    timings = race(steps, rounds=2, calls=2, warmup=1)
    assert " ".join(calls) == "a0 b0 a1 a2 b1 b2 b3 b4 a3 a4"
    assert len(timings["a"].seconds) == 4


@pytest.mark.parametrize("wrong", [1.1, float("nan")])
def test_the_contender_that_disagrees_is_named(wrong):
    values = {"a": 1.0, "b": 1.001, "c": wrong}
    results = {name: {"y": torch.tensor([0.0, value])} for name, value in values.items()}
    with pytest.raises(SerrateError, match=r"c differs from a, so was not timed: y\[1\]"):
        check_agreement(results, rtol=0.01, atol=0)


def test_a_fresh_process_is_charged_its_own_memory_alone():
    held = b"x" * 200_000_000
    work = partial(eval, "len(made := b'x' * 50_000_000), made")
    usage = run_alone(usage_of, work, tuple)
    assert usage.digest == 50_000_000 < usage.peak_bytes < len(held)


def test_a_peer_that_reads_files_is_not_charged_for_torch():
    script = "import sys, serrate.bench.process, serrate.bench.data.log; print(*sys.modules)"
    assert "torch" not in subprocess.check_output([sys.executable, "-c", script], text=True).split()
