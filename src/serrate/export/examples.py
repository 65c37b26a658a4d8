"""Example inputs: how each of their sizes follows the batch, and the same inputs at other sizes."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from torch.export import Dim, ShapesCollection

from serrate.errors import SerrateError
from serrate.export.containers import fixes_its_size, graph_inputs, is_tensordict
from serrate.shapes import find_batch_size_dim
from serrate.sparse import KeyedJaggedTensor
from serrate.sparse.bags import Bags, offsets_of, positions_of
from serrate.torch_private import pytree

Arguments = tuple[Any, ...]


def dynamic_shapes(inputs: Any, *, other: Any = None, batch_size: int | None = None) -> Any:
    """The `dynamic_shapes` with which `torch.export.export(module, inputs)` takes any batch size.

    Inputs may be nested and jagged: values get a length of their own, and the lengths and offsets
    of `F` keys get `F * batch` and `F * batch + 1`. The hints are `find_batch_size_dim`'s.
    """
    example = Example.of(inputs, other, batch_size)
    if any(map(fixes_its_size, pytree.tree_leaves(inputs, fixes_its_size))):
        raise SerrateError(
            "torch.export fixes the size of a TensorDict or a nested tensor. Use export_module, or"
            " pass maybe_td_to_kjt(features), a JaggedTensor or a plain dictionary in its place."
        )
    return example.dynamic_shapes(example.inputs)


@dataclass(frozen=True)
class Ragged:
    """The leaves that make up one jagged input, by their positions among all leaves."""

    values: list[int]
    layout: Tensor  # the lengths themselves, key by key
    lengths: int | None = None
    offsets: int | None = None
    starts: int | None = None  # offsets less the last, as `nn.EmbeddingBag` takes them


@dataclass(frozen=True)
class Example:
    inputs: Arguments
    batch_size: int
    axes: dict[int, int]  # the batch axis of each leaf that has one
    ragged: list[Ragged]
    other: Arguments | None = None  # sizes that differ in it, such as a sequence's, stay free

    @staticmethod
    def of(inputs: Any, other: Any = None, batch_size: int | None = None) -> "Example":
        """Work out the layout of a module's arguments; anything but a tuple or list is just one."""
        given, other = as_arguments(inputs), None if other is None else as_arguments(other)
        inputs, other = graph_inputs((given, other))
        leaves, structure = pytree.tree_flatten(inputs)
        if other is not None and pytree.tree_structure(other) != structure:
            raise SerrateError("other must be nested as the example is, with the same keys.")
        typed = list(_typed_ragged(inputs))
        ragged, sizes = [each for each, _ in typed], [size for _, size in typed]
        nodes = filter(is_tensordict, pytree.tree_leaves(given, fixes_its_size))
        known = sizes + [len(node) for node in nodes if len(node.batch_size) == 1]
        batch_size = next(iter(known), None) if batch_size is None else batch_size
        taken = {place for each in ragged for place in _places(each)}
        plain = [i for i, leaf in enumerate(leaves) if isinstance(leaf, Tensor) and i not in taken]
        others = None if other is None else [pytree.tree_leaves(other)[i] for i in plain]
        try:
            found = find_batch_size_dim(
                [leaves[i] for i in plain], other=others, batch_size=batch_size
            )
        except ValueError as error:
            raise SerrateError(str(error)) from error
        axes = {place: axis for place, axis in zip(plain, found, strict=True) if axis >= 0}
        batch_size = next((leaves[i].shape[axis] for i, axis in axes.items()), batch_size)
        if batch_size:
            ragged += _bare_ragged({i: leaves[i] for i in plain}, axes, batch_size)
        if not batch_size or not (axes or ragged) or set(sizes) - {batch_size}:
            raise SerrateError(
                f"the example must be one batch of at least one row, but no batch of {batch_size}"
                f" fits the shapes {[list(leaves[i].shape) for i in plain]}"
                + (f" and jagged inputs of {sizes} rows." if sizes else ".")
            )
        for each in ragged:
            axes = {place: axis for place, axis in axes.items() if place not in _places(each)}
        return Example(inputs, batch_size, axes, ragged, other)

    def resized(self, size: int) -> Arguments:
        """The inputs with `size` rows: the example's own, cut short or repeated."""
        leaves, structure = pytree.tree_flatten(self.inputs)
        leaves = [leaf.detach().clone() if isinstance(leaf, Tensor) else leaf for leaf in leaves]
        rows = torch.arange(size) % self.batch_size
        for place, axis in self.axes.items():
            leaves[place] = leaves[place].index_select(axis, rows.to(leaves[place].device))
        for ragged in self.ragged:
            starts, lengths = (
                part.view(-1, self.batch_size)[:, rows].reshape(-1)
                for part in (offsets_of(ragged.layout)[:-1], ragged.layout)
            )
            positions, offsets = positions_of(starts, lengths), offsets_of(lengths)
            for place in ragged.values:
                leaves[place] = leaves[place][positions]
            parts = {ragged.lengths: lengths, ragged.offsets: offsets, ragged.starts: offsets[:-1]}
            for index, part in parts.items():
                if index is not None:
                    leaves[index] = part.to(leaves[index].dtype, copy=True)
        return tuple(pytree.tree_unflatten(leaves, structure))

    def dynamic_shapes(self, inputs: Arguments) -> Any:
        """For `torch.export`, tracing `inputs`: this example, at its own size or resized."""
        leaves = pytree.tree_leaves(inputs)
        batch: Any = Dim("batch")
        dims: dict[int, dict[int, Any]] = {i: {axis: batch} for i, axis in self.axes.items()}
        for number, ragged in enumerate(self.ragged):
            keys, count = len(ragged.layout) // self.batch_size, Dim(f"values{number}")
            bags = keys * batch if keys > 1 else batch
            sizes = {ragged.lengths: bags, ragged.offsets: bags + 1, ragged.starts: bags}
            sizes |= dict.fromkeys(ragged.values, count)
            dims |= {place: {0: size} for place, size in sizes.items() if place is not None}
        for place, axis, sizes_seen in self._differences():
            dims.setdefault(place, {}).setdefault(axis, Dim("length{}or{}".format(*sizes_seen)))
        shapes = ShapesCollection()
        for place, sizes_by_axis in dims.items():
            shapes[leaves[place]] = sizes_by_axis
        return shapes.dynamic_shapes(lambda *args: None, inputs)["args"]

    def _differences(self) -> Iterator[tuple[int, int, tuple[int, int]]]:
        pairs = zip(pytree.tree_leaves(self.inputs), pytree.tree_leaves(self.other), strict=False)
        for place, (ours, theirs) in enumerate(pairs):
            if isinstance(ours, Tensor) and isinstance(theirs, Tensor):
                for axis, sizes in enumerate(zip(ours.shape, theirs.shape, strict=True)):
                    if sizes[0] != sizes[1]:
                        yield place, axis, sizes


