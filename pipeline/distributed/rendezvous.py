"""In the rendezvous, the processes of a `jax.distributed` job find each other and open their sockets."""

from __future__ import annotations

import contextlib
import hmac
import os
import secrets
import socket
import time

import jax
import msgpack
import numpy as np
from jax.sharding import Mesh, NamedSharding, PartitionSpec

from pipeline.distributed.host_group import CHANNELS, HostGroup, read_exactly
from pipeline.errors import HostError

_TOKEN_BYTES = 16
_INVITATION_BYTES = 512
_SECONDS = 60.0
_GREETING_SECONDS = 5.0
# A machine that vanishes closes no socket. The kernel notices in 15 seconds, however busy the processes are.
_KEEPALIVE = {"TCP_KEEPIDLE": 5, "TCP_KEEPINTVL": 2, "TCP_KEEPCNT": 5}
_Links = list[dict[int, socket.socket]]


def connect() -> HostGroup:
    """Connect all the job's processes, and return their group. Every process must call this.

    Host 0 tells the others where it listens, and a password, through JAX.
    """
    index, count = jax.process_index(), jax.process_count()
    links: _Links = [{} for _ in range(CHANNELS)]
    # Traced here, by the same calls on every host. With JAX 0.12 on gloo, a collective that the hosts trace
    # from different call stacks hangs.
    _broadcast(b"")
    try:
        if index:
            _dial(links, index)
        else:
            _accept(links, count)
    except OSError as error:
        for each in links:
            for link in each.values():
                link.close()
        raise HostError(
            f"the hosts could not connect: {error}; JAX_COORDINATOR_ADDRESS must name host 0 by an address "
            "at which the others reach it, on any port"
        ) from None
    return HostGroup(index, count, links)


def _accept(links: _Links, count: int) -> None:
    name = (
        os.environ.get("JAX_COORDINATOR_ADDRESS", "").rpartition(":")[0].strip("[]") or socket.gethostname()
    )
    try:
        family, *_, address = min(socket.getaddrinfo(name, 0, type=socket.SOCK_STREAM))
        listener = socket.create_server(address, family=family, backlog=count * CHANNELS)
    except OSError:
        _broadcast(b"")
        raise
    with listener:
        token = secrets.token_bytes(_TOKEN_BYTES)
        _broadcast(msgpack.packb([*listener.getsockname()[:2], token]))
        deadline = time.monotonic() + _SECONDS
        while sum(map(len, links)) < (count - 1) * CHANNELS:
            listener.settimeout(max(0.001, deadline - time.monotonic()))
            link, _ = listener.accept()
            with contextlib.suppress(OSError), contextlib.ExitStack() as stranger:
                stranger.enter_context(link).settimeout(_GREETING_SECONDS)
                greeting = read_exactly(link, _TOKEN_BYTES + 4)
                if hmac.compare_digest(greeting[:_TOKEN_BYTES], token):
                    host, channel = divmod(int.from_bytes(greeting[_TOKEN_BYTES:], "big"), CHANNELS)
                    links[channel][host] = _tuned(link)
                    stranger.pop_all()


def _dial(links: _Links, index: int) -> None:
    if not (invitation := _broadcast(b"")):
        raise OSError("host 0 cannot listen")
    address, port, token = msgpack.unpackb(invitation)
    for channel, each in enumerate(links):
        each[0] = _tuned(socket.create_connection((address, port), _SECONDS))
        each[0].sendall(token + (index * CHANNELS + channel).to_bytes(4, "big"))


def _broadcast(message: bytes) -> bytes:
    """Send one host's `message` to all hosts, and return it. The others pass empty bytes.

    The hosts may have unequal numbers of devices.
    """
    own = np.frombuffer((bytes([len(message)]) + message).ljust(_INVITATION_BYTES, b"\0"), np.uint8)
    mesh = Mesh(np.array(jax.devices()), ("devices",))
    rows = jax.make_array_from_callback(
        (mesh.size, len(own)), NamedSharding(mesh, PartitionSpec("devices")), lambda _: np.int32(own[None])
    )
    largest = jax.jit(_largest, out_shardings=NamedSharding(mesh, PartitionSpec()))(rows)
    got = np.asarray(largest.addressable_data(0)).astype(np.uint8).tobytes()
    return got[1 : 1 + got[0]]


def _largest(rows: jax.Array) -> jax.Array:
    return rows.max(axis=0)


def _tuned(link: socket.socket) -> socket.socket:
    link.settimeout(None)
    link.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
    link.setsockopt(socket.SOL_SOCKET, socket.SO_KEEPALIVE, 1)
    for name, value in _KEEPALIVE.items():
        if hasattr(socket, name):
            link.setsockopt(socket.IPPROTO_TCP, getattr(socket, name), value)
    return link
