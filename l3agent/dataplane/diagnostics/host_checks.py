"""Tries the kernel, the switch and each daemon for `doctor`. None of it leaves a change on the host."""

import contextlib
import functools
import os
import threading
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path

from msgspec.structs import replace

from l3agent.dataplane.daemons import trial
from l3agent.dataplane.daemons.keeper import KeeperClient
from l3agent.dataplane.daemons.runtime import Runtime
from l3agent.dataplane.driver import DaemonTrial, Host
from l3agent.dataplane.linux import netns
from l3agent.dataplane.nftables import conntrack, rules
from l3agent.dataplane.nftables.session import Session
from l3agent.dataplane.nftables.table import Table, of_feature
from l3agent.dataplane.requirements import check_kernel
from l3agent.errors import DataplaneError, failure_means_no, one_line
from l3agent.model.components import NamespaceId
from l3agent.model.values import IP
from l3agent.state.diagnostics import ConntrackUse, Finding, KernelNeed
from l3agent.state.nat import GatewayNat, MetadataRules, NatAndScopes
from l3agent.state.network import TRIAL_NAMESPACE

_SAMPLE, _SAMPLE_V6 = IP("192.0.2.1"), IP("2001:db8::1")
_GATEWAY = GatewayNat(_SAMPLE, snat=True, ingress_mark=2)
_METADATA = MetadataRules(_SAMPLE, _SAMPLE_V6, 9697, 1, True)


def _finding(host: Host, daemon: DaemonTrial) -> Finding:
    name, loss = daemon.program.name, None
    try:
        installed, loss = host.runtime.launcher.find(daemon.program), daemon.loss()
        if installed.path:
            installed.require(daemon.program)
            return Finding(name, "ok", f"{installed}: {daemon.run()}")
        text, remedy = f"{name} is not installed", f"install {name}"
    except (DataplaneError, OSError) as error:
        text, remedy = one_line(error), f"{loss or f'routers that need {name} fail'} until it works"
    return Finding(name, "warning" if loss else "error", text, remedy)


def _clear(host: Host, name: NamespaceId) -> None:
    try:
        for driver in host.drivers:
            driver.clear_trial(name)
    finally:
        netns.remove(name)


@contextlib.contextmanager
def _leaving_no_directory(used: Iterable[str]) -> Iterator[None]:
    """Remove the directories that a trial has made. One of root's would be in the way of the agent's user."""
    missing = {place for path in map(Path, used) for place in (path, *path.parents) if not place.exists()}
    try:
        yield
    finally:
        for place in sorted(missing, reverse=True):
            with contextlib.suppress(OSError):
                place.rmdir()


def _keeper(keeper: KeeperClient, runtime: Runtime) -> Finding:
    try:
        runtime.refuse_second_daemons()
        greeting = keeper.greet()
    except DataplaneError as error:
        return Finding.of_error("keeper", error)
    if not greeting.sees_metadata_socket:
        socket_path = runtime.settings.conf["metadata_proxy_socket"]
        text = f"it does not see the metadata agent's socket {socket_path}"
        return Finding("keeper", "warning", text, "start that agent, and share its directory with the keeper")
    return Finding("keeper", "ok", f"version {greeting.release}, in {runtime.settings.keeper_path}")


def try_daemons(host: Host) -> list[Finding]:
    runtime = host.runtime
    findings = [_keeper(runtime.keeper, runtime)] if runtime.keeper else []
    if findings and findings[0].level == "error":
        return findings
    # Each trial is named after its thread, so those that were cut short can be told.
    for name in filter(TRIAL_NAMESPACE.fullmatch, netns.names()):
        if not os.path.exists(f"/proc/{(number := int(name.rpartition('-')[2]))}"):
            _clear(host, trial.name_of(number))
    name = trial.name_of(threading.get_native_id())
    with _leaving_no_directory(runtime.directories.values()):
        try:
            trial.build(name)
            return findings + [
                _finding(host, each) for driver in host.drivers for each in driver.trials(name)
            ]
        finally:
            _clear(host, name)


def _tried(check: str, good: str, try_it: Callable[[], object], remedy: str | None = None) -> Finding:
    try:
        try_it()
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
        yield from try_daemons(host)
        yield from (finding for driver in host.drivers for finding in driver.examine())


def conntrack_use(namespaces: Iterable[str]) -> ConntrackUse:
    counts = []
    for name in namespaces:
        # It may have gone since it was listed.
        with failure_means_no(), netns.entered(name):
            counts.append(conntrack.count_and_limit()[0])
    return ConntrackUse(sum(counts), max(counts, default=0), conntrack.count_and_limit()[1])
