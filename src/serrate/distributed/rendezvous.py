"""How ranks find each other through a store, before they have a process group to talk in."""

import os
import socket
import struct
import sys
import time
from contextlib import suppress
from ipaddress import ip_address
from typing import Any
from uuid import uuid4

import torch.distributed as dist

from serrate.errors import SerrateError

_ADDRESS_OF_INTERFACE = 0x8915  # Linux's SIOCGIFADDR


def fresh_part_of(store: Any, rank: int, world: int) -> Any:
    """A part of the store that these very processes agree on. Every rank calls this.

    torchrun keeps its store through restarts, with the dead ranks' addresses in it, and each of
    its agents counts restarts differently. So each rank asks under a name that was never used.
    """
    own = uuid4().hex
    store.set(f"serrate/asks/{rank}", own)
    if rank:
        prefix = store.get(f"serrate/answer/{own}").decode()
        store.add(f"{prefix}/joined", 1)
        return dist.PrefixStore(prefix, store)  # type: ignore[attr-defined]
    deadline = time.monotonic() + store.timeout.total_seconds()
    while (missing := world - 1 - store.add(f"{own}/joined", 0)) > 0:
        if time.monotonic() > deadline:
            raise SerrateError(
                f"{missing} of {world} ranks did not join within {store.timeout}. Look for the"
                " cause in the other hosts' output."
            )
        asking = store.multi_get([f"serrate/asks/{other}" for other in range(1, world)])
        store.multi_set([f"serrate/answer/{name.decode()}" for name in asking], [own] * len(asking))
        time.sleep(0.05)
    return dist.PrefixStore(own, store)  # type: ignore[attr-defined]


def choose_gloo_interface(store: Any, rank: int, world: int) -> None:
    """Every rank calls this before its first gloo group.

    Gloo listens where the host's name resolves. Debian and many containers make that the loopback
    interface, so the one that leads to the other hosts is named in its place.
    """
    store.set(f"serrate/host/{rank}", socket.gethostname())
    store.set(f"serrate/address/{rank}", _address_toward(os.environ.get("MASTER_ADDR", "")))
    if "GLOO_SOCKET_IFNAME" in os.environ or _name_is_reachable():
        return
    hosts, addresses = (
        {value.decode() for value in store.multi_get([f"serrate/{key}/{r}" for r in range(world)])}
        for key in ("host", "address")
    )
    outward = sorted(each for each in addresses if each and not ip_address(each).is_loopback)
    if len(hosts) == len(addresses) == 1 or not (outward or "" in addresses):
        return  # All are on this host.
    # The first host may know its own name only as loopback, so it takes the way to any other.
    interface = _interface_with(_address_toward(outward[0])) if outward else None
    if interface is None:
        raise SerrateError(
            f"this host's name, {socket.gethostname()!r}, does not resolve to an address that other"
            " hosts can reach. Set GLOO_SOCKET_IFNAME to the interface that they share, as eth0."
        )
    os.environ["GLOO_SOCKET_IFNAME"] = interface


def _name_is_reachable() -> bool:
    with suppress(OSError):
        for family, *_, address in socket.getaddrinfo(socket.gethostname(), None):
            with suppress(OSError), socket.socket(family) as probe:
                probe.bind(address)  # Gloo takes the first that it can bind.
                return not ip_address(address[0]).is_loopback
    return False


def _address_toward(host: str) -> str:
    """This host's own address on the way there, or "" if none is known. Nothing is sent."""
    with suppress(OSError), socket.socket(type=socket.SOCK_DGRAM) as probe:
        if host:
            probe.connect((host, 1))
            return str(probe.getsockname()[0])
    return ""


def _interface_with(address: str) -> str | None:
    if sys.platform != "linux":
        return None
    import fcntl

    for _, name in socket.if_nameindex():
        with suppress(OSError), socket.socket(type=socket.SOCK_DGRAM) as probe:
            found = fcntl.ioctl(probe, _ADDRESS_OF_INTERFACE, struct.pack("256s", name.encode()))
            if socket.inet_ntoa(found[20:24]) == address:
                return name
    return None
