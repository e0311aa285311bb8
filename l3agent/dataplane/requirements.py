"""What a host must offer before any router can be built on it."""

import contextlib
import errno
import resource

from l3agent.dataplane import netns
from l3agent.dataplane.kernel import links
from l3agent.dataplane.kernel.netlink import Netlink
from l3agent.dataplane.netfilter import Netfilter
from l3agent.dataplane.wanted.firewall import Firewall
from l3agent.errors import DataplaneError, one_line

_ENOUGH_FILES = 65536


def raise_file_limit() -> None:
    """Each router takes a few descriptors, here and in its haproxy."""
    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    for limit in (min(hard, _ENOUGH_FILES), _ENOUGH_FILES):
        if limit > soft:
            with contextlib.suppress(ValueError, OSError):
                resource.setrlimit(resource.RLIMIT_NOFILE, (limit, max(limit, hard)))


def check_kernel() -> None:
    with contextlib.ExitStack() as stack:
        try:
            stack.enter_context(netns.scratch())
        except OSError as error:
            remedy = (
                "run as root, or set [agent] root_helper"
                if error.errno == errno.EPERM
                else "enable CONFIG_NET_NS"
            )
            raise DataplaneError(f"cannot make a network namespace ({error.strerror}): {remedy}") from error
        try:
            with Netlink() as netlink:
                links.read_all(netlink)
        except OSError as error:
            raise DataplaneError(
                f"netlink cannot filter ({error.strerror}): use Linux 5.10 or later"
            ) from error
        try:
            with contextlib.closing(Netfilter()) as netfilter:
                for change in netfilter.plan("probe", Firewall()):
                    change.run()
        except Exception as error:
            raise DataplaneError(
                f"nftables does not work ({one_line(error)}): "
                "install nftables, and load nf_tables and nft_chain_nat"
            ) from error
