"""On PYTHONPATH, this takes away what Windows or macOS lacks, in every process that starts.

It also holds Serrate to Windows' rule, that a file which is open or mapped is not moved or deleted.
"""

import errno
import mmap
import os
import select
import signal
import stat
import sys
import warnings

import filelock  # noqa: F401  It has a lock for Windows, which fcntl's stands for here.

GONE = {
    os: """
        O_DIRECT POSIX_FADV_DONTNEED fchmod fdatasync fork getloadavg getpgid getuid killpg
        memfd_create nice posix_fadvise posix_fallocate pread pwrite sched_getaffinity
        sched_setaffinity sendfile setsid sysconf wait4 waitid""",
    signal: "SIGALRM SIGCHLD SIGHUP SIGQUIT SIGSTOP SIGUSR1 SIGUSR2 alarm pause setitimer",
    mmap: " ".join(name for name in dir(mmap) if name.startswith("MADV_")),
    select: "epoll",
}
# Python's own processes need these here, so they are refused to Serrate alone.
REFUSED = {signal: ["SIGKILL"], os: ["register_at_fork", "symlink", "link"], select: ["poll"]}


def is_serrate(frame):
    return frame.f_globals.get("__name__", "").startswith("serrate.")


class Guarded(type(os)):
    def __getattribute__(self, name):
        if name in REFUSED[self] and is_serrate(sys._getframe(1)):
            raise AttributeError(name)
        return super().__getattribute__(name)


def in_use():
    with open("/proc/self/maps", encoding="utf-8") as maps:
        held = [line.split(None, 5)[-1].strip() for line in maps]
    links = [f"/proc/self/fd/{number}" for number in os.listdir("/proc/self/fd")]
    return [*held, *filter(os.path.isfile, map(os.path.realpath, links))]


def audit(event, arguments):
    caller = (
        sys._getframe(1) if event in ("open", "os.rename", "os.remove", "shutil.rmtree") else None
    )
    if caller is None or caller.f_code.co_filename == __file__:
        return
    if event == "open":
        if str(arguments[0]).startswith(("/proc/", "/sys/")):
            raise FileNotFoundError(errno.ENOENT, "No such file", arguments[0])
        return
    for path in map(os.path.abspath, map(os.fsdecode, arguments[: 1 + (event == "os.rename")])):
        if not path.endswith(".lock") and any(
            f"{held}/".startswith(f"{path}/") for held in in_use()
        ):
            raise PermissionError(errno.EACCES, "The file is in use", path)


def fsync(descriptor, fsync=os.fsync):
    if stat.S_ISDIR(os.fstat(descriptor).st_mode):
        raise OSError(errno.EINVAL, "A folder cannot be flushed")
    fsync(descriptor)


for module, names in GONE.items():
    for name in names.split():
        vars(module).pop(name, None)
for module in REFUSED:
    module.__class__ = Guarded
os.fsync = fsync
sys.modules.update(fcntl=None, resource=None)
warnings.filterwarnings("error", category=EncodingWarning, module=r"serrate\.")
sys.addaudithook(audit)
