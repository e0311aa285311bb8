"""One router's radvd. It runs on a standby too, and is silent there for want of a link-local address."""

import contextlib
import socket
from collections.abc import Iterable, Iterator
from typing import Annotated

from msgspec import Meta

from l3agent import files
from l3agent.config.settings import DataplaneSettings
from l3agent.dataplane.daemons import programs, state_files, trial
from l3agent.dataplane.daemons.daemon import Command, ManagedDaemon
from l3agent.dataplane.daemons.programs import DaemonProgram, Signature
from l3agent.dataplane.driver import DaemonTrial, Driver
from l3agent.dataplane.linux import addresses, links
from l3agent.dataplane.linux.netlink import Netlink
from l3agent.dataplane.linux.packets import ETH_P_IPV6
from l3agent.dataplane.namespace_pass import NamespacePass
from l3agent.errors import DataplaneError
from l3agent.features.radvd.feature import Prefix, RadvdSettings, RouterAdvertisement, RouterAdvertisements
from l3agent.model.components import NamespaceId
from l3agent.model.values import IP, Cidr
from l3agent.state.namespace import Change, Namespace, carry_out
from l3agent.state.network import Address

_MIN_MTU = 1280
_MAX_DNS_SERVERS = 3
_SUFFIX = ".radvd.conf"
_ROUTER_ADVERT = 134
RADVD = DaemonProgram(
    "radvd",
    marker=lambda settings: f"-C {settings.of(RadvdSettings).confs_path}/",
    directory=lambda settings: ("ra_confs", settings.of(RadvdSettings).confs_path),
    lowest_version="2.17",
)


def _interface(advert: RouterAdvertisement, settings: DataplaneSettings) -> str:
    modes = {prefix.mode for prefix in advert.prefixes}
    lines = [
        "AdvSendAdvert on;",
        "IgnoreIfMissing on;",
        f"MinRtrAdvInterval {settings.of(RadvdSettings).min_interval};",
        f"MaxRtrAdvInterval {settings.of(RadvdSettings).max_interval};",
    ]
    if advert.mtu and advert.mtu >= _MIN_MTU:
        lines.append(f"AdvLinkMTU {advert.mtu};")
    if "dhcpv6-stateless" in modes:
        lines.append("AdvOtherConfigFlag on;")
    if "dhcpv6-stateful" in modes:
        lines.append("AdvManagedFlag on;")
    servers = dict.fromkeys(
        server
        for prefix in advert.prefixes
        for server in prefix.dns_servers
        if prefix.mode == "slaac" and server.version == 6
    )
    if servers:
        lines.append(f"RDNSS {' '.join(list(servers)[:_MAX_DNS_SERVERS])} {{}};")
    for prefix in advert.prefixes:
        if prefix.mode:
            autonomous = "off" if prefix.mode == "dhcpv6-stateful" else "on"
            lines.append(f"prefix {prefix.cidr.network} {{ AdvOnLink on; AdvAutonomous {autonomous}; }};")
    lines.append(f"route {IP(settings.conf.l3agent.metadata_ipv6_address)}/128 {{}};")
    return f"interface {advert.device} {{\n" + "".join(f"    {line}\n" for line in lines) + "};\n"


def config(adverts: tuple[RouterAdvertisement, ...], settings: DataplaneSettings) -> str:
    # radvd's own check lets these pass, and it then sends nothing.
    least, most = settings.of(RadvdSettings).min_interval, settings.of(RadvdSettings).max_interval
    if not (4 <= most <= 1800 and 3 <= least <= 0.75 * most):
        raise DataplaneError(
            "radvd needs max_rtr_adv_interval from 4 to 1800, and min_rtr_adv_interval from 3 to 75% of that"
        )
    return "".join(_interface(advert, settings) for advert in adverts)


def _config_file(settings: DataplaneSettings, router_id: str) -> str:
    return f"{settings.of(RadvdSettings).confs_path}/{router_id}{_SUFFIX}"


def _pid_file(settings: DataplaneSettings, router_id: str) -> str:
    return f"{settings.external_pids}/{router_id}.pid.radvd"


