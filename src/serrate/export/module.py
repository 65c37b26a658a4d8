"""Trace a module, write it, and check what was written before anyone can use it."""

import inspect
import logging
import os
import warnings
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor, nn

from serrate.errors import SerrateError
from serrate.export.containers import converting
from serrate.export.examples import Arguments, Example, as_arguments
from serrate.export.formats import Format, Graph, Names, tensors_among, writable_format
from serrate.export.tables import dynamic_ids, with_standard_tables
from serrate.sparse import KeyedJaggedTensor
from serrate.storage import atomic, scratch
from serrate.torch_private import pytree

if TYPE_CHECKING:
    from torch.export import ExportedProgram

LARGE_BATCH = 67


def export_module(
    module: nn.Module,
    example_inputs: Any,
    path: str | os.PathLike[str],
    format: str = "onnx",
    *,
    other: Any = None,
    batch_size: int | None = None,
) -> Path:
    """Write `module`, in eval mode, as a "pt2", "onnx" or "aoti" graph that takes any batch size.

    `example_inputs` is a tuple of its arguments, which may be nested and jagged, and may hold
    dataclasses and TensorDicts: the graph takes them as `graph_inputs` gives them. If their shapes
    leave the batch in doubt, pass its `batch_size`, or the same inputs at another size as `other`;
    any further size that differs in `other`, such as a sequence's length, is left free too.

    Nothing is written unless the graph agrees with the module at batch 1, 2 and a large size.
    """
    chosen, example = writable_format(format), Example.of(example_inputs, other, batch_size)
    with converting(module, as_arguments(example_inputs)):
        write_graph(module, example, Path(path), chosen)
    return Path(path)


def write_graph(
    module: nn.Module, example: Example, path: Path, format: Format, names: Names | None = None
) -> None:
    if path.is_dir():
        raise SerrateError(f"{path} is a folder. Give the name of a file to write.")
    path.parent.mkdir(parents=True, exist_ok=True)
    sizes = 1, 2, max(LARGE_BATCH, example.batch_size + 1)
    trials = {f"batch {size}": example.resized(size) for size in sizes}
    if example.other is not None:
        trials["the other example"] = example.other
    # A folder, since ONNX may add a file of weights, which the graph refers to by its final name.
    with (
        _evaluating(module),
        torch.no_grad(),
        _quiet(),
        scratch(path) as folder,
    ):
        folder.mkdir()
        expected = {name: _run(module, inputs, name) for name, inputs in trials.items()}
        if ids := dynamic_ids(module):
            inputs, name = _with_ids(example.resized(sizes[-1]), ids), "known and unknown ids"
            with suppress(SerrateError):  # The module may read that feature in another way too.
                expected[name], trials[name] = _run(module, inputs, name), inputs
        draft = folder / path.name
        names = names or _names(module, example.inputs, expected["batch 1"])
        # Torch takes a size of 0 or 1 in the example for a constant.
        inputs = example.resized(2 * example.batch_size)
        shapes = _by_name(module, example.dynamic_shapes(inputs))
        try:
            program = torch.export.export(
                with_standard_tables(module), inputs, {}, dynamic_shapes=shapes
            )
            _forget_named_tuples(program)
            format.files().write(program, draft, names)
            graph = format.files().load(draft)
        except (SerrateError, OSError):
            raise
        except Exception as error:
            raise SerrateError(
                f"the model cannot be exported: {_summary(error)}\nIts forward must use torch"
                " operators only, and not branch on a tensor's values or on the batch size."
            ) from error
        for name, inputs in trials.items():
            _check(graph, inputs, expected[name], name)
        for written in [*set(folder.iterdir()) - {draft}, draft]:
            with atomic(path.with_name(written.name)) as place:
                written.rename(place)


def _with_ids(inputs: Arguments, ids: dict[str, Tensor]) -> Arguments:
    """Overwrite the values of these features with these ids, over and over."""
    for node in pytree.tree_leaves(inputs, lambda node: isinstance(node, KeyedJaggedTensor)):
        for key in ids.keys() & node.keys() if isinstance(node, KeyedJaggedTensor) else ():
            values = node[key].values()
            values.copy_(ids[key][torch.arange(len(values)) % len(ids[key])])
    return inputs


