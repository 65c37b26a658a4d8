"""A card for machines that have none. Its tensors say `cuda:0`, and their values are real.

torch's own fake tensors hold no values, and a CPU build cannot differentiate them as CUDA's. These
are tensors of torch's spare back end on host memory, so autograd and every thread treat them as
another device's. Each operator checks its operands' devices as CUDA does, and then runs on the CPU.
Triton's kernels run in its interpreter. What would make the host wait is reported through
`torch.cuda.set_sync_debug_mode`, as on a card. Streams do nothing, so no race can show.

`install` changes torch for good, and must come before Triton is imported.
"""

import os
import threading
import traceback
import warnings
from contextlib import nullcontext
from functools import partial, wraps
from types import SimpleNamespace

import torch
import torch.distributed as dist
from torch import Tensor
from torch.utils._pytree import tree_leaves, tree_map_only

aten = torch.ops.aten
SPARE, HOST = "spare:0", torch.device("cpu")
CPU_KERNEL = torch._C.DispatchKeySet(torch._C.DispatchKey.CPU)
INDEXING = {aten.index, aten._index_put_impl_}  # Their indices may be on the host.
WAITING = {
    aten._local_scalar_dense, aten.equal, aten.nonzero, aten.masked_select, aten.bincount,
    aten._unique2, aten.unique_consecutive, aten.unique_dim, aten.isin,
}  # fmt: skip
true_device = torch._C.TensorBase.device.__get__
# There are two cards, of which a process may use one. `contexts` has those that it has touched.
settings = SimpleNamespace(sync_debug_mode="default", libraries=[], card=0, contexts=set())
thread = threading.local()


def card():
    return torch.device("cuda", settings.card)


def set_device(device):
    thread.current = settings.card = torch.device(device).index
    open_context()


def open_context():
    """A new thread is on card 0, but autograd puts its own on the card that they serve."""
    is_autograds = isinstance(threading.current_thread(), threading._DummyThread)
    settings.contexts.add(getattr(thread, "current", settings.card if is_autograds else 0))


def is_on_card(value):
    return isinstance(value, Tensor) and true_device(value).type == "spare"


def seen_from(device, tensor):
    """The same memory, as a tensor of `device`."""
    own = tensor.untyped_storage()
    storage = torch._C._construct_storage_from_data_pointer(
        own.data_ptr(), torch.device(device), own.nbytes()
    )
    storage.owner = own
    if device == HOST:
        alias = torch.empty(0, dtype=tensor.dtype, device=HOST)
    else:
        alias = torch._C._acc.create_empty_tensor((0,), tensor.dtype)
    return point(alias, storage, tensor)


def point(tensor, storage, like):
    place = like.storage_offset(), like.shape, like.stride()
    return aten.set_.source_Storage_storage_offset.redispatch(CPU_KERNEL, tensor, storage, *place)


def on_host(tree):
    return tree_map_only(Tensor, lambda t: seen_from(HOST, t) if is_on_card(t) else t, tree)


def wait(cause):
    message = f"called a synchronizing CUDA operation: {cause}"
    if settings.sync_debug_mode == "error":
        raise RuntimeError(message)
    if settings.sync_debug_mode == "warn":
        caller = [each for each in traceback.extract_stack() if "serrate" in each.filename][-1]
        warnings.warn_explicit(message, UserWarning, caller.filename, caller.lineno)


def check(op, args, kwargs):
    packet, indices = op.overloadpacket, []
    if packet in INDEXING:
        indices, args = [index for index in args[1] if index is not None], [args[0], *args[2:]]
        if not is_on_card(args[0]):
            raise RuntimeError("indices should be either on cpu or on the same device")
    for tensor in tree_leaves((args, kwargs)):
        if isinstance(tensor, Tensor) and not is_on_card(tensor) and tensor.dim():
            raise RuntimeError(f"Expected all tensors to be on the same device, in {op}")
    unsized = op is aten.repeat_interleave.Tensor and kwargs.get("output_size") is None
    masked = any(index.dtype == torch.bool or not is_on_card(index) for index in indices)
    if packet in WAITING or unsized or masked:
        wait(op)


def run(op, *args, **kwargs):
    check(op, args, kwargs)
    given = dict(zip([a.name for a in op._schema.arguments], args, strict=False)) | kwargs
    written = [a.name for a in op._schema.arguments if a.is_write]
    hosted = {name: on_host(value) for name, value in given.items()}
    hosted |= {"device": HOST} if "device" in given else {}
    outs = [a.name for a in op._schema.arguments if a.is_out and not given[a.name].numel()]
    hosted |= {name: hosted[name].new_empty(0) for name in outs}  # These will have to grow.
    positional = [hosted.pop(name) for name in list(given)[: len(args)]]
    result = op(*positional, **hosted)
    for name in outs:
        point(given[name], seen_from(SPARE, hosted[name]).untyped_storage(), hosted[name])
    if written and op._schema.returns and op._schema.returns[0].alias_info:
        return given[written[0]] if len(written) == 1 else tuple(map(given.get, written))
    return tree_map_only(Tensor, partial(seen_from, SPARE), result)


def copy_(target, source, non_blocking=False):
    if is_on_card(target) != is_on_card(source) and not non_blocking and target.numel():
        wait("a copy to or from the host")
    on_host(target).copy_(on_host(source))
    return target


