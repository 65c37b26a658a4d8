"""TorchRec's interface on Serrate, so that a program runs once its imports change.

Take any name from here, or put `serrate.compat` in the place of `torchrec` in a dotted path.
"""

from functools import partial

from serrate.compat import names

__all__ = sorted(names.offered(""))
__getattr__ = partial(names.find, "")
names.install()


def __dir__() -> list[str]:
    return __all__
