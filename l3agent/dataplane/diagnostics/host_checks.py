"""The checks and readings that need privileges. None of them leaves a change on the host."""

import contextlib
from collections.abc import Callable, Iterable, Iterator

from l3agent.config.dataplane_settings import DataplaneSettings
from l3agent.dataplane.diagnostics import daemon_trial
from l3agent.dataplane.linux import netns
from l3agent.dataplane.nftables import rules
from l3agent.dataplane.nftables.session import Session
from l3agent.dataplane.requirements import check_kernel
from l3agent.errors import DataplaneError, one_line
from l3agent.model.values import IP
from l3agent.state.diagnostics import CheckResult, ConntrackUse
from l3agent.state.nat import GatewayNat, Helper, Limit, MetadataRules, NatAndScopes

_SAMPLE, _SAMPLE_V6 = IP("192.0.2.1"), IP("2001:db8::1")
_GATEWAY = GatewayNat(_SAMPLE, snat=True, ingress_mark=2)
# By feature: a table that needs it, and the kernel modules behind it.
_FEATURES = {
    "NAT": (NatAndScopes(gateway=_GATEWAY), "nft_nat, nft_chain_nat and nft_ct"),
    "metadata redirect": (
        NatAndScopes(metadata=MetadataRules(_SAMPLE, _SAMPLE_V6, 9697, 1, True)),
        "nft_redir",
    ),
    "learnt IPv6 routes": (NatAndScopes(gateway=_GATEWAY, learns_default=True), "nft_fib_inet"),
    "rate limits": (NatAndScopes(gateway=_GATEWAY, limits=(Limit(_SAMPLE, "egress", 1000),)), "nft_limit"),
    "conntrack helpers": (NatAndScopes(helpers=(Helper("ftp", "tcp", 21),)), "nf_conntrack_ftp and its like"),
}


def _tried(check: str, good: str, attempt: Callable[[], object], remedy: str | None = None) -> CheckResult:
    try:
        attempt()
    except (DataplaneError, OSError) as error:
        text = one_line(error)
        if remedy is None and isinstance(error, DataplaneError) and ": " in text:
            text, _, remedy = text.rpartition(": ")
        return CheckResult(check, "error", text, remedy)
    return CheckResult(check, "ok", good)


def _load(firewall: NatAndScopes) -> None:
    with netns.scratch(), contextlib.closing(Session()) as session:
        session.apply(rules.render(firewall).script())


def examine(settings: DataplaneSettings, check_driver: Callable[[], None]) -> Iterator[CheckResult]:
    """Everything is tried. The caller knows what this host's config needs."""
    kernel = _tried("kernel", "namespaces, netlink and nftables work", check_kernel)
    yield kernel
    for feature, (firewall, modules) in _FEATURES.items() if kernel.level == "ok" else ():
        yield _tried(feature, "the kernel has it", lambda f=firewall: _load(f), f"load {modules}")  # type: ignore[misc]
    yield _tried("switch", "ports can be plugged", check_driver)
    if kernel.level == "ok":
        yield from daemon_trial.try_daemons(settings)


def _read(name: str) -> int:
    try:
        with open(f"/proc/sys/net/netfilter/nf_conntrack_{name}") as file:
            return int(file.read())
    except FileNotFoundError:
        return 0


def conntrack_use(namespaces: Iterable[str]) -> ConntrackUse:
    counts = []
    for name in namespaces:
        # It may have gone since it was listed.
        with contextlib.suppress(OSError), netns.entered(name):
            counts.append(_read("count"))
    return ConntrackUse(sum(counts), max(counts, default=0), _read("max"))
