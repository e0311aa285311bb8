"""The checks and readings that need privileges. None of them leaves a change on the host."""

import contextlib
import functools
from collections.abc import Callable, Iterable, Iterator

from msgspec.structs import replace

from l3agent.dataplane.diagnostics import daemon_trial
from l3agent.dataplane.driver import Host
from l3agent.dataplane.linux import netns
from l3agent.dataplane.nftables import conntrack, rules
from l3agent.dataplane.nftables.session import Session
from l3agent.dataplane.nftables.table import Table, of_feature
from l3agent.dataplane.requirements import check_kernel
from l3agent.errors import DataplaneError, failure_means_no
from l3agent.model.values import IP
from l3agent.state.diagnostics import ConntrackUse, Finding, KernelNeed
from l3agent.state.nat import GatewayNat, MetadataRules, NatAndScopes

_SAMPLE, _SAMPLE_V6 = IP("192.0.2.1"), IP("2001:db8::1")
_GATEWAY = GatewayNat(_SAMPLE, snat=True, ingress_mark=2)
_METADATA = MetadataRules(_SAMPLE, _SAMPLE_V6, 9697, 1, True)


def _tried(check: str, good: str, attempt: Callable[[], object], remedy: str | None = None) -> Finding:
    try:
        attempt()
    except (DataplaneError, OSError) as error:
        return Finding.of_error(check, error, remedy)
    return Finding(check, "ok", good)


def _load(table: Table) -> None:
    with netns.scratch() as inside, contextlib.closing(Session(inside)) as session:
        session.apply(table.script())


def _kernel_needs(host: Host, needs: Iterable[KernelNeed]) -> Iterator[Finding]:
    def tried(check: str, table: Table, modules: str) -> Finding:
        return _tried(check, "the kernel has it", functools.partial(_load, table), f"load {modules}")

    yield tried("NAT", rules.render(NatAndScopes(gateway=_GATEWAY)), "nft_nat, nft_chain_nat and nft_ct")
    if host.runtime.settings.conf.enable_metadata_proxy:
        yield tried("metadata redirect", rules.render(NatAndScopes(metadata=_METADATA)), "nft_redir")
    learning = rules.render(NatAndScopes(gateway=_GATEWAY, learns_default=True))
    learnt = tried("learnt IPv6 routes", learning, "nft_fib_inet")
    # No option asks for it, and a cloud may well do without.
    yield replace(learnt, level="warning") if learnt.level == "error" else learnt
    yield from (tried(need.check, of_feature("trial", [need.part]), need.modules) for need in needs)


def examine(host: Host, needs: Iterable[KernelNeed]) -> Iterator[Finding]:
    """Try the kernel, the switch and the daemons, as far as this host's config has a use for them."""
    kernel = _tried("kernel", "namespaces, netlink and nftables work", check_kernel)
    yield kernel
    if kernel.level == "ok":
        yield from _kernel_needs(host, needs)
    yield _tried("switch", "ports can be plugged", host.interfaces.check)
    if kernel.level == "ok":
        yield from daemon_trial.try_daemons(host)


def conntrack_use(namespaces: Iterable[str]) -> ConntrackUse:
    counts = []
    for name in namespaces:
        # It may have gone since it was listed.
        with failure_means_no(), netns.entered(name):
            counts.append(conntrack.count_and_limit()[0])
    return ConntrackUse(sum(counts), max(counts, default=0), conntrack.count_and_limit()[1])
