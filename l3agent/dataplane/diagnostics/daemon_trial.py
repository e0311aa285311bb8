"""Trying each daemon for `doctor`: started as for a router, in a throwaway namespace, until it serves."""

import contextlib
import os
import shutil
import socket
import threading
from collections.abc import Callable, Iterator
from pathlib import Path

from msgspec.structs import replace

from l3agent import files
from l3agent.config.dataplane_settings import DataplaneSettings
from l3agent.dataplane.change import Change
from l3agent.dataplane.daemons import commands, keepalived_config, paths, programs
from l3agent.dataplane.daemons.conntrackd import Conntrackd
from l3agent.dataplane.daemons.ha_member import HaMember
from l3agent.dataplane.daemons.installed import ProgramName
from l3agent.dataplane.daemons.keepalived import Keepalived
from l3agent.dataplane.daemons.keeper_client import KeeperClient
from l3agent.dataplane.daemons.radvd import Radvd
from l3agent.dataplane.daemons.runtime import Runtime
from l3agent.dataplane.daemons.shard import Shard
from l3agent.dataplane.daemons.strongswan import Strongswan
from l3agent.dataplane.linux import addresses, links, netns
from l3agent.dataplane.linux.netlink import Netlink
from l3agent.errors import DataplaneError, one_line
from l3agent.model.namespace_id import NamespaceId
from l3agent.model.values import Cidr
from l3agent.state.daemons import Prefix, RouterAdvertisement, Vrrp
from l3agent.state.diagnostics import CheckResult
from l3agent.state.names import TRIAL_NAMESPACE, TRIAL_PREFIX
from l3agent.state.network import Address

_PATIENCE = 20
_QUICK_ADVERTS = 0.05
# The two ends of one veth pair, so nothing leaves the namespace.
_HA, _QR = "ha-00000000-00", "qr-00000000-00"
_OWN = Address(_HA, Cidr("192.0.2.1/24"))
_LINK_LOCAL = Address(_QR, Cidr("fe80::1/64"))
_VRRP = Vrrp(
    _HA,
    _OWN.cidr.ip,
    vr_id=1,
    priority=50,
    primary_address=Cidr("198.51.100.1/24"),
    may_start=True,
    addresses=(Address(_QR, Cidr("203.0.113.1/24")),),
    gateways=(_OWN,),
)
_ADVERTS = (RouterAdvertisement(_QR, 1500, (Prefix(Cidr("2001:db8::/64"), "slaac"),)),)
_ETH_P_IPV6, _ROUTER_ADVERT = 0x86DD, 134


class _NotTried(Exception):
    """The host has no use for the daemon."""


def _carry_out(changes: list[Change]) -> None:
    for change in changes:
        change.run()


