"""The same programs on TorchRec and on serrate.compat, in real process groups."""

import subprocess
import sys
from importlib.util import find_spec
from pathlib import Path

import pytest
import torch

pytestmark = pytest.mark.skipif(not find_spec("torchrec"), reason="needs `make peers`")


@pytest.fixture(scope="module", params=[1, pytest.param(2, marks=pytest.mark.slow)])
def results(request, tmp_path_factory):
    """For each rank, each program's results: TorchRec's, and ours."""
    folder, script = tmp_path_factory.mktemp("both"), Path(__file__).with_name("both.py")
    subprocess.run([sys.executable, script, str(request.param), folder], check=True, timeout=1200)
    return [torch.load(folder / f"{rank}.pt") for rank in range(request.param)]


def test_every_program_and_torchrec_s_checkpoint_give_torchrec_s_numbers(results):
    for found in results:
        assert len(found) >= 15
        for name, (theirs, ours) in found.items():
            if name != "quantized":
                torch.testing.assert_close({name: ours}, {name: theirs}, rtol=1e-4, atol=2e-5)


def test_quantized_tables_differ_from_torchrec_s_by_less_than_they_do_from_floats(results):
    # FBGEMM rounds each row's scale and bias to 16 bits.
    theirs, ours = (torch.stack([*map(torch.cat, each)]) for each in results[0]["quantized"])
    apart, lost = ((ours - other).square().mean((1, 2)) for other in (theirs, ours[-1]))
    assert ((lost[:-1] > 0) & (lost[:-1] < 1e-3)).all()
    assert (apart <= lost + 1e-12).all()
