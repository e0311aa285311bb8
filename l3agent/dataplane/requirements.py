"""What a host must offer before any router can be built on it."""

import contextlib
import errno
import os
import resource
from collections.abc import Iterator

from l3agent.dataplane.linux import links, netns
from l3agent.dataplane.linux.netlink import Netlink
from l3agent.dataplane.nftables import rules
from l3agent.dataplane.nftables.session import Session
from l3agent.errors import DataplaneError, one_line
from l3agent.state.nat import NatAndScopes
from l3agent.versions import require_version

LOWEST_LINUX = "5.10"
# 0.9.8 aborts the process when it is given a port forwarding.
LOWEST_LIBNFTABLES = "1.0.2"
_ENOUGH_FILES = 65536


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
