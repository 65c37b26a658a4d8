"""Rankers and retrievers. A ranker is `model(dense_features, sparse_features) -> [B, K]`."""

from serrate.models.layers import MLP
from serrate.models.ranking.dcn import DCNv2
from serrate.models.ranking.deepfm import DeepFM
from serrate.models.ranking.din import DIN
from serrate.models.ranking.dlrm import DLRM, DLRM_DCN
from serrate.models.ranking.final_mlp import FinalMLP
from serrate.models.ranking.loss import WithLoss
from serrate.models.ranking.mmoe import MMoE
from serrate.models.retrieval.hstu import HSTU, HSTUEncoder
from serrate.models.retrieval.loss import Histories, WithSoftmaxLoss
from serrate.models.retrieval.retriever import Tower
from serrate.models.retrieval.sasrec import SASRec, SASRecEncoder
from serrate.models.retrieval.two_tower import TwoTower

__all__ = [
    "DIN",
    "DLRM",
    "DLRM_DCN",
    "HSTU",
    "MLP",
    "DCNv2",
    "DeepFM",
    "FinalMLP",
    "HSTUEncoder",
    "Histories",
    "MMoE",
    "SASRec",
    "SASRecEncoder",
    "Tower",
    "TwoTower",
    "WithLoss",
    "WithSoftmaxLoss",
]
