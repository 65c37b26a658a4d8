"""Quantizing a model's tables, by torch's names for the types."""

import copy
from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch import nn

from serrate.compat.model_parallel import DistributedModelParallel
from serrate.embedding import EmbeddingBagCollection, EmbeddingCollection, quantize
from serrate.embedding.collections import Collection
from serrate.errors import SerrateError

_BITS = {
    "float16": 16,
    "qint8": 8,
    "quint8": 8,
    "int8": 8,
    "uint8": 8,
    "quint4x2": 4,
    "quint2x4": 2,
}


def quantize_embeddings(
    module: nn.Module,
    dtype: torch.dtype,
    inplace: bool,
    additional_qconfig_spec_keys: Sequence[type[nn.Module]] | None = None,
    additional_mapping: Mapping[Any, Any] | None = None,
    output_dtype: torch.dtype = torch.float32,
    per_table_weight_dtype: Mapping[str, torch.dtype] | None = None,
) -> nn.Module:
    """Quantize each EmbeddingBagCollection, and the further kinds of collection that are listed."""
    if output_dtype != torch.float32 or additional_mapping:
        raise SerrateError(
            "quantized tables give float32, and keep their collection's class. Leave out"
            " output_dtype and additional_mapping, and convert the output with .to()."
        )
    kinds, own = (EmbeddingBagCollection, *(additional_qconfig_spec_keys or ())), {}
    for part in module.modules():
        if isinstance(part, DistributedModelParallel) or getattr(part, "sharded_lookup", None):
            raise SerrateError(
                "a sharded model cannot be quantized. Bring its weights into a plain one with"
                " state_dict_gather or load_checkpoint, and quantize that."
            )
        for table in part.tables() if isinstance(part, Collection) and type(part) in kinds else ():
            chosen = (per_table_weight_dtype or {}).get(table.config.name, dtype)
            if not (bits := _BITS.get(str(chosen).removeprefix("torch."))):
                raise SerrateError(f"tables cannot be {chosen}. Use torch's {', '.join(_BITS)}.")
            own[id(table)] = quantize(table, bits)
    if not inplace:
        return copy.deepcopy(module, own).eval()  # It takes these for copies that it has made.
    for part in list(module.modules()):
        for name, child in list(part.named_children()):
            if id(child) in own:
                part.add_module(name, own[id(child)])
    return module.eval()


def quantize_inference_model(
    model: nn.Module,
    *,
    per_table_weight_dtype: Mapping[str, torch.dtype] | None = None,
    quantization_dtype: torch.dtype = torch.int8,
    output_dtype: torch.dtype = torch.float32,
) -> nn.Module:
    """Quantize every collection, in place."""
    options = [EmbeddingCollection], None, output_dtype, per_table_weight_dtype
    return quantize_embeddings(model, quantization_dtype, True, *options)
