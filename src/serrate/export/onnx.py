"""ONNX, in standard operators and with no loop over bags, for onnxruntime in any language."""

from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor

from serrate.export.formats import Graph, Names, tensors_among
from serrate.export.loop_free import without_loops
from serrate.export.onnx_session import open_session

if TYPE_CHECKING:
    from torch.export import ExportedProgram

OPSET = 18
# From here on, weights go to `<file>.data`: onnxruntime maps that, and it may pass protobuf's 2 GB.
EXTERNAL_BYTES = 64 << 20


def write(program: "ExportedProgram", path: Path, names: Names) -> None:
    converted = torch.onnx.export(
        without_loops(program),
        input_names=names.inputs,
        output_names=names.outputs,
        opset_version=OPSET,
        custom_translation_table={torch.ops.aten.index_select.default: _index_select},
        dynamo=True,
        verbose=False,
    )
    assert converted is not None
    for node in converted.model.graph:
        node.metadata_props.clear()  # Stack traces, with this machine's paths.
    weights = [value.const_value for value in converted.model.graph.initializers.values()]
    size = sum(weight.nbytes for weight in weights if weight is not None)
    converted.save(path, external_data=size >= EXTERNAL_BYTES)


def _index_select(self: Any, dim: int, index: Any) -> Any:
    """Gather copies a slice at a time, which is four times slower where a slice is one number."""
    from onnxscript import INT32
    from onnxscript import opset18 as op

    index, rank = op.Reshape(index, [-1]), len(self.shape)
    if rank == 1 or dim % rank < rank - 1:
        return op.Gather(self, index, axis=dim)
    shape = op.Concat(op.Shape(self, end=-1), op.Shape(index), axis=0)
    return op.GatherElements(self, op.Expand(op.Cast(index, to=INT32.dtype), shape), axis=-1)


def load(path: Path) -> Graph:
    session = open_session(path, torch.get_num_threads())

    def run(leaves: Sequence[Any]) -> list[Tensor]:
        arrays = [leaf.numpy(force=True) for leaf in tensors_among(leaves)]
        return [torch.from_numpy(output) for output in session(arrays)]

    return run