def _run(module: nn.Module, inputs: Arguments, trial: str) -> Any:
    try:
        return module(*pytree.tree_map_only(Tensor, torch.clone, inputs))  # It may edit them.
    except (RuntimeError, ValueError, TypeError, IndexError, AssertionError) as error:
        raise SerrateError(
            f"the module fails at {trial}: {_summary(error)}\nIf it runs on the example itself, the"
            " batch axis was mistaken: pass batch_size=, or other= at another batch size. Plain"
            " offsets are taken for bags only if the example has more or fewer values than rows."
        ) from error


def _check(graph: Graph, inputs: Arguments, result: Any, trial: str) -> None:
    expected = tensors_among(pytree.tree_leaves(result))
    try:
        for got, wanted in zip(graph(pytree.tree_leaves(inputs)), expected, strict=True):
            # Rounding errors follow the size of the terms, not that of a sum in which they cancel.
            limit = 0.0
            if wanted.is_floating_point() and wanted.numel():
                largest = max(1.0, float(wanted.nan_to_num(0, 0, 0).abs().max()))
                limit = largest * max(1e-5, 4 * torch.finfo(wanted.dtype).eps)
            torch.testing.assert_close(
                got, wanted, rtol=0, atol=limit, equal_nan=True, check_device=False
            )
    except Exception as error:
        raise SerrateError(
            f"the graph differs from the module at {trial}, so nothing was written:"
            f" {_summary(error)}\nLook in forward for random numbers, or for a size or a value that"
            " is taken out of a tensor and so became a constant."
        ) from error


def _forget_named_tuples(program: "ExportedProgram") -> None:
    """Give results as plain tuples: a file that named their classes could not load without them."""

    def is_named(node: Any) -> bool:
        return isinstance(node, tuple) and hasattr(node, "_fields")

    def plain(tree: Any) -> Any:
        return pytree.tree_map(
            lambda x: plain(tuple(x)) if is_named(x) else x, tree, is_leaf=is_named
        )

    call = program.module_call_graph[0].signature
    assert call is not None
    result = pytree.tree_unflatten([0] * call.out_spec.num_leaves, call.out_spec)
    call.out_spec = pytree.tree_structure(plain(result))


def _names(module: nn.Module, inputs: Arguments, result: Any) -> Names:
    """Paths such as `dense_features`, `sparse_features.values` and `output.0`."""

    def paths(tree: Any) -> list[str]:
        return [
            ".".join(str(key).strip("[]._'") for key in keys)
            for keys, leaf in pytree.tree_leaves_with_path(tree)
            if isinstance(leaf, Tensor)
        ]

    return Names(paths(_by_name(module, inputs)), paths({"output": result}))


def _by_name(module: nn.Module, arguments: Arguments) -> dict[str, Any]:
    return dict(inspect.signature(module.forward).bind(*arguments).arguments)


def _summary(error: BaseException) -> str:
    """The start of the innermost message: torch's exporters wrap theirs in pages of advice."""
    while error.__cause__ is not None:
        error = error.__cause__
    lines: Sequence[str] = [line.strip() for line in str(error).splitlines() if line.strip()]
    return " ".join(lines[:3])[:500] or type(error).__name__


@contextmanager
def _evaluating(module: nn.Module) -> Iterator[None]:
    modes = {part: part.training for part in module.modules()}
    module.eval()
    try:
        yield
    finally:
        for part, mode in modes.items():
            part.training = mode


@contextmanager
def _quiet() -> Iterator[None]:
    """The exporters warn of their own internals; the check is what says whether a graph is good."""
    disabled = logging.root.manager.disable
    logging.disable(logging.WARNING)
    try:
        with warnings.catch_warnings(action="ignore"):
            yield
    finally:
        logging.disable(disabled)
