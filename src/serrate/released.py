"""Where the modules of earlier releases went, so that old imports and pickles still find them."""

import sys
from collections.abc import Sequence
from functools import partial
from importlib import import_module
from importlib.machinery import ModuleSpec
from types import ModuleType
from typing import Any

# Each module that is gone, with those that now hold what it held.
MOVED = {
    "data.cells": "data.values.cells",
    "data.chunks": "data.values.chunks",
    "data.columns": "data.values.columns",
    "data.dataset": "data.cache.dataset",
    "data.delimited": "data.sources.delimited",
    "data.dialect": "data.sources.dialect",
    "data.digests": "data.sources.digests",
    "data.fitting": "data.cache.fitting",
    "data.frames": "data.values.frames",
    "data.guessing": "data.features.sample data.planning",
    "data.integers": "data.features.integers",
    "data.keys": "data.values.keys",
    "data.labels": "data.targets",
    "data.margins": "data.sources.totals",
    "data.plain_text": "data.sources.plain_text data.values.plain_numbers",
    "data.records": "data.parsing data.features.feature",
    "data.roles": "data.features.plan data.planning",
    "data.sampling": "data.sources.source",
    "data.scaling": "data.features.number",
    "data.staging": "data.cache.staging data.cache.holdout",
    "data.textfiles": "data.sources.textfiles",
    "data.threads": "data.sources.threads",
    "data.vocabulary": "data.features.vocabulary",
    "distributed.assembly": "distributed.tables.output_dist",
    "distributed.cluster": "distributed.plan.cluster",
    "distributed.collections": "distributed.tables.collections distributed.tables.released",
    "distributed.costs": "distributed.plan.costs",
    "distributed.exchange": "distributed.comm.collectives distributed.comm.control",
    "distributed.joining": "distributed.tables.output_dist_cpu",
    "distributed.lanes": "distributed.tables.lookup",
    "distributed.messages": "distributed.tables.input_dist",
    "distributed.optimizer_state": "distributed.tables.optimizer_state",
    "distributed.placement": "distributed.plan.placement",
    "distributed.planner": "distributed.plan.planner",
    "distributed.regions": "distributed.tables.regions",
    "distributed.relay": "distributed.tables.host_reduce",
    "distributed.replicas": "distributed.tables.data_parallel",
    "distributed.routing": "distributed.tables.bucketize",
    "distributed.shards": "distributed.tables.shards",
    "distributed.shared_memory": "distributed.comm.shared_memory",
    "distributed.state": "checkpoint.state checkpoint.index",
    "distributed.tensor_files": "checkpoint.files",
    "distributed.turnout": "distributed.comm.uneven_inputs",
    "embedding.backing": "embedding.cache.tensor",
    "embedding.growing": "embedding.remapping",
    "embedding.homes": "embedding.cache.backing",
    "embedding.id_map": "embedding.dynamic.id_map",
    "embedding.renewal": "embedding.dynamic.eviction",
    "embedding.row_log": "embedding.cache.row_log",
    "embedding.store": "embedding.cache.storage",
    "kernels.buffers": "kernels.memory",
    "kernels.cpu.pointers": "kernels.intrinsics",
    "kernels.cuda.summing": "kernels.cuda.stepping",
    "kernels.dense": "kernels.cpu.dense",
    "kernels.dense.activation": "kernels.cpu.dense.activation",
    "kernels.dense.factors": "kernels.cpu.dense.factorization",
    "kernels.dense.interaction": "ops.interaction",
    "kernels.dense.jobs": "kernels.cpu.launcher",
    "kernels.dense.lanes": "kernels.cpu.simd",
    "kernels.dense.layer": "kernels.request",
    "kernels.dense.linear": "ops.linear",
    "kernels.dense.packing": "kernels.cpu.dense.packing",
    "kernels.dense.pairs": "kernels.cpu.dense.dot_interaction",
    "kernels.dense.passes": "kernels.cpu.dense.mlp",
    "kernels.dense.piecewise": "ops.piecewise",
    "kernels.dense.product": "kernels.cpu.dense.gemm",
    "kernels.dense.route": "kernels.dispatch",
    "kernels.dense.rows": "kernels.cpu.dense.micro_kernels",
    "kernels.dense.tiles": "kernels.cpu.dense.micro_kernels",
    "kernels.untraced": "torch_private",
    "models.adapted": "models.ranking.adapted",
    "models.dcn": "models.ranking.dcn",
    "models.deepfm": "models.ranking.deepfm",
    "models.din": "models.ranking.din",
    "models.dlrm": "models.ranking.dlrm",
    "models.final_mlp": "models.ranking.final_mlp",
    "models.loss": "models.ranking.loss",
    "models.mmoe": "models.ranking.mmoe",
    "models.spec": "models.ranking.spec models.base",
    "serving.batching": "serving.http.batching",
    "serving.openapi": "serving.http.openapi",
    "serving.server": "serving.http.server",
    "serving.sharing": "objectives.ranking.sharing",
    "serving.watching": "serving.http.watching",
    "training.hooks.average_kernel": "kernels.cpu.averaging",
    "training.hooks.best_weights": "training.hooks.checkpoint",
    "training.hooks.summary": "training.hooks.progress",
    "training.lock": "storage",
    "training.packing": "checkpoint.packing",
    "training.randomness": "training.feed",
    "training.signals": "training.hooks.checkpoint",
    "workflow.defaults": "objectives.ranking.defaults",
    "workflow.recipe": "recipe",
    "workflow.report_charts": "workflow.report.charts",
}
RENAMED = {
    "data.margins.find_margins": "data.sources.totals.find_units_and_totals",
    "data.margins.may_have_margins": "data.sources.totals.may_have_units_or_totals",
    "distributed.collections.Holding": "distributed.tables.collections.HeldShard",
    "distributed.exchange.Notes": "distributed.comm.control.ControlChannel",
    "distributed.routing.Output": "distributed.tables.bucketize.ShardedFeature",
    "models.spec.ModelSpec": "models.ranking.spec.RankerSpec",
}


class _Finder:
    """Makes a module that is gone, empty: it looks up each name when asked."""

    def find_spec(self, name: str, path: Sequence[str] | None, target: Any = None) -> Any:
        gone = name.startswith("serrate.") and name.removeprefix("serrate.") in MOVED
        return ModuleSpec(name, self, is_package=True) if gone else None  # type: ignore[arg-type]

    def create_module(self, spec: ModuleSpec) -> None:
        return None

    def exec_module(self, module: ModuleType) -> None:
        vars(module)["__getattr__"] = partial(_find, module.__name__.removeprefix("serrate."))


def _find(old: str, name: str) -> Any:
    places = [f"{module}.{name}" for module in MOVED[old].split() if not name.startswith("__")]
    for place in [RENAMED[f"{old}.{name}"]] if f"{old}.{name}" in RENAMED else places:
        module, _, new_name = place.rpartition(".")
        if hasattr(found := import_module(f"serrate.{module}"), new_name):
            return getattr(found, new_name)
    raise AttributeError(f"module 'serrate.{old}' has no attribute {name!r}")


def install() -> None:
    sys.meta_path.append(_Finder())
