"""The model's parts and their sizes."""

from collections import defaultdict

from torch import Tensor

from serrate.training.console import say
from serrate.training.task import Hook, Task


class Summary(Hook):
    """Prints each module that holds parameters. A sharded table is shown whole."""

    def on_start(self, task: Task) -> None:
        state = task.model.state_dict()
        held: dict[str, list[Tensor]] = defaultdict(list)
        frozen = set()
        for key, parameter in task.model.named_parameters():
            owner = key.rpartition(".")[0]
            held[owner].append(state.get(key, parameter))
            if not parameter.requires_grad:
                frozen.add(owner)
        rows = [["module", "kind", "shapes", "parameters", "MB"]]
        modules = dict(task.model.named_modules())
        for owner, tensors in held.items():
            kind = type(modules[owner]).__name__ + " (frozen)" * (owner in frozen)
            shapes = ", ".join("x".join(map(str, tensor.shape)) or "1" for tensor in tensors)
            rows.append([owner or "(model)", kind, shapes, *_sizes(tensors)])
        rows.append(["total", "", "", *_sizes([t for tensors in held.values() for t in tensors])])
        widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
        for row in rows:
            cells = zip(row, "<<<>>", widths, strict=True)
            say("  ".join(f"{cell:{side}{width}}" for cell, side, width in cells))


def _sizes(tensors: list[Tensor]) -> list[str]:
    size = sum(tensor.numel() * tensor.element_size() for tensor in tensors)
    return [f"{sum(tensor.numel() for tensor in tensors):,}", f"{size / 1e6:,.2f}"]
