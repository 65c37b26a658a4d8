"""What a run tells the person watching it: from rank 0 alone, on standard error."""

import sys

from serrate.distributed import ranks

_CLEAR_LINE = "\r\x1b[K"


def on_terminal() -> bool:
    return sys.stderr.isatty()


def say(text: str) -> None:
    """Print a line, in place of the passing one if there is any."""
    _write(f"{_CLEAR_LINE if on_terminal() else ''}{text}\n")


def show(text: str) -> None:
    """Show a passing line on a terminal, until the next call of `show` or `say`."""
    if on_terminal():
        _write(_CLEAR_LINE + text)


def _write(text: str) -> None:
    if ranks.rank() == 0:
        print(text, end="", file=sys.stderr, flush=True)
