"""Which device a name such as "auto" means, and whether Triton can drive it."""

import logging
import os
import re
import warnings
from functools import cache

import torch

from serrate.errors import SerrateError


def device_named(device: str | torch.device, sharers: int = 1) -> torch.device:
    """With "auto", GPUs are used only if each of a host's `sharers` can have its own.

    This opens no context on any card.
    """
    if (name := str(device)) == "auto":
        if (lack := _lack_of_cards(sharers)) and torch.cuda.device_count():
            _say_once(f"using the CPU, since {lack}")
        return torch.device("cpu" if lack else "cuda")
    other = torch.accelerator.current_accelerator() or torch.device("cpu")
    if not re.fullmatch(rf"(cpu|cuda|{other.type})(:(0|[1-9]\d?))?", name):
        raise SerrateError(f"{name!r} is not a device of this machine. Use auto, cpu or cuda.")
    named = torch.device(name)
    if named.type != "cuda":
        return named
    if named.index is not None and sharers > 1:
        raise SerrateError(f"{sharers} ranks cannot share {name}. Use the device 'cuda'.")
    if lack := _lack_of_cards(max(sharers, (named.index or 0) + 1), named.index or 0):
        fewer = "fewer workers, or " * (sharers > 1)
        raise SerrateError(f"cannot use {name}: {lack} Use {fewer}the device 'cpu'.")
    return named


@cache
def has_triton() -> bool:
    """Being installed is not enough: Triton builds its launchers with a C compiler."""
    try:
        from triton.runtime import driver

        return driver.active is not None
    except Exception as error:
        _say_once(
            f"the GPU runs on plain torch, which is slower, since Triton cannot start: {error}"
            " Install triton, a C compiler and Python's headers."
        )
        return False


def _lack_of_cards(needed: int, first: int = 0) -> str | None:
    if (seen := torch.cuda.device_count()) < needed:
        return f"{needed} GPU(s) are needed, and PyTorch {torch.__version__} sees {seen}."
    if fault := _driver_fault():
        return fault
    oldest = min(map(int, re.findall(r"sm_(\d+)", " ".join(torch.cuda.get_arch_list()))), default=0)
    for card in map(torch.cuda.get_device_properties, range(first, needed)):
        if 10 * card.major + card.minor < oldest:
            return f"PyTorch {torch.__version__} was built for newer cards than the {card.name}."
    return None


@cache
def _driver_fault() -> str | None:
    """Cards are counted without starting their driver. torch gives its fault once, as a warning."""
    with warnings.catch_warnings(record=True, action="always") as caught:
        if torch.cuda.is_available():
            return None
    cause = f" ({str(caught[0].message).partition(' (Triggered')[0]})" if caught else ""
    return f"the GPU's driver does not start, and may be too old for this PyTorch{cause}."


@cache
def _say_once(line: str) -> None:
    if os.environ.get("LOCAL_RANK", "0") == "0":
        logging.getLogger("serrate").warning(f"note: {line}")
