"""SIGTERM and Ctrl-C, put off until the run can be saved."""

import signal
import threading
import time
from types import FrameType
from typing import Any


class DeferredSignals:
    """While entered, notes a signal in `received`. Ctrl-C a second time interrupts at once."""

    def __init__(self) -> None:
        self.received = 0
        self._since = 0.0
        self._former: dict[signal.Signals, Any] = {}

    def __enter__(self) -> "DeferredSignals":
        self.received = 0
        if threading.current_thread() is threading.main_thread():
            numbers = signal.SIGINT, signal.SIGTERM
            self._former = {number: signal.signal(number, self._note) for number in numbers}
        return self

    def __exit__(self, *_: object) -> None:
        for number, handler in self._former.items():
            signal.signal(number, signal.SIG_DFL if handler is None else handler)

    def _note(self, number: int, _: FrameType | None) -> None:
        if not self.received:
            self.received, self._since = number, time.monotonic()
        # One key press reaches a worker twice: from the terminal, and from its launcher.
        elif number == signal.SIGINT and time.monotonic() - self._since > 1:
            raise KeyboardInterrupt
