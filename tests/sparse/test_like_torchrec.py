"""The same expressions, evaluated with TorchRec's types and with ours."""

import inspect

import pytest
import torch

import serrate

torchrec = pytest.importorskip("torchrec")
TYPES = ["JaggedTensor", "KeyedJaggedTensor", "KeyedTensor"]
SETUP = """
ids, weights = torch.arange(10, 18), torch.linspace(0, 1, 8)
lengths, offsets = tensor([2, 0, 1, 1, 1, 3], dtype=torch.int32), tensor([0, 2, 2, 3, 4, 5, 8])
jt = JaggedTensor(values=ids, weights=weights, lengths=lengths)
vectors = JaggedTensor(torch.arange(16.0).view(8, 2), offsets=offsets)
kjt = KeyedJaggedTensor(keys=["a", "b", "c"], values=ids, weights=weights, lengths=lengths)
varied = KeyedJaggedTensor(
    ["a", "b", "c"], ids, offsets=offsets, stride_per_key_per_rank=[[1, 0], [2, 1], [1, 1]]
)
shared = KeyedJaggedTensor.from_lengths_sync(
    ["a", "b"], ids, lengths, stride_per_key_per_rank=[[1], [5]],
    inverse_indices=(["a", "b"], tensor([[0, 0, 0], [4, 0, 2]])),
)
kt = KeyedTensor(["a", "b"], [1, 3], torch.arange(8.0).view(2, 4))
other = KeyedTensor.from_tensor_list(["c", "d"], [torch.ones(2, 2), torch.zeros(2, 1)])
"""
EXPRESSIONS = """
jt, vectors, kjt, varied, shared, kt, other
jt.to_dense(), jt.to_dense_weights(), vectors.to_dense(), vectors.to_dense_weights()
jt.to_padded_dense(), jt.to_padded_dense(2, 9), jt.to_padded_dense(desired_length=5)
jt.to_padded_dense_weights(2, padding_value=0.5), vectors.to_padded_dense_weights()
vectors.to_padded_dense(), vectors.to_padded_dense(2, -1.0)
JaggedTensor.from_dense(jt.to_dense(), jt.to_dense_weights())
JaggedTensor.from_dense_lengths(ids.view(2, 4), tensor([3, 0]), weights.view(2, 4))
JaggedTensor.from_dense_lengths(weights.view(2, 2, 2), tensor([1, 2]))
JaggedTensor.empty(is_weighted=True, values_dtype=torch.int64).weights()
JaggedTensor.empty_like(jt, torch.device("cpu")).copy_(jt)
jt.device(), kjt.device(), kt.device(), jt.size_in_bytes(), kt.size_in_bytes()
jt.offsets_or_none(), kjt.offsets_or_none(), varied.lengths_or_none()
kjt["b"], kjt.to_dict(), varied["b"], varied.to_dict()
kjt.index_per_key(), kjt.lengths_offset_per_key(), varied.lengths_offset_per_key()
kjt.length_per_key_or_none(), kjt.sync().length_per_key_or_none(), kjt.offset_per_key_or_none()
kjt.sync().unsync().length_per_key_or_none(), kjt.flatten_lengths()
kjt.permute([2, 0, 0]), kjt.permute([1]), varied.permute([2, 1, 2])
kjt.split([1, 2]), kjt.split([1, 0, 2])[1].stride(), kjt.split([3]), varied.split([2, 1])[0]
varied.split([2, 1])[1], varied.split([1, 2]), varied.permute([0]), shared.split([1, 1])
shared.permute([1, 0]), shared.permute([0]), varied.split([0, 3])[0].stride()
varied.split([2, 1])[1].to_dict(), varied.split([1, 2])[0].to(torch.device("cpu")).split([1])
KeyedJaggedTensor(["a", "b"], ids, lengths=lengths, stride=7, stride_per_key_per_rank=[[1], [5]])
KeyedJaggedTensor(["a", "b"], ids, lengths=lengths, inverse_indices=(["a"], tensor([[0, 1]])))
KeyedJaggedTensor.concat(varied.split([2, 1])[::-1]), KeyedJaggedTensor.concat([shared]).stride()
KeyedJaggedTensor(["a", "b", "c"], ids.to("meta"), lengths=lengths.to("meta")).length_per_key()
KeyedJaggedTensor.concat([kjt, kjt]), KeyedJaggedTensor.concat([varied, varied])
KeyedJaggedTensor.from_jt_dict(kjt.to_dict()), KeyedJaggedTensor.from_jt_dict(varied.to_dict())
KeyedJaggedTensor.from_offsets_sync(["a", "b"], ids, offsets, weights)
KeyedJaggedTensor.empty(), KeyedJaggedTensor.empty(is_weighted=True)
KeyedJaggedTensor.empty_like(kjt)
KeyedJaggedTensor.empty_like(kjt, torch.device("cpu")).copy_(kjt)
kjt.to(torch.device("cpu"), non_blocking=True, dtype=torch.float16)
shared.inverse_indices(), kjt.inverse_indices_or_none()
kjt.to_dict()["b"].offsets_or_none()
KeyedJaggedTensor(["a", "b"], ids, lengths=lengths, stride_per_key=[1, 5]).stride_per_key()
JaggedTensor(tensor([]), offsets=tensor([])).lengths()
kt["b"], kt.to_dict(), kt.to(torch.device("cpu"))
KeyedTensor(["a", "b"], [3, 1], weights.view(4, 2), key_dim=0).to_dict()
KeyedTensor.regroup([kt, other], [["d", "a"], ["b", "c", "a"]])
KeyedTensor.regroup_as_dict([kt, other], [["d", "a"], ["b"]], ["x", "y"])
""".strip().splitlines()
ACCESSORS = {
    "JaggedTensor": "values weights_or_none lengths offsets",
    "KeyedJaggedTensor": "keys values weights_or_none lengths offsets stride stride_per_key"
    " stride_per_key_per_rank variable_stride_per_key length_per_key offset_per_key",
    "KeyedTensor": "keys values key_dim length_per_key offset_per_key",
}


def plain(value):
    if accessors := ACCESSORS.get(type(value).__name__):
        return {name: plain(getattr(value, name)()) for name in accessors.split()}
    if isinstance(value, dict):
        return [(key, plain(item)) for key, item in value.items()]
    if isinstance(value, list | tuple):
        return [plain(item) for item in value]
    if isinstance(value, torch.Tensor):
        return value.tolist(), value.dtype if value.numel() else None
    return value


def evaluate(expression, library):
    names = {name: getattr(library, name) for name in TYPES}
    names |= {"torch": torch, "tensor": torch.tensor}
    exec(SETUP, names)
    return plain(eval(expression, names))


@pytest.mark.parametrize("expression", EXPRESSIONS)
def test_an_expression_has_the_same_value(expression):
    assert evaluate(expression, serrate) == evaluate(expression, torchrec)


@pytest.mark.parametrize("name", TYPES)
def test_every_public_method_takes_the_same_arguments(name):
    for method, theirs in inspect.getmembers(getattr(torchrec, name), inspect.isfunction):
        # The rest serve TorchRec's own exchange between ranks.
        if method == "__init__" or not method.startswith(("_", "dist_", "clear_storage")):
            ours = list(inspect.signature(getattr(getattr(serrate, name), method)).parameters)
            assert ours == list(inspect.signature(theirs).parameters), method
