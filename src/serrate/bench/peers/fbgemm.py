"""FBGEMM's table-batched embeddings, and its jagged operators."""

from collections.abc import Callable, Sequence

import torch
from fbgemm_gpu import split_table_batched_embeddings_ops_inference as inference
from fbgemm_gpu import split_table_batched_embeddings_ops_training as training
from torch import Tensor

from serrate.bench.ops.jagged import Inputs
from serrate.bench.peers import need_multiples
from serrate.bench.tables.cases import Traffic
from serrate.bench.tables.contender import RATES, Contender, copied
from serrate.kernels.memory import allocate
from serrate.kernels.reference.rows import scales_and_biases
from serrate.kernels.request import code_bytes
from serrate.sparse import JaggedTensor


def tables(traffic: Traffic, weights: Sequence[Tensor], optimizer: str | None) -> Contender:
    """The training module, with the optimizer fused and its default bounds check."""
    need_multiples(traffic.widths, 4)
    place = (training.EmbeddingLocation.HOST, training.ComputeDevice.CPU)
    if traffic.device.type == "cuda":
        place = (training.EmbeddingLocation.DEVICE, training.ComputeDevice.CUDA)
    rule = {"Adagrad": "ADAGRAD", "RowWiseAdagrad": "ROWWISE_ADAGRAD"}.get(optimizer or "", "SGD")
    module = training.SplitTableBatchedEmbeddingBagsCodegen(
        [(*weight.shape, *place) for weight in weights],
        optimizer=training.OptimType[f"EXACT_{rule}"],
        learning_rate=RATES["lr"],
        eps=RATES["eps"],
        device=traffic.device,
    )
    _use_huge_pages(module)
    inputs = [(r.values(), r.offsets(), r.weights_or_none()) for r in traffic.requests]
    own = copied(weights, module.split_embedding_weights())
    return Contender(lambda request: module(*inputs[request]), own)


def quantized(traffic: Traffic, weights: Sequence[Tensor], bits: int) -> Contender:
    """The inference module, holding our codes, with the int32 ids that it prefers."""
    need_multiples(traffic.widths, 32 // bits)
    kind = inference.SparseType["FP16" if bits == 16 else f"INT{bits}"]
    place = inference.EmbeddingLocation["DEVICE" if traffic.device.type == "cuda" else "HOST"]
    module = inference.IntNBitTableBatchedEmbeddingBagsCodegen(
        [(c.name, c.num_embeddings, c.embedding_dim, kind, place) for c in traffic.configs],
        output_dtype=inference.SparseType.FP32,
        device=traffic.device,
    )
    module.initialize_weights()
    _use_huge_pages(module)
    parts = zip(traffic.widths, weights, module.split_embedding_weights(), strict=True)
    for width, rows, (codes, ends) in parts:
        codes.copy_(rows.view(torch.uint8)[:, : code_bytes(width, bits)])
        if ends is not None:
            ends.copy_(scales_and_biases(rows, width, bits).half().view(torch.uint8))
    inputs = [(r.values().int(), r.offsets().int(), r.weights_or_none()) for r in traffic.requests]
    return Contender(lambda request: module(*inputs[request]), weights)


def _use_huge_pages(module: torch.nn.Module) -> None:
    """Give its rows and their state the memory that ours have, which it does not ask for itself."""
    for name in ("weights_host", "momentum1_host"):
        if (held := getattr(module, name, None)) is not None and held.numel():
            held.data = allocate(held.shape, held.dtype, held.device).copy_(held.detach())


def _flat(x: JaggedTensor) -> tuple[Tensor, Tensor]:
    return x.values(), x.offsets()


def _nested(x: JaggedTensor) -> tuple[Tensor, list[Tensor]]:
    return x.values(), [x.offsets()]


_OPS = torch.ops.fbgemm
# As `bench.ops.jagged.OPERATORS`
JAGGED: dict[str, Callable[[Inputs], Tensor]] = {
    "jagged_to_padded_dense": lambda a: _OPS.jagged_to_padded_dense(*_nested(a.x), [a.longest]),
    "dense_to_jagged": lambda a: _OPS.dense_to_jagged(a.dense, [a.x.offsets()])[0],
    "jagged_dense_elementwise_add": lambda a: _OPS.jagged_dense_elementwise_add(
        *_nested(a.x), a.dense
    ),
    "jagged_dense_elementwise_add_jagged_output": lambda a: (
        _OPS.jagged_dense_elementwise_add_jagged_output(*_nested(a.x), a.dense)[0]
    ),
    "jagged_dense_elementwise_mul": lambda a: _OPS.jagged_dense_elementwise_mul(
        *_nested(a.x), a.dense
    )[0],
    "jagged_softmax": lambda a: _OPS.jagged_softmax(*_flat(a.x), a.longest)[0],
    "jagged_dense_bmm": lambda a: _OPS.jagged_dense_bmm(*_flat(a.x), a.matrices, a.longest)[0],
    "jagged_jagged_bmm": lambda a: _OPS.jagged_jagged_bmm(a.x.values(), *_flat(a.y), a.longest),
    "batched_dense_vec_jagged_2d_mul": lambda a: _OPS.batched_dense_vec_jagged_2d_mul(
        a.vectors, *_flat(a.x)
    ),
    "jagged_index_select": lambda a: _OPS.jagged_index_select(a.x.values(), a.x.lengths(), a.rows)[
        0
    ],
    "jagged_slice": lambda a: _OPS.jagged_slice(
        a.column.values(), a.column.lengths(), a.starts, a.longest // 2
    )[0],
}
