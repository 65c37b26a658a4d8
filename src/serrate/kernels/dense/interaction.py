import torch
from torch import Tensor


def dot_interaction(dense: Tensor, fields: Tensor) -> Tensor:
    vectors = torch.cat([dense.unsqueeze(1), fields], dim=1)
    count = vectors.shape[1]
    pairs = [i * count + j for i in range(count) for j in range(i + 1, count)]
    products = torch.bmm(vectors, vectors.transpose(1, 2)).flatten(1)
    index = torch.tensor(pairs, dtype=torch.int64, device=dense.device)
    return torch.cat([dense, products.index_select(1, index)], dim=1)