def as_arguments(inputs: Any) -> Arguments:
    return tuple(inputs) if type(inputs) in (tuple, list) else (inputs,)


def _places(ragged: Ragged) -> list[int | None]:
    return [*ragged.values, ragged.lengths, ragged.offsets, ragged.starts]


def _typed_ragged(inputs: Arguments) -> Iterator[tuple[Ragged, int]]:
    """Each JaggedTensor and KeyedJaggedTensor, with its batch size."""
    place = 0
    for node in pytree.tree_leaves(inputs, lambda node: isinstance(node, Bags)):
        if not isinstance(node, Bags):
            place += 1
            continue
        size = len(node.validate().lengths())
        if isinstance(node, KeyedJaggedTensor):
            size = node.stride()
            if node.variable_stride_per_key() or node.inverse_indices_or_none():
                raise SerrateError("a graph has one batch size. Pass features.expanded().")
        if not len(node.values()):
            raise SerrateError("every bag of a jagged example is empty. Give it some values.")
        values = [place] if node.weights_or_none() is None else [place, place + 1]
        lengths = None if node.lengths_or_none() is None else values[-1] + 1
        place += len(pytree.tree_leaves(node))
        offsets = None if node.offsets_or_none() is None else place - 1
        yield Ragged(values, node.lengths().long(), lengths, offsets), size


def _bare_ragged(leaves: dict[int, Tensor], axes: dict[int, int], batch: int) -> Iterator[Ragged]:
    """Jagged inputs passed as plain tensors: integers that cut up tensors with no batch axis."""
    loose = {i: leaf for i, leaf in leaves.items() if i not in axes and leaf.dim()}
    for place, leaf in leaves.items():
        if leaf.dim() != 1 or leaf.dtype not in (torch.int32, torch.int64) or len(leaf) < batch:
            continue
        loose_sizes = {len(tensor) for i, tensor in loose.items() if i != place}
        for count in sorted(loose_sizes):
            values = [i for i, tensor in loose.items() if i != place and len(tensor) == count]
            readings = {"offsets": leaf.diff(), "lengths": leaf}
            if not loose[values[0]].is_floating_point():
                readings["starts"] = leaf.diff(append=leaf.new_tensor([count]))
            fitting = [
                Ragged(values, lengths.long(), **{kind: place})
                for kind, lengths in readings.items()
                if len(lengths) % batch == 0 and lengths.sum() == count and (lengths >= 0).all()
            ]
            if fitting:
                yield fitting[0]
                loose = {i: tensor for i, tensor in loose.items() if i not in (*values, place)}
                break