class StartRadvd(Command, frozen=True):
    program, starts_daemon = RADVD, True

    uid: Annotated[int, Meta(ge=0, lt=2**32)]

    def arguments(self, settings: DataplaneSettings) -> list[str]:
        config_file, pid_file = _config_file(settings, self.router_id), _pid_file(settings, self.router_id)
        user = ["-u", state_files.account(str(self.uid)).pw_name] if self.uid else []
        return ["-C", config_file, "-p", pid_file, "-m", "syslog", *user]


class CheckRadvdConfig(Command, frozen=True):
    program = RADVD

    def arguments(self, settings: DataplaneSettings) -> list[str]:
        return ["-c", "-m", "stderr", "-C", files.draft_of(_config_file(settings, self.router_id))]


class RadvdDriver(Driver):
    label, programs = "radvd", (RADVD,)

    def _daemon(self, name: NamespaceId) -> ManagedDaemon:
        runtime, path = self.runtime, _config_file(self.runtime.settings, name.owner_id)
        pid_file = _pid_file(runtime.settings, name.owner_id)
        return ManagedDaemon(
            runtime.table, runtime.launcher, Signature(RADVD, f"-C {path} -p"), pid_file, path
        )

    def _plan(self, name: NamespaceId, adverts: tuple[RouterAdvertisement, ...]) -> list[Change]:
        settings = self.runtime.settings
        uid = state_files.user_id(settings.of(RadvdSettings).user or str(settings.uid))
        # radvd refuses a config that its own user could write.
        return self._daemon(name).plan(
            config(adverts, settings), StartRadvd(name, uid), CheckRadvdConfig(name), 0o444
        )

    def plan(self, work: NamespacePass, wanted: Namespace) -> list[Change]:
        state = wanted.state(RouterAdvertisements)
        adverts = tuple(each for each in state.each if each.device not in work.without_ipv6) if state else ()
        return self._plan(wanted.name, adverts) if adverts else self.plan_removal(wanted.name)

    def plan_removal(self, name: NamespaceId) -> list[Change]:
        """Kill it. Asked politely, it would tell the guests that the router is gone from all hosts."""
        return self._daemon(name).plan_removal() if name.is_qrouter else []

    def pids(self, wanted: Namespace) -> Iterable[int | None]:
        return [self._daemon(wanted.name).pid()] if wanted.state(RouterAdvertisements) else ()

    def leftovers(self) -> list[NamespaceId]:
        configs = state_files.listing(self.runtime.settings.of(RadvdSettings).confs_path)
        return NamespaceId.among(NamespaceId.qrouter(file.removesuffix(_SUFFIX)) for file in configs)

    def finish_release(self, name: NamespaceId) -> None:
        if name.is_qrouter:
            files.remove(self._daemon(name).loaded_file)

    def trials(self, name: NamespaceId) -> Iterator[DaemonTrial]:
        def loss() -> str | None:
            # No option asks for it, and a cloud may well do without.
            return None if self.runtime.launcher.find(RADVD).path else "VMs get no router advertisements"

        yield DaemonTrial(RADVD, lambda: self._try(name), loss)

    def _try(self, name: NamespaceId) -> str:
        with Netlink.open(name) as netlink, netlink.entered():
            if files.read(f"/proc/sys/net/ipv6/conf/{trial.FAR}/disable_ipv6") != "0\n":
                return "not tried: IPv6 is off on this host"
            netlink.sysctls.write("net/ipv6/conf/all/forwarding", 1)
            carry_out(
                addresses.plan(netlink, links.read_all(netlink), (), [Address(trial.FAR, Cidr("fe80::1/64"))])
            )
            guest = socket.socket(socket.AF_PACKET, socket.SOCK_DGRAM | socket.SOCK_NONBLOCK)

        def is_heard() -> bool:
            with contextlib.suppress(BlockingIOError):
                packet = guest.recv(2048)
                return (packet[6], packet[40]) == (socket.IPPROTO_ICMPV6, _ROUTER_ADVERT)
            return False

        with guest:
            guest.bind((trial.NEAR, ETH_P_IPV6))
            carry_out(
                self._plan(
                    name, (RouterAdvertisement(trial.FAR, 1500, (Prefix(Cidr("2001:db8::/64"), "slaac"),)),)
                )
            )
            if not programs.until(is_heard, trial.TIMEOUT):
                raise DataplaneError("radvd starts, but sends no advertisement; see the system log")
        return "sent an advertisement"
