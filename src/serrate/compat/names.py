"""TorchRec's modules and names, each with what stands for it. Nothing loads until it is used."""

import re
import sys
from functools import cache, partial
from importlib import import_module
from importlib.machinery import ModuleSpec
from types import ModuleType
from typing import Any

_PIPELINES = """
    TrainPipeline TrainPipelineBase TrainPipelineSparseDist PrefetchTrainPipelineSparseDist
    EvalPipelineSparseDist"""
# Each of TorchRec's modules: the names that it has here, by the module of ours that holds them.
MODULES = {
    "": {"compat.checkpoints": "load_checkpoint", "compat.fused": "EmbOptimType WeightDecayMode"},
    "datasets.criteo": {
        "compat.batches": """
            CAT_FEATURE_COUNT INT_FEATURE_COUNT DEFAULT_CAT_NAMES DEFAULT_INT_NAMES
            DEFAULT_LABEL_NAME"""
    },
    "datasets.movielens": {"compat.batches": "DEFAULT_RATINGS_COLUMN_NAMES"},
    "datasets.random": {"compat.batches": "RandomRecDataset"},
    "datasets.utils": {"sparse": "Batch"},
    "distributed.comm": {"compat.planning": "get_local_rank get_local_size"},
    "distributed.embedding": {"compat.sharders": "EmbeddingCollectionSharder"},
    "distributed.embedding_types": {"compat.planning": "EmbeddingComputeKernel"},
    "distributed.embeddingbag": {"compat.sharders": "EmbeddingBagCollectionSharder"},
    "distributed.fbgemm_qcomm_codec": {
        "compat.sharders": "CommType QCommsConfig get_qcomm_codecs_registry"
    },
    "distributed.model_parallel": {
        "compat.model_parallel": "DistributedModelParallel DefaultDataParallelWrapper",
        "compat.sharders": "get_default_sharders",
    },
    "distributed.planner.planners": {"compat.planning": "EmbeddingShardingPlanner"},
    "distributed.planner.storage_reservations": {
        "compat.planning": "FixedPercentageStorageReservation HeuristicalStorageReservation"
    },
    "distributed.planner.types": {"compat.planning": "ParameterConstraints Topology"},
    "distributed.shard": {"compat.model_parallel": "shard_modules"},
    "distributed.sharding_plan": {
        "compat.planning": """
            apply_to_all column_wise construct_module_sharding_plan data_parallel row_wise
            table_row_wise table_wise""",
        "compat.sharders": "get_default_sharders",
    },
    "distributed.train_pipeline.train_pipelines": {"compat.pipelines": _PIPELINES},
    "distributed.types": {
        "compat.model_parallel": "ShardingEnv",
        "compat.planning": """
            EmbeddingModuleShardingPlan ParameterSharding ShardingPlan ShardingType""",
        "compat.sharded_state": "Shard ShardMetadata ShardedTensor",
        "compat.sharders": "ModuleSharder",
    },
    "inference.modules": {"compat.quantizing": "quantize_embeddings quantize_inference_model"},
    "inference.state_dict_transform": {"compat.sharded_state": "state_dict_gather"},
    "models.dlrm": {"models": "DLRM DLRM_DCN", "compat.layers": "DLRM_Projection DLRMTrain"},
    "modules.crossnet": {"compat.layers": "LowRankCrossNet"},
    "modules.embedding_configs": {
        "embedding": "DataType EmbeddingBagConfig EmbeddingConfig PoolingType"
    },
    "modules.embedding_modules": {"embedding": "EmbeddingBagCollection EmbeddingCollection"},
    "modules.mlp": {"compat.layers": "MLP Perceptron"},
    "optim.apply_optimizer_in_backward": {"compat.in_backward": "apply_optimizer_in_backward"},
    "optim.clipping": {"compat.wrappers": "GradientClipping GradientClippingOptimizer"},
    "optim.fused": {"compat.fused": "FusedOptimizer"},
    "optim.keyed": {
        "compat.keyed": "CombinedOptimizer KeyedOptimizer KeyedOptimizerWrapper OptimizerWrapper"
    },
    "optim.optimizers": {
        "compat.in_backward": """
            Adagrad Adam LAMB LarsSGD PartialRowWiseAdam PartialRowWiseLAMB SGD
            in_backward_optimizer_filter"""
    },
    "optim.rowwise_adagrad": {"compat.in_backward": "RowWiseAdagrad"},
    "optim.warmup": {"compat.wrappers": "WarmupOptimizer WarmupPolicy WarmupStage"},
    "sparse.jagged_tensor": {"sparse": "JaggedTensor KeyedJaggedTensor KeyedTensor"},
    "sparse.tensor_dict": {"sparse": "maybe_td_to_kjt"},
    "streamable": {"compat.batches": "Multistreamable Pipelineable"},
    "types": {"embedding": "DataType"},
}
# What to use for the rest: the first whose pattern is found in the path.
INSTEAD = {
    "mc_|ManagedCollision|MCH|hash_mc|itep": "dynamic=serrate.DynamicIds() in a table's config",
    "SemiSync|semi_?sync": "serrate.TrainPipeline with ahead='stale_lookup'",
    "pipeline": "TrainPipelineSparseDist, or serrate.TrainPipeline",
    "metric": "serrate.metrics",
    "fx|jit|pt2|tracer|^ir": "torch.compile, or serrate.export",
    "quant|inference": "quantize_embeddings on a model that is not sharded, and serrate.export",
    "planner|proposer|partitioner|enumerator": "EmbeddingShardingPlanner with constraints",
    "cache|key_?value|uvm": "cache=serrate.RowCache(...) in a table's config",
    "process|fp_|PositionWeighted": "an EmbeddingBagCollection with is_weighted=True",
    "^datasets|criteo": "serrate.data, which reads files, or RandomRecDataset",
    "^models|deepfm|crossnet|arch$": "a model from serrate.models, such as DeepFM or DCNv2",
    "^optim": "an optimizer from serrate.optim",
    "^distributed|DMP|shard": "DistributedModelParallel, or serrate.shard",
    "": "what docs/from-torchrec.md lists for it",
}


