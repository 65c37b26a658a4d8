import subprocess
import sys

import numpy as np
import pytest
import safetensors.torch
import torch

from serrate import SerrateError
from serrate.checkpoint import files
from serrate.checkpoint.files import digest, read_block, read_tensors, write_tensors


@pytest.fixture(autouse=True)
def small_blocks(monkeypatch):
    monkeypatch.setattr(files, "BLOCK_BYTES", 40)


@pytest.fixture
def tensors():
    matrix = torch.arange(35.0).view(7, 5)
    return {
        "matrix": matrix,
        "tied": matrix,
        "transposed": matrix.T,
        "trained": torch.nn.Parameter(matrix.bfloat16()),
        "flags": matrix[0] > 1,
        "scalar": torch.tensor(3),
        "no rows": torch.empty(0, 4),
        "no columns": torch.empty(4, 0),
    }


def test_safetensors_and_we_read_each_others_files(tensors, tmp_path):
    write_tensors(tmp_path / "ours", tensors)
    copies = {name: tensor.detach().contiguous().clone() for name, tensor in tensors.items()}
    safetensors.torch.save_file(copies, tmp_path / "theirs")
    for found in safetensors.torch.load_file(tmp_path / "ours"), read_tensors(tmp_path / "theirs"):
        torch.testing.assert_close(found, tensors, rtol=0, atol=0)


def test_a_changed_byte_spoils_its_own_block_alone(tensors, tmp_path):
    path, block = tmp_path / "file", torch.empty(2, 5)
    _, pieces = write_tensors(path, {"matrix": tensors["matrix"]})
    path.write_bytes(path.read_bytes()[:-1] + b"?")
    read_block(tmp_path, pieces["matrix"], 2, block)
    assert torch.equal(block, tensors["matrix"][4:6])
    with pytest.raises(SerrateError, match="file is damaged"):
        read_block(tmp_path, pieces["matrix"], 3, block[:1])


def test_the_digest_of_arrays_and_of_tensors_is_the_released_one():
    arrays = {"b": np.arange(35, dtype=np.float32).reshape(7, 5), "a": np.array(3)}
    tensors = {name: torch.from_numpy(array) for name, array in arrays.items()}
    assert digest(["x"], arrays) == digest(["x"], tensors) == "ef6cdd866398d008ca69f29a8f28176d"


def test_arrays_need_no_torch(tmp_path):
    script = """
import sys, pathlib, numpy
from serrate.checkpoint.files import read_tensors, write_tensors
write_tensors(path := pathlib.Path(sys.argv[1]), {"a": numpy.arange(6)[::2]})
print(read_tensors(path, "numpy")["a"], "torch" in sys.modules)
"""
    printed = subprocess.check_output([sys.executable, "-c", script, tmp_path / "file"], text=True)
    assert printed == "[0 2 4] False\n"
