"""Reading batches and copying them to the device, on a thread."""

import threading
from collections import deque
from collections.abc import Iterable
from contextlib import AbstractContextManager, nullcontext
from typing import Any, NamedTuple

import torch
from torch.autograd import profiler

from serrate.sparse.pytrees import clone, pin_memory, record_stream, to_device

DEPTH = 2  # How many batches may lie ready.
_IN_MEMORY: tuple[type, ...] = type(iter([])), type(iter(()))


def stage(name: str) -> AbstractContextManager[Any]:
    """A label for torch.profiler. It would cost a small step 0.5% even with no profiler on."""
    on = profiler._is_profiler_enabled
    return profiler.record_function(f"serrate::{name}") if on else nullcontext()


class Side:
    """A CUDA stream beside the one that computes. On other devices, work simply runs in line."""

    def __init__(self, device: torch.device) -> None:
        self.stream = torch.cuda.Stream(device, priority=-1) if device.type == "cuda" else None

    def use(self) -> AbstractContextManager[Any]:
        return torch.cuda.stream(self.stream) if self.stream else nullcontext()

    def mark(self) -> torch.Event | None:
        return self.stream.record_event() if self.stream else None

    def catch_up(self) -> None:
        if self.stream:
            self.stream.wait_stream(torch.cuda.current_stream(self.stream.device))

    def receive(self, tensors: object, mark: torch.Event | None) -> None:
        """Make tensors that some stream had queued by `mark` safe to use on the current one."""
        if self.stream and mark:
            current = torch.cuda.current_stream(self.stream.device)
            current.wait_event(mark)
            record_stream(tensors, current)


class Loaded(NamedTuple):
    batch: Any = None
    copied: torch.Event | None = None
    error: BaseException | None = None  # StopIteration after the last batch


class Loader:
    """Keeps batches ready. It can be paused and resumed without losing any."""

    def __init__(self, batches: Iterable[Any], device: torch.device) -> None:
        self.batches, self._device, self._side = iter(batches), device, Side(device)
        on_cpu, fresh = device.type == "cpu", getattr(batches, "fresh", False)
        # A list on the host leaves a thread nothing to do. Any other source may refill a buffer.
        self._in_line = on_cpu and type(self.batches) in _IN_MEMORY
        self._clones = on_cpu and not (self._in_line or fresh)
        self._ready: deque[Loaded] = deque()
        self._changed = threading.Condition()
        self._wanted = self._reading = self._ended = False

    def resume(self) -> None:
        self._side.catch_up()  # Batches may already be on the device.
        with self._changed:
            self._wanted = True
            if not (self._reading or self._ended or self._in_line):
                self._reading = True
                threading.Thread(target=self._read, name="serrate-loader", daemon=True).start()

    def pause(self, unused: list[Loaded]) -> None:
        """Take back batches, and wait for the one being read, unless its source is stuck."""
        with self._changed:
            self._wanted = False
            self._ready.extendleft(reversed(unused))
            self._changed.notify_all()
            self._changed.wait_for(lambda: not self._reading, timeout=5)

    def take(self) -> Loaded:
        if self._in_line and not self._ready:
            return self._load()
        with self._changed:
            self._changed.wait_for(lambda: self._ready)
            self._changed.notify_all()
            return self._ready.popleft()

    def _read(self) -> None:
        while True:
            with self._changed:
                self._changed.wait_for(lambda: len(self._ready) < DEPTH or not self._wanted)
                if self._ended or not self._wanted:
                    self._reading = False
                    self._changed.notify_all()
                    return
            loaded = self._load()
            with self._changed:
                self._ready.append(loaded)
                self._ended = loaded.error is not None
                self._changed.notify_all()

    def _load(self) -> Loaded:
        on_gpu = self._device.type == "cuda"
        try:
            with stage("load"), self._side.use():
                batch = clone(next(self.batches)) if self._clones else next(self.batches)
                batch = to_device(pin_memory(batch) if on_gpu else batch, self._device, on_gpu)
                return Loaded(batch, self._side.mark())
        except BaseException as error:
            return Loaded(error=error)
