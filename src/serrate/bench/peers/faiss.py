"""faiss's exact search."""

from collections.abc import Callable

import faiss
import torch
from torch import Tensor

from serrate.bench.peers import Unable


def flat_index(items: Tensor) -> Callable[[Tensor, int], Tensor]:
    """A function from queries and k to the best scores, on as many threads as torch has."""
    if not items.is_cpu:
        raise Unable("it is measured on the CPU only")
    faiss.omp_set_num_threads(torch.get_num_threads())
    index = faiss.IndexFlatIP(items.shape[1])
    index.add(items.numpy())
    return lambda queries, k: torch.from_numpy(index.search(queries.numpy(), k)[0])
