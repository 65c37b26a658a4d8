"""Each private name of torch's does what Serrate relies on, and stands in one file."""

import pytest
import torch
from torch.utils.data import default_collate

from serrate import torch_private


def test_a_registered_class_is_mapped_as_a_tree():
    class Pair:
        def __init__(self, parts):
            self.parts = list(parts)

    pytree = torch_private.pytree
    pytree.register_pytree_node(Pair, lambda pair: (pair.parts, None), lambda parts, _: Pair(parts))
    assert pytree.tree_map(abs, {"a": Pair([-1, 2])})["a"].parts == [1, 2]


def test_the_default_collate_asks_the_map(monkeypatch):
    monkeypatch.setitem(torch_private.default_collate_fn_map, complex, lambda rows, **_: sum(rows))
    assert default_collate([1j, 2j]) == 3j


def test_an_edit_through_a_view_changes_the_version():
    tensor = torch.zeros(2)
    before = torch_private.version_of(tensor)
    tensor[:1].add_(1)
    assert torch_private.version_of(tensor) == before + 1


def test_a_false_fact_about_sizes_raises():
    torch_private.check_sizes(True)
    with pytest.raises(RuntimeError):
        torch_private.check_sizes(False)


def test_a_wrapper_subclass_has_a_shape_and_is_handed_each_operator():
    class Named(torch.Tensor):
        @classmethod
        def __torch_dispatch__(cls, op, types, args=(), kwargs=None):
            return torch.tensor(float(op is torch.ops.aten.neg.default))

    huge = torch_private.wrapper_subclass(Named, torch.Size([2**40, 8]), torch.zeros(1).half())
    assert (huge.shape, huge.dtype) == ((2**40, 8), torch.float16)
    assert torch.Tensor.tolist(huge.neg().as_subclass(torch.Tensor)) == 1


def test_every_kind_of_module_hook_is_seen():
    module = torch.nn.Identity()
    for register in (
        module.register_forward_hook,
        module.register_forward_pre_hook,
        module.register_full_backward_hook,
        module.register_full_backward_pre_hook,
        torch.nn.modules.module.register_module_forward_hook,
    ):
        assert not torch_private.has_hooks(module)
        with register(lambda *_: None):
            assert torch_private.has_hooks(module)
