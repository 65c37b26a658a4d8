"""An all-to-all between the processes of one Linux host, with no copy through the kernel.

Each rank writes its messages into a nameless file in memory, which the others map, and tells the
addressee through a pipe where each one lies. A pipe ends with its writer, so a dead rank is noticed
at once, and the memory goes with the last process that holds it.
"""

import mmap
import os
import select
import struct
import weakref
from collections import defaultdict, deque
from collections.abc import Sequence
from contextlib import ExitStack, suppress
from uuid import uuid4

import numpy as np
import torch
from torch import Tensor

from serrate.distributed import ranks
from serrate.distributed.plan.cluster import host_name

_NOTICE = struct.Struct("3q")  # a message's channel, offset and size
_RETURNED = -1  # In place of a channel: the writer may use the block at this offset again.
_MOST_RETURNED = 128  # with one message, for only a write of up to 4 kB is sure to arrive whole
_LONGEST_POLL = 2**31 - 1  # milliseconds, or 24 days


class Arena:
    """A rank's memory. It only grows, by blocks whose sizes are powers of two."""

    def __init__(self, file: int) -> None:
        self._file, self._end = file, 0
        self._mapped = np.empty(0, np.uint8)
        self._sizes: dict[int, int] = {}  # by offset
        self._free: dict[int, list[int]] = defaultdict(list)  # by size

    def take(self, size: int) -> int:
        size = max(mmap.PAGESIZE, 1 << (size - 1).bit_length())
        if self._free[size]:
            return self._free[size].pop()
        offset, self._end = self._end, self._end + size
        # Untouched pages cost nothing, and each new size costs a mapping and its descriptor.
        os.ftruncate(self._file, 1 << self._end.bit_length())
        self._sizes[offset] = size
        return offset

    def give_back(self, offset: int) -> None:
        self._free[self._sizes[offset]].append(offset)

    def view(self, offset: int, size: int) -> np.ndarray:
        if offset + size > len(self._mapped):
            self._mapped = np.frombuffer(mmap.mmap(self._file, 0), np.uint8)
        return self._mapped[offset : offset + size]


class Peer:
    """The two pipes between this rank and another, and the memory of both."""

    def __init__(self, rank: int, pipes: tuple[int, int], ours: Arena, theirs: Arena) -> None:
        self._rank, (self._reader, self._writer) = rank, pipes
        self._ours, self._theirs = ours, theirs
        self._room: tuple[Tensor | None, int] = None, 0  # with its offset
        self._arrived: dict[int, deque[tuple[int, int]]] = defaultdict(deque)  # by channel
        self._to_return: deque[int] = deque()
        self._poll = select.poll()
        self._poll.register(self._reader, select.POLLIN)

    def room(self, count: int, dtype: torch.dtype) -> Tensor:
        """Where to write the next message, which is then sent with no copy."""
        if not (size := count * dtype.itemsize):
            return torch.empty(0, dtype=dtype, device="cpu")
        offset = self._ours.take(size)
        room = torch.frombuffer(self._ours.view(offset, size), dtype=dtype)
        self._room = room, offset
        return room

    def send(self, channel: int, data: Tensor) -> None:
        size, (room, offset) = data.nbytes, self._room
        if data is room:
            self._room = None, 0
        elif size:
            offset = self._ours.take(size)
            self._ours.view(offset, size)[:] = data.view(torch.uint8).numpy()
        notices = _NOTICE.pack(channel, offset, size)
        for _ in range(min(len(self._to_return), _MOST_RETURNED)):
            notices += _NOTICE.pack(_RETURNED, self._to_return.popleft(), 0)
        with suppress(BrokenPipeError):  # A rank that is gone is missed when it is waited for.
            os.write(self._writer, notices)

    def receive(self, channel: int, dtype: torch.dtype, seconds: float) -> Tensor:
        """The channel's next message. Its block goes back when nothing refers to it."""
        while not self._arrived[channel]:
            if not self._poll.poll(min(seconds * 1000, _LONGEST_POLL)):
                raise self._lost(f"sent nothing for {seconds:g} seconds")
            if not (notices := os.read(self._reader, 1024 * _NOTICE.size)):
                raise self._lost("has ended")
            for kind, offset, size in _NOTICE.iter_unpack(notices):
                if kind == _RETURNED:
                    self._ours.give_back(offset)
                else:
                    self._arrived[kind].append((offset, size))
        offset, size = self._arrived[channel].popleft()
        if not size:
            return torch.empty(0, dtype=dtype, device="cpu")
        block = self._theirs.view(offset, size)
        weakref.finalize(block, self._to_return.append, offset)
        return torch.frombuffer(block, dtype=dtype)

    def _lost(self, how: str) -> ranks.RankFailed:
        return ranks.RankFailed(
            f"rank {ranks.rank()} lost touch with rank {self._rank}, which {how}. Look for the"
            " cause in that rank's output."
        )


class Link:
    """Like a process group for each channel: all ranks start a channel's exchanges in one order."""

    def __init__(self, peers: Sequence[Peer | None]) -> None:
        self.peers = peers  # by rank, with None for this one
        self._unread: dict[int, deque[list[Tensor]]] = defaultdict(deque)

    def start(self, channel: int, parts: Sequence[Tensor]) -> list[Tensor]:
        """Send each rank its part. Once finished, the list holds each rank's part for this one."""
        for peer, part in zip(self.peers, parts, strict=True):
            if peer:
                peer.send(channel, part)
        self._unread[channel].append(exchange := list(parts))
        return exchange

    def finish(self, channel: int, exchange: list[Tensor], seconds: float) -> None:
        """Sleep until every part has come, for at most `seconds` each."""
        unread = self._unread[channel]
        while any(each is exchange for each in unread):
            parts = unread[0]
            for rank, peer in enumerate(self.peers):
                if peer:
                    parts[rank] = peer.receive(channel, parts[rank].dtype, seconds)
            unread.popleft()


def link_ranks() -> Link | None:
    """Every rank calls this. None unless all are on one host, and can open each other's files."""
    hosts, me = ranks.gather(host_name()), ranks.rank()
    with ExitStack() as files, ExitStack() as for_now:

        def held(file: int, stack: ExitStack = files) -> int:
            stack.callback(os.close, file)
            return file

        offer = None
        with suppress(OSError):
            if hasattr(os, "memfd_create") and len(set(hosts)) == 1:
                memory = held(os.memfd_create(name := f"serrate-{uuid4().hex}"))
                pipes = [(held(r, for_now), held(w)) for r, w in (os.pipe() for _ in hosts)]
                offer = f"/proc/{os.getpid()}/fd", name, memory, [reader for reader, _ in pipes]
        if not all(offers := ranks.gather(offer)):
            return None
        ours, peers = Arena(memory), list[Peer | None]()
        with suppress(OSError):
            for rank, (folder, name, memory, readers) in enumerate(offers):
                if name not in os.readlink(f"{folder}/{memory}"):
                    break  # In another container, that number is another process's.
                theirs = Arena(held(os.open(f"{folder}/{memory}", os.O_RDWR)))
                reader = held(os.open(f"{folder}/{readers[me]}", os.O_RDONLY | os.O_NONBLOCK))
                peer = Peer(rank, (reader, pipes[rank][1]), ours, theirs)
                peers.append(None if rank == me else peer)
        if not all(ranks.gather(len(peers) == len(hosts))):
            return None
        close = weakref.finalize(link := Link(peers), files.pop_all().close)
        # A forked child, such as a DataLoader's worker, would keep a dead rank's pipes open.
        os.register_at_fork(after_in_child=close)
        return link
