"""DeepFM as the usual PyTorch libraries train it: pandas, padded lists, a DataLoader, dense Adam.

It runs as a program, so that it is timed from files to test AUC as `serrate train` is:

    python -m serrate.bench.peers.deepfm TRAIN VALID TEST LABEL TARGET_AUC

Every column is taken as a category or a list of them. It stops at the first epoch whose validation
AUC reaches the target, or after two that bring no gain, and prints its result as JSON.
"""

import copy
import json
import sys
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np
import pandas as pd
import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.utils.data import DataLoader

WIDTH, LAYERS, DROPOUT, BATCH, RATE, PATIENCE = 16, (256, 256, 256), 0.1, 2048, 1e-3, 2


class PlainDeepFM(nn.Module):
    def __init__(self, sizes: Sequence[int]) -> None:
        super().__init__()
        self.vectors = nn.ModuleList(nn.Embedding(size, WIDTH) for size in sizes)
        self.scalars = nn.ModuleList(nn.Embedding(size, 1) for size in sizes)
        for weight in self.parameters():
            nn.init.normal_(weight, std=0.01)
        self.deep, size = nn.Sequential(), WIDTH * len(sizes)
        for out in LAYERS:
            self.deep.extend([nn.Linear(size, out), nn.ReLU(), nn.Dropout(DROPOUT)])
            size = out
        self.deep.append(nn.Linear(size, 1))

    def forward(self, columns: Sequence[Tensor]) -> Tensor:
        fields, scalars = (
            torch.stack([_pooled(*pair) for pair in zip(tables, columns, strict=True)], 1)
            for tables in (self.vectors, self.scalars)
        )
        pairs = (fields.sum(1).square() - fields.square().sum(1)).sum(1) / 2
        logits: Tensor = scalars.sum((1, 2)) + pairs + self.deep(fields.flatten(1))[:, 0]
        return logits


def _pooled(table: nn.Module, ids: Tensor) -> Tensor:
    rows: Tensor = table(ids)
    if ids.shape[1] == 1:
        return rows.squeeze(1)
    present = (ids > 0).unsqueeze(2)
    return (rows * present).sum(1) / present.sum(1).clamp(min=1)


def _encode(columns: Sequence[Any]) -> tuple[int, list[Tensor]]:
    """A column's table size, and its ids in each file. Id 0 is for padding and unseen values."""
    is_list = isinstance(columns[0].iloc[0], np.ndarray)
    known = pd.Index((columns[0].explode() if is_list else columns[0]).unique())
    encoded = []
    for column in columns:
        cells = column.explode() if is_list else column
        ids = known.get_indexer(cells) + 1
        if is_list:
            places = cells.groupby(level=0).cumcount().to_numpy()
            padded = np.zeros((len(column), places.max() + 1), np.int64)
            padded[cells.index, places] = ids
            ids = padded
        encoded.append(torch.from_numpy(ids).view(len(column), -1))
    return len(known) + 1, encoded


def _batches(columns: Sequence[Tensor], shuffle: bool = False) -> Iterator[Sequence[Tensor]]:
    """As in the fastest of those libraries, the DataLoader takes each row from one NumPy matrix."""
    matrix: Any = torch.cat(list(columns), 1).numpy()
    for rows in DataLoader(matrix, BATCH, shuffle, collate_fn=np.stack):
        yield torch.from_numpy(rows).split([column.shape[1] for column in columns], 1)


@torch.no_grad()
def _auc(model: nn.Module, rows: Sequence[Tensor]) -> float:
    model.eval()
    scores = torch.cat([model(columns) for _, *columns in _batches(rows)])
    positive = rows[0][:, 0].numpy() == 1
    ranks = pd.Series(scores.numpy()).rank().to_numpy()
    return float((ranks[positive].mean() - (positive.sum() + 1) / 2) / (~positive).sum())


def train_plainly(files: Sequence[str], label: str, target: float) -> dict[str, float]:
    torch.manual_seed(0)
    frames = [pd.read_parquet(f) if f.endswith(".parquet") else pd.read_csv(f) for f in files]
    frames = [frame.reset_index(drop=True) for frame in frames]
    labels = [torch.tensor(frame.pop(label).to_numpy()).long().unsqueeze(1) for frame in frames]
    encoded = [_encode([frame[name] for frame in frames]) for name in frames[0]]
    train, valid, test = ([labels[part], *(ids[part] for _, ids in encoded)] for part in range(3))
    model = best = PlainDeepFM([size for size, _ in encoded])
    optimizer = torch.optim.Adam(model.parameters(), RATE)
    scores: list[float] = []
    while not scores or (max(scores) < target and np.argmax(scores) + PATIENCE >= len(scores)):
        model.train()
        for truth, *columns in _batches(train, shuffle=True):
            optimizer.zero_grad()
            F.binary_cross_entropy_with_logits(model(columns), truth[:, 0].float()).backward()
            optimizer.step()
        scores.append(_auc(model, valid))
        if np.argmax(scores) == len(scores) - 1:
            best = copy.deepcopy(model)
        print(
            f"plain DeepFM, epoch {len(scores)}: validation AUC {scores[-1]:.4f}", file=sys.stderr
        )
    return {"auc": _auc(best, test), "epochs": len(scores)}


if __name__ == "__main__":
    print(json.dumps(train_plainly(sys.argv[1:4], sys.argv[4], float(sys.argv[5]))))
