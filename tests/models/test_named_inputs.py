import pytest
import torch
from torch import nn

from serrate import Batch, JaggedTensor, KeyedJaggedTensor
from serrate.models import WithLoss
from serrate.models.ranking.adapted import Adapted


class Plain(nn.Module):
    def forward(self, dense, sparse):
        return dense[:, 0]


class Named(nn.Module):
    def forward(self, dense, sparse, photo, *, history, absent=100):
        return dense[:, 0] + photo.sum(1) + history.lengths() + absent


class Greedy(nn.Module):
    def forward(self, dense, sparse, **fields):
        return dense[:, 0] + len(fields)


WRAPPERS = {
    "bare": lambda model: model,
    "adapted": lambda model: Adapted(model, 1, 0, [0], [1]),
    "compiled": lambda model: torch.compile(model, backend="eager"),
}


@pytest.mark.parametrize("wrapper", WRAPPERS)
@pytest.mark.parametrize(
    ("model", "logits"), [(Plain, [1, 2]), (Named, [133, 172]), (Greedy, [4, 5])]
)
def test_a_model_gets_the_fields_that_its_forward_names(model, logits, wrapper):
    fields = {
        "photo": torch.tensor([[10.0, 20.0], [30.0, 40.0]]),
        "history": JaggedTensor(torch.tensor([7, 8]), lengths=torch.tensor([2, 0])),
        "unasked": torch.zeros(2),
    }
    sparse = KeyedJaggedTensor(["id"], torch.tensor([0, 1]), lengths=torch.tensor([1, 1]))
    batch = Batch(torch.tensor([[1.0], [2.0]]), sparse, torch.ones(2), fields=fields)
    _, scored = WithLoss(WRAPPERS[wrapper](model()))(batch)
    assert scored.logits.flatten().tolist() == logits
