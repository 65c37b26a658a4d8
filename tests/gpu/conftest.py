import pytest
import torch

from tests.gpu import card


@pytest.fixture(scope="session", params=[pytest.param(card.KIND, marks=pytest.mark.gpu)])
def device():
    if not card.PRESENT:
        pytest.skip("no card")
    return torch.empty(0, device=card.NAME).device
