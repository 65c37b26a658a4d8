"""Kernels for a level of x86-64, so that those compiled into an image suit other processors.

Numba names a cached kernel after the very processor that it is for, and compiles anew on any other.
"""

import os
from contextlib import suppress
from pathlib import Path

PORTABLE = "SERRATE_PORTABLE"

# What each level adds to the one before, as Linux names it; and where LLVM's names differ.
_LEVELS = {
    "x86-64-v3": "cx16 popcnt ssse3 sse4_1 sse4_2 avx avx2 bmi1 bmi2 f16c fma abm movbe",
    "x86-64-v4": "avx512f avx512bw avx512cd avx512dq avx512vl",
}
_IN_LLVM = {"sse4_1": "sse4.1", "sse4_2": "sse4.2", "bmi1": "bmi", "abm": "lzcnt"}


def levels_of(flags: str) -> dict[str, str]:
    """The levels that a processor can run, the best first, each with its features for LLVM."""
    levels, needed = {}, list[str]()
    for name, added in _LEVELS.items():
        needed += added.split()
        if set(needed) <= set(flags.split()):
            levels[name] = ",".join(f"+{_IN_LLVM.get(flag, flag)}" for flag in needed)
    return dict(reversed(levels.items()))


def portable_settings() -> list[dict[str, str]]:
    """Numba's environment for each level of this processor, if portable kernels were asked for."""
    flags = ""
    if os.environ.get(PORTABLE, "0") not in ("", "0"):
        with suppress(OSError), Path("/proc/cpuinfo").open(encoding="utf-8") as lines:
            flags = next((line for line in lines if line.startswith("flags")), "")
    return [{"NUMBA_CPU_NAME": n, "NUMBA_CPU_FEATURES": f} for n, f in levels_of(flags).items()]


def choose_level() -> None:
    """Before Numba is imported. The user's own choice of a processor stands."""
    if not os.environ.keys() & {"NUMBA_CPU_NAME", "NUMBA_CPU_FEATURES"}:
        os.environ.update(next(iter(portable_settings()), {}))
