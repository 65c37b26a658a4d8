"""The error that Serrate raises for a mistake that its user can mend."""

import errno
import os

_FIXES: dict[int | None, str] = {
    errno.ENOSPC: "Free some space, or use another disk",
    errno.EDQUOT: "Free some of your quota, or use another disk",
    errno.EFBIG: "Raise the limit on a file's size (ulimit -f), or use another disk",
    errno.ENOMEM: "Free some memory, or raise this process's limit on it",
    errno.EACCES: "Change its permissions, or those of its folder",
    errno.EROFS: "Choose a folder that can be written to",
    errno.ENOENT: "Check the path",
}


class SerrateError(ValueError):
    """Bad input or settings. The message names the thing, the rule and the fix."""


class FileError(SerrateError, OSError):
    """The system's refusal to read or write a file, with the path, the cause and the fix."""

    @classmethod
    def of(cls, error: OSError, path: object = None, verb: str = "use") -> "FileError":
        path = path or error.filename
        cause = os.strerror(error.errno) if error.errno else str(error)
        fix = _FIXES.get(error.errno, "Check the path, and the disk that it is on")
        explained = cls(f"cannot {verb} {path}: {cause}. {fix}." if path else f"{cause}. {fix}.")
        explained.errno, explained.strerror, explained.filename = error.errno, cause, path
        return explained

    def __str__(self) -> str:
        return str(self.args[0])
