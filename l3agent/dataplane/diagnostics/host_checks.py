"""The checks and readings that need privileges. None of them leaves a change on the host."""

import contextlib
import functools
from collections.abc import Callable, Iterable, Iterator

from l3agent.config.dataplane_settings import DataplaneSettings
from l3agent.dataplane.diagnostics import daemon_trial
from l3agent.dataplane.linux import netns
from l3agent.dataplane.nftables import conntrack, rules
from l3agent.dataplane.nftables.session import Session
from l3agent.dataplane.nftables.table import Table, of_feature
from l3agent.dataplane.requirements import check_kernel
from l3agent.errors import DataplaneError, failure_means_no
from l3agent.model.values import IP
from l3agent.state.diagnostics import CheckResult, ConntrackUse
from l3agent.state.feature_table import CtHelper, FilterChain, RateLimit, TablePart
from l3agent.state.nat import GatewayNat, MetadataRules, NatAndScopes

_SAMPLE, _SAMPLE_V6 = IP("192.0.2.1"), IP("2001:db8::1")
_GATEWAY = GatewayNat(_SAMPLE, snat=True, ingress_mark=2)
_METADATA = MetadataRules(_SAMPLE, _SAMPLE_V6, 9697, 1, True)
_LIMIT = TablePart(
    "", (FilterChain("try_limit", ('limit name "a_limit" drop',)),), objects=(RateLimit("a_limit", 1000),)
)
_HELPER = TablePart("", objects=(CtHelper("a_helper", "ftp", "tcp"),))


def _chain(*texts: str) -> Table:
    return of_feature("trial", [TablePart("", (FilterChain("try_rules", texts, "forward"),))])


# By what the kernel is to do: a table that needs it, and the modules behind it.
_FEATURES = {
    "NAT": (rules.render(NatAndScopes(gateway=_GATEWAY)), "nft_nat, nft_chain_nat and nft_ct"),
    "metadata redirect": (rules.render(NatAndScopes(metadata=_METADATA)), "nft_redir"),
    "learnt IPv6 routes": (rules.render(NatAndScopes(gateway=_GATEWAY, learns_default=True)), "nft_fib_inet"),
    "rate limits": (of_feature("trial", [_LIMIT]), "nft_limit"),
    "conntrack helpers": (of_feature("trial", [_HELPER]), "nf_conntrack_ftp and its like"),
    "firewall rules": (_chain("ct mark 1 reject"), "nft_reject_inet, on a kernel with conntrack marks"),
    "packet logs": (_chain("limit rate 1/second log group 1"), "nft_log and nfnetlink_log"),
    "connection limits": (_chain("ct count over 1 drop"), "nft_connlimit"),
    "IPsec rules": (_chain("rt ipsec missing meta ipsec missing drop"), "xfrm_user"),
}


def _tried(check: str, good: str, attempt: Callable[[], object], remedy: str | None = None) -> CheckResult:
    try:
        attempt()
    except (DataplaneError, OSError) as error:
        return CheckResult.of_error(check, error, remedy)
    return CheckResult(check, "ok", good)


def _load(table: Table) -> None:
    with netns.scratch() as inside, contextlib.closing(Session(inside)) as session:
        session.apply(table.script())


def examine(settings: DataplaneSettings, check_driver: Callable[[], None]) -> Iterator[CheckResult]:
    """Everything is tried. The caller knows what this host's config needs."""
    kernel = _tried("kernel", "namespaces, netlink and nftables work", check_kernel)
    yield kernel
    for feature, (table, modules) in _FEATURES.items() if kernel.level == "ok" else ():
        yield _tried(feature, "the kernel has it", functools.partial(_load, table), f"load {modules}")
    yield _tried("switch", "ports can be plugged", check_driver)
    if kernel.level == "ok":
        yield from daemon_trial.try_daemons(settings)


def conntrack_use(namespaces: Iterable[str]) -> ConntrackUse:
    counts = []
    for name in namespaces:
        # It may have gone since it was listed.
        with failure_means_no(), netns.entered(name):
            counts.append(conntrack.count_and_limit()[0])
    return ConntrackUse(sum(counts), max(counts, default=0), conntrack.count_and_limit()[1])
