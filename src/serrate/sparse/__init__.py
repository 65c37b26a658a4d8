"""Ragged features and the batches that hold them, under TorchRec's names."""

from serrate.sparse.batch import Batch
from serrate.sparse.jagged import JaggedTensor
from serrate.sparse.keyed import KeyedTensor
from serrate.sparse.keyed_jagged import KeyedJaggedTensor
from serrate.sparse.tensor_dict import maybe_td_to_kjt

__all__ = ["Batch", "JaggedTensor", "KeyedJaggedTensor", "KeyedTensor", "maybe_td_to_kjt"]
