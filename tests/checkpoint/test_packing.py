import json
import math
from collections import deque

import numpy as np
import pytest
import torch

from serrate import SerrateError
from serrate.checkpoint.packing import pack, unpack


def test_nested_state_survives_json():
    state = {3: (1.5, None), "sets": [{1}, deque([math.inf], 4)], "scalar": np.float32(0.5)}
    arrays = [torch.ones(2, 3, dtype=torch.bfloat16).T, np.arange(4)[::-1]]
    tensors = {}
    packed = json.dumps(pack([state, arrays], tensors, "state"))
    found_state, found_arrays = unpack(json.loads(packed), tensors)
    assert found_state == state and found_state["sets"][1].maxlen == 4
    assert torch.equal(found_arrays[0], arrays[0]) and found_arrays[1].tolist() == [3, 2, 1, 0]
    with pytest.raises(SerrateError, match=r"state\['file'\], which holds a bytes"):
        pack({"file": b""}, tensors, "state")
