"""Recommendation models. Each is `model(dense_features, sparse_features) -> logits [B, K]`."""

from serrate.models.dcn import DCNv2
from serrate.models.deepfm import DeepFM
from serrate.models.din import DIN
from serrate.models.dlrm import DLRM, DLRM_DCN
from serrate.models.final_mlp import FinalMLP
from serrate.models.layers import MLP
from serrate.models.loss import WithLoss
from serrate.models.mmoe import MMoE

__all__ = ["DIN", "DLRM", "DLRM_DCN", "MLP", "DCNv2", "DeepFM", "FinalMLP", "MMoE", "WithLoss"]
