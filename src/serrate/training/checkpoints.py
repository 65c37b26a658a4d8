"""A task on disk, in a folder that appears whole or not at all.

    0007-step-1200/
        checkpoint.json       the settings, the checkpoints kept beside it, and checksums
        state/                model, optimizers and hooks' parameter state, for any number of ranks
        rank-0.json           position, history, hooks, metrics so far and random state
        rank-0.safetensors    the arrays among those

The first number orders the checkpoints, since one step may be saved more than once.
"""

import dataclasses
import json
import re
import sys
import zlib
from collections.abc import Mapping
from contextlib import ExitStack
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from serrate.checkpoint.files import mismatched, read_tensors, write_tensors
from serrate.checkpoint.index import Index
from serrate.checkpoint.packing import pack, unpack
from serrate.checkpoint.state import load_state, remove_state, save_state
from serrate.distributed import ranks
from serrate.errors import SerrateError
from serrate.kernels import raise_faults
from serrate.storage import atomic, checksum_of, read_record, remove_files, write_record
from serrate.training.console import say
from serrate.training.feed import random_state, set_random_state
from serrate.training.task import Phase, Task

VERSION = 1
RECORD = "checkpoint.json"
STATE = "state"

_TASK_FIELDS = "training", "epoch", "step", "metrics", "notes", "history", "stop_reason"


def numbered(folder: Path) -> dict[int, Path]:
    """The checkpoints in a folder, oldest first."""
    matches = ((re.fullmatch(r"(\d+)-step-\d+", path.name), path) for path in folder.glob("*"))
    return dict(sorted((int(match[1]), path) for match, path in matches if match))


def newest(folder: Path) -> Path | None:
    """The newest checkpoint that matches its checksums, saying which it had to pass over."""
    faults: list[SerrateError] = []
    for path in reversed(numbered(folder).values()):
        try:
            version = _read(path, newest=sys.maxsize)["version"]
            if version <= VERSION:
                _check(path)
        except SerrateError as fault:
            faults.append(fault)
            continue
        _read(path)  # A newer format is not damage: refuse it, and do not step back.
        for found in faults:
            say(f"warning: {found} Going back to {path}.")
        return path
    if faults:
        raise SerrateError(f"no checkpoint in {folder} can be loaded: {faults[0]}")
    return None


def read_notes(path: Path) -> dict[str, Any]:
    """The `notes` that were given to `save`."""
    notes: dict[str, Any] = _read(path)["contents"]["notes"]
    return notes


def save(path: Path, task: Task, notes: Mapping[str, Any]) -> None:
    """Write the task to a new folder. Every rank calls this."""
    with ranks.together():
        raise_faults()  # On a GPU, a bad id is noted at once and raised later.
        _require_finite(task)
        tensors: dict[str, Tensor] = {}
        packed = {key: pack(part, tensors, key) for key, part in _rank_state(task).items()}
    with ExitStack() as commit:
        draft = Path(ranks.on_first_rank(lambda: str(commit.enter_context(atomic(path)))))
        save_state(draft / STATE, task.model, task.optimizers, _parameter_states(task))
        with ranks.together():
            text, arrays = _rank_files(draft, ranks.rank())
            text.write_bytes(json.dumps(packed).encode())
            write_tensors(arrays, tensors)
            mine = {file.name: zlib.crc32(file.read_bytes()) for file in (text, arrays)}
        checksums = ranks.gather(mine)
        contents = {"step": task.step, "ranks": checksums, "notes": notes}
        record = {"checksum": checksum_of(contents), "contents": contents}
        with ranks.together():
            if ranks.rank() == 0:
                write_record(draft / RECORD, "checkpoint", VERSION, record)
                commit.close()


def load(path: Path, task: Task) -> None:
    """Put the task back as it was saved, by this number of ranks or by another."""
    rank, saved_ranks = ranks.rank(), len(_read(path)["contents"]["ranks"])
    state = _read_rank(path, rank % saved_ranks)
    load_state(path / STATE, task.model, task.optimizers, _parameter_states(task))
    for name in _TASK_FIELDS:
        setattr(task, name, state["task"][name])
    task.seconds.clear()
    task.seconds.update(state["seconds"])
    for feed, feed_state in zip((task.train, task.valid), state["feeds"], strict=True):
        if feed is not None:
            feed.load_state_dict(feed_state)
    for number, hook in enumerate(task.hooks):
        hook.load_state_dict(state[_hook_key(number, hook)])

    # What the saving ranks had counted in this phase is dealt out, so that it is counted once.
    dealt = [_read_rank(path, other) for other in range(rank, saved_ranks, ranks.world_size())]
    sums = {name: sum(each["phase"][name] for each in dealt) for name in ("rows", "loss_sum")}
    task.phase = Phase(**state["phase"] | sums)
    task.feed.meter.reset()
    for each in dealt:
        if each["meter"] is not None:
            task.feed.meter.add_state(each["meter"])
    set_random_state(state["random"])


def remove(path: Path) -> None:
    """Delete what `save` wrote. A user's files stay, as does whatever a link leads to."""
    if not path.is_symlink():
        if not (path / STATE).is_symlink():
            remove_state(path / STATE)
        remove_files(path, rf"{re.escape(RECORD)}|rank-\d+\.(json|safetensors)")


def _rank_state(task: Task) -> dict[str, Any]:
    return {
        "task": {name: getattr(task, name) for name in _TASK_FIELDS},
        "seconds": task.seconds,
        "phase": dataclasses.asdict(task.phase),
        "feeds": [feed and feed.state_dict() for feed in (task.train, task.valid)],
        "meter": None if task.phase.ended else task.feed.meter.state_dict(),
        "random": random_state(),
        **{_hook_key(number, hook): hook.state_dict() for number, hook in enumerate(task.hooks)},
    }


def _hook_key(number: int, hook: object) -> str:
    return f"hook {number}, {type(hook).__name__}"


def _parameter_states(task: Task) -> dict[str, dict[Tensor, Any]]:
    return {f"hook.{number}": hook.parameter_state() for number, hook in enumerate(task.hooks)}


def _require_finite(task: Task) -> None:
    """A finite loss can still have a gradient that is not, and only the next loss would show it."""
    for name, parameter in task.model.named_parameters():
        if parameter.requires_grad and parameter.is_floating_point() and parameter.numel():
            extremes = torch.stack(parameter.detach().aminmax())
            if not extremes.isfinite().all():
                raise SerrateError(
                    f"{name} is not finite after step {task.step}, so no checkpoint was saved."
                    " Lower the learning rate, or clip the gradients."
                )


def _read(path: Path, newest: int = VERSION) -> dict[str, Any]:
    if not (path / RECORD).is_file():
        raise mismatched(path)
    return read_record(path / RECORD, "checkpoint", newest)


def _rank_files(path: Path, rank: int) -> tuple[Path, Path]:
    return path / f"rank-{rank}.json", path / f"rank-{rank}.safetensors"


def _read_rank(path: Path, rank: int) -> dict[str, Any]:
    text, arrays = _rank_files(path, rank)
    packed, tensors = json.loads(text.read_bytes()), read_tensors(arrays)
    return {key: unpack(part, tensors) for key, part in packed.items()}


def _check(path: Path) -> None:
    record = _read(path)
    if record.get("checksum") != checksum_of(record.get("contents")):
        raise mismatched(path / RECORD)
    for checksums in record["contents"]["ranks"]:
        for name, checksum in checksums.items():
            if not (path / name).is_file() or zlib.crc32((path / name).read_bytes()) != checksum:
                raise mismatched(path / name)
    Index(path / STATE).verify()