@cache
def offered(path: str) -> dict[str, str]:
    """The names in a module and in all below it, each with our module that holds it."""
    below = [names for module, names in MODULES.items() if _within(module, path)]
    return {name: ours for names in below for ours in names for name in names[ours].split()}


def find(path: str, name: str) -> Any:
    # TorchRec's modules import each other's names, and programs take them from any of those.
    if name in offered(""):
        return getattr(import_module(f"serrate.{offered('')[name]}"), name)
    if offered(inner := f"{path}.{name}".lstrip(".")):
        return import_module(f"serrate.compat.{inner}")
    raise AttributeError(_missing(inner))


def install() -> None:
    sys.meta_path.append(_Finder())


def _within(module: str, package: str) -> bool:
    return not package or f"{module}.".startswith(f"{package}.")


def _missing(path: str) -> str:
    advice = next(use for pattern, use in INSTEAD.items() if re.search(pattern, path, re.I))
    return f"serrate.compat has no equivalent of torchrec.{path}. Use {advice}."


class _Module(ModuleType):
    def __setattr__(self, name: str, value: Any) -> None:
        # Once imported, optim.apply_optimizer_in_backward must not hide the function of that name.
        if not (isinstance(value, _Module) and name in offered("")):
            super().__setattr__(name, value)


class _Finder:
    """Makes TorchRec's modules, empty. `from module import unknown` ends here too."""

    def find_spec(self, name: str, *_: Any) -> Any:
        if (path := name.removeprefix("serrate.compat.")) == name:
            return None
        if not offered(path):
            raise ImportError(_missing(path))
        return ModuleSpec(name, self, is_package=True)  # type: ignore[arg-type]

    def create_module(self, spec: ModuleSpec) -> ModuleType:
        return _Module(spec.name)

    def exec_module(self, module: ModuleType) -> None:
        path = module.__name__.removeprefix("serrate.compat.")
        vars(module).update(__getattr__=partial(find, path), __all__=list(offered(path)))
