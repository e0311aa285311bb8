"""What a host must offer before a router can be built, and the claim that keeps a second writer away."""

import contextlib
import errno
import os
import resource
import socket
import time
from collections.abc import Iterator

from l3agent import files, unix_sockets
from l3agent.dataplane.linux import links, netns
from l3agent.dataplane.linux.netlink import Netlink
from l3agent.dataplane.nftables import rules
from l3agent.dataplane.nftables.session import Session
from l3agent.errors import DataplaneError, failure_means_no, one_line, require_version
from l3agent.state.nat import NatAndScopes

LOWEST_LINUX = "5.10"
# 0.9.8 aborts the process when it is given a port forwarding.
LOWEST_LIBNFTABLES = "1.0.2"
_ENOUGH_FILES = 65536
_NAME = "\0l3agent-dataplane"
# The dataplane of an agent that was just killed may be finishing a batch.
_TIMEOUT = 3.0
# Then the kernel closes its sockets one by one, and it has some for each router.
_EXIT_TIMEOUT = 60.0


def raise_file_limit() -> None:
    """Each router takes a few descriptors, here and in its haproxy."""
    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    for limit in (min(hard, _ENOUGH_FILES), _ENOUGH_FILES):
        if limit > soft:
            with contextlib.suppress(ValueError, OSError):
                resource.setrlimit(resource.RLIMIT_NOFILE, (limit, max(limit, hard)))


@contextlib.contextmanager
def _blaming_nftables() -> Iterator[None]:
    try:
        yield
    except Exception as error:
        raise DataplaneError(
            f"nftables does not work ({one_line(error)})",
            "install nftables, and load nf_tables and nft_chain_nat",
        ) from error


def check_kernel() -> None:
    require_version("Linux", os.uname().release, LOWEST_LINUX)
    with contextlib.ExitStack() as stack:
        try:
            inside = stack.enter_context(netns.scratch())
        except OSError as error:
            remedy = (
                "run as root, or set [agent] root_helper"
                if error.errno == errno.EPERM
                else "enable CONFIG_NET_NS"
            )
            raise DataplaneError(f"cannot make a network namespace ({error.strerror})", remedy) from error
        try:
            with Netlink(inside) as netlink:
                links.read_all(netlink)
        except OSError as error:
            raise DataplaneError(
                f"netlink cannot filter ({error.strerror})", f"use Linux {LOWEST_LINUX} or later"
            ) from error
        with _blaming_nftables(), contextlib.closing(Session(inside)) as session:
            version = session.nft.version()
        require_version("libnftables", version, LOWEST_LIBNFTABLES)
        with _blaming_nftables(), contextlib.closing(Session(inside)) as session:
            session.apply(rules.render(NatAndScopes()).script())


def _holder() -> unix_sockets.Peer | None:
    """The process and user that listen on the name."""
    with failure_means_no(), socket.socket(socket.AF_UNIX) as probe:
        probe.settimeout(1)
        probe.connect(_NAME)
        return unix_sockets.peer(probe)
    return None


def _is_exiting(pid: int) -> bool:
    """A process loses its command line before its sockets."""
    with failure_means_no():
        return pid != 0 and not files.read(f"/proc/{pid}/cmdline")
    return True


def _bind(held: socket.socket) -> bool:
    with contextlib.suppress(OSError):
        held.bind(_NAME)
        held.listen(socket.SOMAXCONN)
        return True
    return False


def claim() -> socket.socket:
    """The claim lasts until the socket is closed."""
    held, began = socket.socket(socket.AF_UNIX), time.monotonic()
    while not _bind(held):
        if (waited := time.monotonic() - began) > _TIMEOUT:
            holder = _holder()
            # Anybody can take an abstract name, and must not be able to keep the agent from starting.
            if holder is None or holder.uid != 0:
                _bind(held)
                break
            if waited > _EXIT_TIMEOUT or not _is_exiting(holder.pid):
                held.close()
                raise DataplaneError(
                    f"another l3agent programs this host (process {holder.pid})", "stop it first"
                )
        time.sleep(0.05)
    return held