def resize_(tensor, size, memory_format=None):
    grown = on_host(tensor).clone().resize_(size)
    return point(tensor, seen_from(SPARE, grown).untyped_storage(), grown)


def register_operators():
    library = torch.library.Library("aten", "IMPL")
    settings.libraries.append(library)
    own = {aten.copy_.default: copy_, aten.resize_.default: resize_}
    own[aten.record_stream.default] = lambda tensor, stream: None
    for name in torch._C._dispatch_get_all_op_names():
        space, _, name = name.partition("::")
        if space == "aten" and torch._C._dispatch_has_kernel_for_dispatch_key(
            f"aten::{name}", "CPU"
        ):
            packet, _, overload = name.partition(".")
            op = getattr(getattr(aten, packet), overload or "default")
            only_describes = op.is_view or packet in ("set_", "is_set_to")
            own.setdefault(
                op, partial(op.redispatch, CPU_KERNEL) if only_describes else partial(run, op)
            )
    for op, kernel in own.items():
        library.impl(op, kernel, "PrivateUse1")
    for op in (aten.empty.memory_format, aten.empty_strided.default, aten.triu_indices.default):
        library.impl(op, partial(run, op), "CUDA")  # Every other factory calls one of these.


def in_spare_terms(function):
    def spare(value):
        named = isinstance(value, torch.device | str) and str(value).startswith("cuda")
        return SPARE if named else value

    @wraps(function)
    def call(*args, **kwargs):
        return function(*map(spare, args), **{name: spare(v) for name, v in kwargs.items()})

    return call


def disguise_tensors():
    Tensor.device = property(lambda self: card() if is_on_card(self) else true_device(self))
    Tensor.is_cuda = property(is_on_card)
    Tensor.to = in_spare_terms(Tensor.to)
    Tensor.cuda = lambda self, *_, **options: self.to(SPARE, **options)
    Tensor._make_wrapper_subclass = staticmethod(in_spare_terms(Tensor._make_wrapper_subclass))
    Tensor.pin_memory = pin_memory
    Tensor.is_pinned = lambda self: hasattr(self.untyped_storage(), "pinned")
    Tensor.record_stream = record_stream


def pin_memory(tensor):
    if is_on_card(tensor):
        raise RuntimeError("only dense CPU tensors can be pinned")
    open_context()
    pinned = tensor.clone()
    pinned.untyped_storage().pinned = True
    return pinned


def record_stream(tensor, stream):
    if not is_on_card(tensor):
        raise NotImplementedError("Could not run 'aten::record_stream' with the 'CPU' backend")
    tensor.untyped_storage().recorded = True


class Stream:
    device, cuda_stream = property(lambda _: card()), 0

    def __init__(self, *_, **__):
        pass

    def record_event(self):
        return Stream()

    wait_stream = wait_event = synchronize = __init__


def disguise_module():
    facts = SimpleNamespace(name="fake card", major=9, minor=0, total_memory=80 * 10**9)
    answers = {
        "_lazy_init": None, "set_rng_state": None, "is_available": True,
        "is_initialized": True, "device_count": 2, "current_stream": Stream(),
        "get_arch_list": ["sm_90"], "get_device_properties": facts, "is_bf16_supported": True,
        "is_current_stream_capturing": False, "stream": nullcontext(), "device_of": nullcontext(),
        "get_rng_state": torch.zeros(16, dtype=torch.uint8), "manual_seed_all": None,
    }  # fmt: skip
    for name, answer in answers.items():
        setattr(torch.cuda, name, lambda *_, answer=answer, **__: answer)
    torch.spare.get_rng_state, torch.spare.set_rng_state = torch.cuda.get_rng_state, lambda *_: None
    torch.cuda.Stream, torch.cuda.default_generators = Stream, [torch.Generator()] * 2
    torch.cuda.set_device, torch.cuda.current_device = set_device, lambda: settings.card
    torch.cuda.synchronize = lambda *_: wait("synchronize")
    torch.cuda.set_sync_debug_mode = partial(setattr, settings, "sync_debug_mode")


def carry_collectives():
    """Gloo stands for NCCL."""
    for name in ("all_to_all_single", "all_reduce"):
        collective = getattr(dist, name)
        setattr(dist, name, lambda *args, _run=collective, **kw: _run(*on_host(args), **kw))
    join = dist.init_process_group
    dist.init_process_group = lambda _, *args, **kwargs: join("gloo", *args, **kwargs)


def interpret_kernels():
    os.environ["TRITON_INTERPRET"] = "1"
    from triton.runtime import driver
    from triton.runtime.interpreter import GridExecutor

    def launch(executor, *args, _run=GridExecutor.__call__, **kwargs):
        for tensor in tree_leaves((args, kwargs)):
            if isinstance(tensor, Tensor) and not (is_on_card(tensor) or tensor.is_pinned()):
                raise ValueError("Pointer argument cannot be accessed from Triton (cpu tensor?)")
        return _run(executor, *on_host(args), **on_host(kwargs))

    GridExecutor.__call__ = launch
    driver.set_active(SimpleNamespace())


def install():
    torch.utils.backend_registration._setup_privateuseone_for_python_backend("spare")
    register_operators()
    disguise_tensors()
    disguise_module()
    carry_collectives()
    interpret_kernels()
