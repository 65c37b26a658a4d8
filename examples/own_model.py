"""Your own model and your own hook in `serrate train`. The recipe beside this file names both.

serrate demo --out demo
serrate train demo/train.csv --label clicked --recipe examples/own_model.toml --out own
serrate predict own demo/test.csv --out scores.csv --trust-code
"""

import torch
from torch import nn

from serrate import Hook


class GatedMLP(nn.Module):
    """An MLP whose inputs are each scaled by a gate that has seen them all.

    Serrate passes the first three arguments. The recipe's `[model]` section gives the rest.
    """

    def __init__(self, tables, dense_in_features, out_features, hidden=64):
        super().__init__()
        self.tables = tables
        configs = tables.embedding_bag_configs()
        size = dense_in_features + sum(c.embedding_dim * len(c.feature_names) for c in configs)
        self.gate = nn.Sequential(nn.Linear(size, size), nn.Sigmoid())
        self.mlp = nn.Sequential(
            nn.Linear(size, hidden), nn.ReLU(), nn.Linear(hidden, out_features)
        )

    def forward(self, dense_features, sparse_features):
        inputs = torch.cat([self.tables(sparse_features).values(), dense_features], dim=1)
        return self.mlp(2 * self.gate(inputs) * inputs)


class GoodEnough(Hook):
    """Stops training once the validation AUC reaches a goal."""

    def __init__(self, auc):
        self.goal = auc

    def on_phase_end(self, task):
        if not task.training and task.metrics["auc"] >= self.goal:
            task.stop(f"AUC has reached {self.goal}")
