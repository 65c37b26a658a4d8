"""Runs every CPU kernel, and also compiles each for aarch64. Prints their files and names.

LLVM ends the process if a kernel uses an instruction that only x86 has.
"""

import inspect
import os
import pkgutil
import re
import tempfile
from importlib import import_module

os.environ.update(NUMBA_CPU_NAME="generic", NUMBA_OPT="0")

import llvmlite.binding as llvm
import torch

import serrate
from serrate.kernels import caching, dispatch

AARCH64 = 183  # in an ELF header
compiled = set()


def cross_compile(cache, signature, result):
    target = llvm.Target.from_triple("aarch64-unknown-linux-gnu")
    machine = target.create_target_machine(cpu="neoverse-n1")
    module = llvm.parse_assembly(re.sub(r'"target-\w+"="[^"]*"', "", result.library.get_llvm_str()))
    module.triple, module.data_layout = machine.triple, str(machine.target_data)
    module.verify()
    assert machine.emit_object(module)[18] == AARCH64
    compiled.add(f"{cache._py_func.__code__.co_filename}:{cache._py_func.__name__}")


def tables(folder):
    configs = [
        serrate.EmbeddingBagConfig(90, 8, "plain"),
        serrate.EmbeddingBagConfig(90, 5, "half", "FP16", pooling="mean"),
        serrate.EmbeddingBagConfig(90, 8, "brain", "BF16"),
        serrate.EmbeddingBagConfig(9, 8, "dynamic", dynamic=serrate.DynamicIds()),
        serrate.EmbeddingBagConfig(90, 8, "cached", cache=serrate.RowCache(20, folder)),
    ]
    model = serrate.EmbeddingBagCollection(configs, is_weighted=True)
    dense, keys = torch.nn.Parameter(torch.ones(20)), [config.name for config in configs]
    for rule in (serrate.optim.RowWiseAdagrad, serrate.optim.LAMB):
        optimizer = rule([*model.parameters(), dense], max_norm=1.0)
        for _ in range(4):
            weights, lengths = torch.rand(40, requires_grad=True), torch.full([20], 2)
            ids = serrate.KeyedJaggedTensor(keys, torch.randint(90, [40]), weights, lengths)
            optimizer.zero_grad()
            (model(ids).values() * dense.sum()).sum().backward()
            model.embedding_bags["plain"].weight.grad.rows_and_values()
            optimizer.step()
    with torch.no_grad():
        for bits in (8, 4, 2):
            serrate.quantize(model, bits)(ids)


def layers():
    from serrate.ops import interaction, linear, piecewise, pointwise

    ops, x, fields = (
        serrate.ops,
        *(torch.randn(512, *s, requires_grad=True) for s in ([64], [16, 64])),
    )
    weight, edges = torch.randn(64, 64, requires_grad=True), torch.zeros(1)
    bags = serrate.JaggedTensor(x, lengths=torch.full([8], 64))
    outputs = [
        serrate.models.MLP(64, [64, 1], dropout=0.1)(x),
        linear.relu_dropout(fields.flatten(1), 0.1),
        interaction.dot_interaction(x, fields),
        *interaction.factorization(fields, torch.ones(16, 64)),
        piecewise.piecewise(x.detach(), edges, torch.ones(64, 2, 2, 4, requires_grad=True)),
        pointwise.normalize(x),
        pointwise.drop(x, 0.1),
        *pointwise.norm_linear_silu(x, weight, 2),
        pointwise.gated_norm_linear(x, x, 0.1, weight, weight[0], x),
        ops.softmax_attention(bags, bags, bags).values(),
        ops.hstu_attention(bags, bags, bags, 64).values(),
        ops.jagged_softmax(bags).values(),
        ops.jagged_dense_bmm(bags, fields[:8].mT).values(),
        ops.jagged_jagged_bmm(bags, bags),
        ops.jagged_to_padded_dense(bags),
        ops.softmax_loss(x, weight, torch.randint(64, [512])),
    ]
    sum(output.sum() for output in outputs).backward()
    for queries in (x, x[:1]):
        ops.top_k(queries.detach(), x.detach(), 3)


def others():
    """What needs no width or type to be compiled, and those called with arrays."""
    from serrate.kernels import cpu
    from serrate.kernels.cpu import averaging, launcher
    from serrate.kernels.cpu.dense import interpreter

    for found in pkgutil.walk_packages(cpu.__path__, f"{cpu.__name__}."):
        for _, function in inspect.getmembers(import_module(found.name), inspect.isfunction):
            kinds = function.__annotations__
            if next(iter(kinds), None) == "address" and list(kinds.values()) == [int] * 4:
                launcher.compiled(function)
    rows, floats, integers = "f4[:, ::1]", "f8[::1]", "i8[::1]"
    averaging.catch_up.compile(f"({rows}, {rows}, {floats}, {integers}, f8)")
    interpreter.interpret.compile(f"(i8[:, ::1], {rows}, {integers}, {integers}, f4[::1], {rows})")


llvm.initialize_all_targets()
llvm.initialize_all_asmprinters()
caching._Cache.load_overload = lambda cache, signature, context: context.refresh()
caching._Cache.save_overload = cross_compile
# Dense and jagged kernels are chosen only with these, though their code names neither.
dispatch.processor_features = lambda: frozenset({"avx2", "fma"})
with tempfile.TemporaryDirectory() as scratch:
    tables(scratch)
layers()
others()
print(*compiled, sep="\n")
