"""What a run tells the person watching it: from rank 0 alone, on standard error.

A notebook paints standard error red, and so is told on standard output.
"""

import sys

from serrate.distributed import ranks

_CLEAR_LINE = "\r\x1b[K"

_shown = 0  # The length of the passing line. A notebook has no code to clear it.


def on_terminal() -> bool:
    return sys.stderr.isatty()


def in_notebook() -> bool:
    shell = sys.modules["IPython"].get_ipython() if "IPython" in sys.modules else None
    return hasattr(shell, "kernel")


def say(text: str) -> None:
    """Print a line, in place of the passing one if there is any."""
    _write(text, "\n")


def show(text: str) -> None:
    """Show a passing line on a terminal or in a notebook, until the next `show` or `say`."""
    if on_terminal() or in_notebook():
        _write(text, "")


def _write(text: str, end: str) -> None:
    global _shown
    if ranks.rank() != 0:
        return
    if in_notebook():
        print("\r" * bool(_shown) + text.ljust(_shown), end=end, flush=True)
        _shown = 0 if end else len(text)
    else:
        print(_CLEAR_LINE * on_terminal() + text, end=end, file=sys.stderr, flush=True)
