"""Each private name of torch's does what Serrate relies on, and stands in one file."""

from datetime import timedelta

import pytest
import torch
import torch.distributed as dist
from torch.utils.data import default_collate
from torch.utils.flop_counter import FlopCounterMode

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


def test_a_tensor_without_memory_can_refuse_its_address():
    class Hollow(torch.Tensor):
        @classmethod
        def __torch_dispatch__(cls, op, types, args=(), kwargs=None):
            raise NotImplementedError

    hollow = torch_private.wrapper_subclass(Hollow, torch.Size([2]), torch.zeros(1))
    torch_private.refuse_address(hollow)
    with pytest.raises(RuntimeError, match="data pointer"):
        hollow.data_ptr()


def test_backward_knows_which_inputs_it_was_asked_for():
    leaves, reached = [torch.ones(1, requires_grad=True) for _ in range(2)], []
    total = leaves[0] + leaves[1]
    nodes = [node for node, _ in total.grad_fn.next_functions]
    total.register_hook(lambda _: reached.extend(map(torch_private.will_run, nodes)))
    total.backward(inputs=leaves[1:])
    assert reached == [False, True]


def test_a_tensors_hook_is_seen_until_it_is_removed():
    tensor = torch.ones(1, requires_grad=True)
    with tensor.register_hook(print):
        assert torch_private.backward_hooks_of(tensor)
    assert not torch_private.backward_hooks_of(tensor)


def test_there_is_a_compile_context_only_while_the_compiler_runs():
    seen = []

    def backend(graph, inputs):
        seen.append(torch_private.compile_context())
        return graph

    torch.compile(lambda tensor: tensor + 1, backend=backend)(torch.ones(1))
    assert seen[0] and not torch_private.compile_context()


def test_the_unscale_operator_multiplies_in_place_and_finds_infinity():
    gradient, found = torch.tensor([4, torch.inf]), torch.zeros(1)
    torch_private.UNSCALE([gradient], found, torch.tensor(0.5))
    assert (gradient[0], found) == (2, 1)


def test_an_operator_declares_what_it_writes_and_views():
    aten, aliased = torch.ops.aten, torch_private.aliased_arguments
    assert aliased(aten.add.out, "ab", {"out": "c"}) == ["c"]
    assert aliased(aten.view.default, "ab", {}) == aliased(aten.add_.Tensor, "ab", {}) == ["a"]


@pytest.mark.parametrize(("itself", "dtype"), [(True, torch.float32), (False, torch.float16)])
def test_a_module_can_take_over_its_parents_conversion(itself, dtype):
    module = torch_private.SelfConverting()
    module.weight, module.convert = torch.nn.Parameter(torch.ones(1)), lambda _: itself
    torch.nn.Sequential(module).half()
    assert module.weight.dtype == dtype


def test_transforms_and_dispatch_modes_intercept_operators():
    intercepted = torch_private.operators_are_intercepted
    assert not intercepted()
    assert torch.func.vmap(lambda x: x * intercepted())(torch.ones(1)) == 1
    with FlopCounterMode(display=False):
        assert intercepted()


def test_a_change_of_type_is_dispatched_as_to_copy():
    class Named(torch.Tensor):
        @classmethod
        def __torch_dispatch__(cls, op, types, args=(), kwargs=None):
            return torch.tensor([op.overloadpacket is torch_private.to_copy], dtype=kwargs["dtype"])

    assert torch_private.wrapper_subclass(Named, torch.Size([1]), torch.zeros(1)).half() == 1


def test_inductor_offers_what_the_aoti_format_calls():
    inductor = torch_private.inductor()
    assert callable(inductor.aoti_compile_and_package) and callable(inductor.aoti_load_package)
    assert issubclass(inductor.exc.InvalidCxxCompiler, Exception)


def test_a_callback_runs_after_the_last_gradient():
    weight, seen = torch.ones((), requires_grad=True), []
    doubled = weight * 2
    doubled.register_hook(lambda _: torch_private.after_backward(lambda: seen.append(weight.grad)))
    doubled.backward()
    assert seen == [2]


def test_a_running_profiler_is_noticed():
    with torch.profiler.profile():
        assert torch_private.is_profiling()
    assert not torch_private.is_profiling()


@pytest.fixture
def group(tmp_path):
    dist.init_process_group("gloo", f"file://{tmp_path}/store", timedelta(seconds=77), 1, 0)
    yield dist.group.WORLD
    dist.destroy_process_group()


def test_a_group_tells_its_timeout(group):
    assert torch_private.timeout_of(group) == timedelta(seconds=77)
