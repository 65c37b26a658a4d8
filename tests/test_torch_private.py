"""Each private name of torch's does what Serrate relies on, and stands in one file."""

import ast
import re
import subprocess
import sys
from datetime import timedelta
from pathlib import Path

import pytest
import torch
import torch.distributed as dist
from torch.utils.data import default_collate
from torch.utils.flop_counter import FlopCounterMode

from serrate import torch_private

FILE = Path(torch_private.__file__)


def test_it_offers_fifteen_helpers_at_most():
    body = ast.parse(FILE.read_text("utf-8")).body
    defined = [node.name for node in body if isinstance(node, ast.FunctionDef | ast.ClassDef)]
    defined += [node.target.id for node in body if isinstance(node, ast.AnnAssign)]
    defined += [node.targets[0].id for node in body if isinstance(node, ast.Assign)]
    offered = {name for name in defined if name[0] != "_"} - {"Subclass"}
    assert len(offered | set(torch_private.__all__)) <= 15


def test_no_other_file_names_a_private_part_of_torch():
    trees = {file: ast.parse(file.read_text("utf-8")) for file in FILE.parent.rglob("*.py")}
    del trees[FILE]
    nodes = [(file, node) for file, tree in trees.items() for node in ast.walk(tree)]
    # Any private attribute that Serrate does not define is taken for torch's, but Python's own.
    ours = {"_asdict", "_exit", "_fields", "_make", "_replace", "_impl"}  # The last is Numba's.
    for _, node in nodes:
        if isinstance(node, ast.FunctionDef | ast.AsyncFunctionDef | ast.ClassDef):
            ours.add(node.name)
        elif isinstance(getattr(node, "ctx", None), ast.Store):
            ours.add(getattr(node, "attr", None) or getattr(node, "id", None))
    torchs = {name for kind in (torch.Tensor, torch.nn.Linear(1, 1)) for name in dir(kind)}
    torchs.remove("_values")  # The jagged types have their own.
    found = set()
    for file, node in nodes:
        names = []
        if isinstance(node, ast.Attribute) and (node.attr in torchs or node.attr not in ours):
            names = [node.attr]
        elif isinstance(node, ast.ClassDef):
            names = torchs & {getattr(method, "name", "") for method in node.body}
        elif isinstance(node, ast.Import | ast.ImportFrom):
            paths = [f"{getattr(node, 'module', '')}.{a.name}".lstrip(".") for a in node.names]
            names = [
                part for path in paths if path.startswith("torch.") for part in path.split(".")
            ]
        found |= {(file.name, name) for name in names if re.match("_[A-Za-z]", name)}
    assert not found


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


def test_every_kind_of_hook_on_a_leaf_or_an_optimizer_is_seen():
    leaves = [torch.ones(1, requires_grad=True) for _ in range(2)]
    optimizer, module = torch.optim.SGD(leaves), sys.modules["torch.optim.optimizer"]
    for watched, register in (
        (leaves, leaves[1].register_hook),
        (leaves, leaves[1].register_post_accumulate_grad_hook),
        (optimizer, optimizer.register_step_pre_hook),
        (optimizer, optimizer.register_step_post_hook),
        (optimizer, module.register_optimizer_step_pre_hook),
        (optimizer, module.register_optimizer_step_post_hook),
    ):
        with register(lambda *_: None):
            assert torch_private.has_hooks(watched)
        assert watched is optimizer or not torch_private.has_hooks(watched)


def test_a_backward_pass_is_plain_only_if_it_has_no_inputs():
    class Same(torch.autograd.Function):
        forward = staticmethod(lambda ctx, x: x.clone())
        backward = staticmethod(
            lambda ctx, g: seen.append(torch_private.in_plain_backward(ctx)) or g
        )

    weight, seen = torch.ones((), requires_grad=True), []
    output = Same.apply(weight)
    output.backward()
    output.backward(inputs=[weight])
    torch.autograd.grad(output, weight)
    output.grad_fn.apply(weight)
    assert seen == [True, False, False, False]


def test_modules_tensors_are_those_that_their_attributes_give():
    modules = [torch.nn.Linear(1, 1) for _ in range(3)]
    gather = torch_private.SelfConverting.tensors_named
    assert list(map(id, gather("bias", modules))) == [id(module.bias) for module in modules]
    torch.nn.utils.parametrize.register_parametrization(modules[1], "bias", torch.nn.Tanh())
    assert gather("bias", modules)[1] == modules[1].bias


def test_a_tensor_without_memory_can_refuse_its_address():
    class Hollow(torch.Tensor):
        @classmethod
        def __torch_dispatch__(cls, op, types, args=(), kwargs=None):
            raise NotImplementedError

    hollow = torch_private.wrapper_subclass(Hollow, torch.Size([2]), torch.zeros(1), True)
    with pytest.raises(RuntimeError, match="data pointer"):
        hollow.data_ptr()


def test_setting_data_is_announced_only_for_a_wrapper_subclass():
    code = """
import torch
from serrate.torch_private import before_data_is_set, wrapper_subclass
class Hollow(torch.Tensor):
    __torch_dispatch__ = classmethod(lambda *_: NotImplemented)
before_data_is_set(lambda *pair: print(*(type(tensor).__name__ for tensor in pair)))
target = torch.zeros(1)
target.data = torch.zeros(2)
target.data = wrapper_subclass(Hollow, torch.Size([3]), target)
print(len(target))
"""
    assert (
        subprocess.check_output([sys.executable, "-c", code]).split() == b"Tensor Hollow 3".split()
    )


def test_the_unscale_operator_multiplies_in_place_and_finds_infinity():
    gradient, found = torch.tensor([4, torch.inf]), torch.zeros(1)
    torch_private.UNSCALE([gradient], found, torch.tensor(0.5))
    assert (gradient[0], found) == (2, 1)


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


def test_a_sharded_tensor_is_made_on_the_given_memory(group):
    (module, make), local = torch_private.sharded_tensors(), torch.ones(2)
    place = module.ShardMetadata([0], [2], "rank:0/cpu")
    made = make([module.Shard(local, place)], module.ShardedTensorMetadata([place], local.shape))
    assert isinstance(made, module.ShardedTensor) and made.local_tensor() is local
