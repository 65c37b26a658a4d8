"""Recommendation models with large embedding tables, from a raw click log to a served score.

Names load on first use, so that importing the package costs neither torch nor Numba.
"""

from typing import TYPE_CHECKING

from serrate import processor, released
from serrate.lazy import lazy_getattr

if TYPE_CHECKING:
    from serrate.distributed import shard
    from serrate.embedding import (
        DataType,
        DynamicIds,
        EmbeddingBagCollection,
        EmbeddingBagConfig,
        EmbeddingCollection,
        EmbeddingConfig,
        PoolingType,
        RowCache,
        quantize,
    )
    from serrate.errors import SerrateError
    from serrate.pipeline import TrainPipeline
    from serrate.serving import Predictor, Recommender
    from serrate.sparse import Batch, JaggedTensor, KeyedJaggedTensor, KeyedTensor, maybe_td_to_kjt
    from serrate.training import Hook, Task, Trainer
    from serrate.workflow import fit

_NAMES = {
    "distributed": ["shard"],
    "embedding": [
        "DataType", "DynamicIds", "EmbeddingBagCollection", "EmbeddingBagConfig",
        "EmbeddingCollection", "EmbeddingConfig", "PoolingType", "RowCache", "quantize",
    ],
    "errors": ["SerrateError"],
    "pipeline": ["TrainPipeline"],
    "serving": ["Predictor", "Recommender"],
    "sparse": ["Batch", "JaggedTensor", "KeyedJaggedTensor", "KeyedTensor", "maybe_td_to_kjt"],
    "training": ["Hook", "Task", "Trainer"],
    "workflow": ["fit"],
}  # fmt: skip
_PACKAGES = {
    "checkpoint", "compat", "data", "distributed", "export", "metrics", "models", "ops", "optim",
    "shapes", "testing", "training", "workflow",
}  # fmt: skip

__all__ = [
    "Batch",
    "DataType",
    "DynamicIds",
    "EmbeddingBagCollection",
    "EmbeddingBagConfig",
    "EmbeddingCollection",
    "EmbeddingConfig",
    "Hook",
    "JaggedTensor",
    "KeyedJaggedTensor",
    "KeyedTensor",
    "PoolingType",
    "Predictor",
    "Recommender",
    "RowCache",
    "SerrateError",
    "Task",
    "TrainPipeline",
    "Trainer",
    "fit",
    "maybe_td_to_kjt",
    "quantize",
    "shard",
]

__getattr__ = lazy_getattr(__name__, _NAMES, _PACKAGES)
released.install()
processor.choose_level()


def __dir__() -> list[str]:
    return sorted([*__all__, *_PACKAGES])
