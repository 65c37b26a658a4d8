"""What Linux says of a process's memory."""

import re
from pathlib import Path
from typing import Literal


def memory_held(kind: Literal["VmHWM", "VmData"]) -> int:
    """In bytes: the most that has been resident, or what has been allocated."""
    return 1024 * int(re.findall(rf"{kind}:\s*(\d+)", Path("/proc/self/status").read_text())[0])