class _Trial:
    def __init__(self, settings: DataplaneSettings, number: int) -> None:
        self._settings, self._id = settings, f"{TRIAL_PREFIX}{number:012}"
        self._name = NamespaceId.qrouter(self._id)
        # With the configured timers a promotion would take several seconds.
        self._runtime = Runtime(
            replace(settings, vrrp=replace(settings.vrrp, fast_advert_int=_QUICK_ADVERTS))
        )

    def build(self) -> None:
        netns.create(self._name)
        with Netlink.open(self._name) as netlink:
            netlink.write.link("add", ifname=_HA, kind="veth", peer={"ifname": _QR})
            for link in (devices := links.read_all(netlink)).values():
                links.update(netlink, link, state="up")
            _carry_out(addresses.plan(netlink, devices, (), [_OWN]))

    def keepalived(self) -> str:
        keepalived = Keepalived(self._id, self._runtime)
        # For the options that the quick timer leaves out.
        keepalived_config.config(_VRRP, self._settings.vrrp, keepalived.directory)
        _carry_out(keepalived.plan(self._name, _VRRP, drained=False))
        if not programs.until(lambda: files.read(f"{keepalived.directory}/state") == "primary", _PATIENCE):
            raise DataplaneError(
                "keepalived does not run its notify script, or that finds no `ip`; see the system log"
                if keepalived.is_primary(self._name)
                else "keepalived starts, but does not become primary; see the system log"
            )
        if self._settings.vrrp.health_check_interval:
            check = commands.RunHealthCheck(self._name, _VRRP.vr_id)
            self._runtime.launcher.require(check, "keepalived's health check cannot ping")
        return "became primary and ran its scripts"

    def conntrackd(self) -> str:
        _carry_out(
            Conntrackd(self._id, self._runtime).plan(self._name, _VRRP, self._settings.vrrp.conntrackd)
        )
        return "started and answered"

    def haproxy(self) -> str:
        if refused := Shard(self._id, self._runtime).serve({self._name}):
            raise DataplaneError(refused[self._name])
        with netns.entered(self._name):
            guest = socket.create_connection(("127.0.0.1", self._settings.metadata.port), _PATIENCE)
        with guest:
            # haproxy refuses this itself, so the metadata agent is not asked.
            guest.sendall(b"hello\r\n\r\n")
            if not guest.recv(100).startswith(b"HTTP/"):
                raise DataplaneError("haproxy listens, but does not answer; see the system log")
        return "answered in the namespace"

    def radvd(self) -> str:
        with Netlink.open(self._name) as netlink, netlink.entered():
            if files.read(f"/proc/sys/net/ipv6/conf/{_QR}/disable_ipv6") != "0\n":
                raise _NotTried("IPv6 is off on this host")
            netlink.sysctls.write("net/ipv6/conf/all/forwarding", 1)
            _carry_out(addresses.plan(netlink, links.read_all(netlink), (), [_LINK_LOCAL]))
            guest = socket.socket(socket.AF_PACKET, socket.SOCK_DGRAM | socket.SOCK_NONBLOCK)

        def is_heard() -> bool:
            with contextlib.suppress(BlockingIOError):
                packet = guest.recv(2048)
                return (packet[6], packet[40]) == (socket.IPPROTO_ICMPV6, _ROUTER_ADVERT)
            return False

        with guest:
            guest.bind((_HA, _ETH_P_IPV6))
            _carry_out(Radvd(self._id, self._runtime).plan(self._name, _ADVERTS))
            if not programs.until(is_heard, _PATIENCE):
                raise DataplaneError("radvd starts, but sends no advertisement; see the system log")
        return "sent an advertisement"

    def charon(self) -> str:
        strongswan = Strongswan(self._id, self._runtime)
        _carry_out(strongswan.plan(self._name))
        strongswan.algorithms()
        if not shutil.which("swanctl", path=programs.search_path()) and not self._settings.keeper_path:
            raise DataplaneError("swanctl is not installed, and an HA router's tunnels need it")
        return "answered" + (
            "" if strongswan.starter.pid() else "; without starter, a hand-back ends its tunnels"
        )

    def finding(self, name: ProgramName, attempt: Callable[[], str]) -> CheckResult:
        try:
            program = self._runtime.launcher.find(name)
            if program.path is None:
                return CheckResult(name, "warning", f"{name} is not installed", f"install {name}")
            program.require()
            return CheckResult(name, "ok", f"{program}: {attempt()}")
        except _NotTried as reason:
            return CheckResult(name, "ok", f"not tried: {reason}")
        except (DataplaneError, OSError) as error:
            return CheckResult(
                name, "error", one_line(error), f"routers that need {name} fail until it works"
            )

    def clear(self) -> None:
        try:
            HaMember(self._id, self._runtime).discard()
            _carry_out(Radvd(self._id, self._runtime).plan(self._name, ()))
            Shard(self._id, self._runtime).serve(set())
            Strongswan(self._id, self._runtime).discard(None)
        finally:
            netns.remove(self._name)


@contextlib.contextmanager
def _leaving_no_directory(settings: DataplaneSettings) -> Iterator[None]:
    """One that root made would be in the way of the agent's user."""
    used = (
        settings.vrrp.confs_path,
        settings.adverts.confs_path,
        settings.external_pids,
        settings.ipsec.confs_path,
        paths.shards(settings),
    )
    missing = {place for path in map(Path, used) for place in (path, *path.parents) if not place.exists()}
    try:
        yield
    finally:
        for place in sorted(missing, reverse=True):
            with contextlib.suppress(OSError):
                place.rmdir()


def _keeper(settings: DataplaneSettings) -> CheckResult:
    try:
        Runtime(settings).refuse_second_daemons()
        greeting = KeeperClient(settings).greet()
    except DataplaneError as error:
        return CheckResult.of_error("keeper", error)
    if not greeting.sees_metadata_socket:
        text = f"it does not see the metadata agent's socket {settings.metadata.socket}"
        return CheckResult(
            "keeper", "warning", text, "start that agent, and share its directory with the keeper"
        )
    return CheckResult("keeper", "ok", f"version {greeting.release}, in {settings.keeper_path}")


def try_daemons(settings: DataplaneSettings) -> list[CheckResult]:
    """A program that is missing is a warning, as only the caller knows whether the host needs it."""
    findings = [_keeper(settings)] if settings.keeper_path else []
    if findings and findings[0].level == "error":
        return findings
    # Each trial is named after its thread, so those that were cut short can be told.
    for name in filter(TRIAL_NAMESPACE.fullmatch, netns.names()):
        if not os.path.exists(f"/proc/{(number := int(name.rpartition('-')[2]))}"):
            _Trial(settings, number).clear()
    trial = _Trial(settings, threading.get_native_id())
    attempts: dict[ProgramName, Callable[[], str]] = {
        "keepalived": trial.keepalived,
        **({"conntrackd": trial.conntrackd} if settings.vrrp.conntrackd else {}),
        "haproxy": trial.haproxy,
        "radvd": trial.radvd,
        **({"charon": trial.charon} if settings.ipsec.in_use else {}),
    }
    with _leaving_no_directory(settings):
        try:
            trial.build()
            return findings + [trial.finding(name, attempt) for name, attempt in attempts.items()]
        finally:
            trial.clear()
