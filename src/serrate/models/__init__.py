"""Recommendation models. Each is `model(dense_features, sparse_features) -> logits [B, K]`."""

from serrate.models.layers import MLP
from serrate.models.ranking.dcn import DCNv2
from serrate.models.ranking.deepfm import DeepFM
from serrate.models.ranking.din import DIN
from serrate.models.ranking.dlrm import DLRM, DLRM_DCN
from serrate.models.ranking.final_mlp import FinalMLP
from serrate.models.ranking.loss import WithLoss
from serrate.models.ranking.mmoe import MMoE

__all__ = ["DIN", "DLRM", "DLRM_DCN", "MLP", "DCNv2", "DeepFM", "FinalMLP", "MMoE", "WithLoss"]
